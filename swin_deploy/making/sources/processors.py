"""The preprocessing that a transformers image processor states."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any, get_args

from swin_deploy.bundle.guesses import Guess
from swin_deploy.bundle.preprocessing import Interpolation, Preprocessing, ResizeMode
from swin_deploy.errors import InputError
from swin_deploy.making.options import Overrides, parse_size
from swin_deploy.making.sources.hints import Hints
from swin_deploy.making.sources.settings import setting
from swin_deploy.support.arrays import Size

# A family is a processor's class name without "ImageProcessor". These families do only what their keys say.
# The first group reads a single number as both sides, and the second as the shorter side.
_SQUARE = ("ViT", "DeiT", "Beit", "Segformer", "Siglip", "Blip", "")
_SHORT_SIDE = ("Bit", "CLIP", "ConvNext", "MobileNetV1", "MobileNetV2")
# The `do_...` keys that we reproduce or that do not change the pixels, and other keys that do change them.
_KNOWN_STEPS = ("resize", "center_crop", "rescale", "normalize", "convert_rgb", "reduce_labels", "convert_annotations")
_OTHER_STEPS = ("size_divisor", "keep_aspect_ratio", "rescale_offset", "include_top")
# Those of the other steps that only choose which pixels are seen.
_GEOMETRY = re.compile(r"size_divisor|keep_aspect_ratio|do_\w*(pad|thumbnail|align|crop|resize)\w*")
# The keys that a class of unknown code may have, besides steps.
_PLAIN_KEYS = re.compile(
    r"_.*|do_.*|.*_(type|class|version)|(crop_)?size|crop_pct|resample|rescale_factor|image_(mean|std)"
)
# From this size on, ConvNeXt's processor squashes and ignores its crop_pct.
_CONVNEXT_SQUASHES = 384
_OWN_SHAPE = "keeps each image's own shape"

# What a family normalises with when its file does not say. Any other family uses 0.5 for both.
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_OPENAI = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
_DEFAULT_STATISTICS = {
    **dict.fromkeys(("Segformer", "MaskFormer", "Mask2Former", "OneFormer"), _IMAGENET),
    **dict.fromkeys(("Detr", "ConditionalDetr", "DeformableDetr", "GroundingDino"), _IMAGENET),
    **dict.fromkeys(("Bit", "Blip", "CLIP"), _OPENAI),
}


@dataclass(frozen=True)
class _Resize:
    """How a processor brings an image to the model's size, in our terms.

    `kept` holds the shares of the height and the width that the crop keeps. `inexact` describes anything that the
    processor does and this resize does not.
    """

    size: Size | None
    mode: ResizeMode
    kept: tuple[float, float] = (1, 1)
    inexact: str | None = None


def processor_hints(config: dict[str, Any]) -> Hints:
    """Read an image processor's config. Its size wins over the model's config, which fine-tuning does not update."""
    name = _class_name(config)
    family = family_of(config)
    resize = _resize(config, family)
    edges = _edges(config, family) if resize.mode == "fit" else {}
    unsupported = [key for key in _unsupported_steps(config) if key not in edges]
    if family.endswith(("Detr", "Dino")) and "do_pad" in unsupported and not config.get("pad_size"):
        unsupported.remove("do_pad")  # It pads a batch to its largest image, and so leaves one image as it is.
    inexact = f"sets {unsupported[0]}" if unsupported else resize.inexact

    guesses = []
    if not inexact and family not in _SQUARE + _SHORT_SIDE:
        guesses.append(f"{name} does only what the keys of its config say (--resize)")
    if not inexact and not setting(config, "do_resize", bool, True):
        guesses.append("images of another size are squashed, although the processor would not resize them (--resize)")
    kept_height, kept_width = resize.kept
    preprocessing = Preprocessing(
        resize=resize.mode,
        crop_fraction=kept_height,
        interpolation=_interpolation(config),
        mean=_statistic(config, family, "image_mean", neutral=0.0),
        std=_statistic(config, family, "image_std", neutral=1.0),
        crop_offset="floor",
        width_fraction=None if kept_width == kept_height else kept_width,
        **edges,
    )
    return Hints(
        size=resize.size,
        preprocessing=preprocessing,
        inexact=inexact,
        recolours=next((f"sets {key}" for key in unsupported if not _GEOMETRY.fullmatch(key)), None),
        exact_in_range=bool(edges.get("shortest_edge")) and not unsupported,
        guesses=tuple(Guess(text, "pixels") for text in guesses),
    )


def untested_hints(config: dict[str, Any]) -> Hints:
    """For a processor that the gate cannot run. If its code is unknown too, every key must be a known one."""
    hints = processor_hints(config)
    if family_of(config) in (*_SQUARE, *_SHORT_SIDE, *_DEFAULT_STATISTICS):
        unknown = [key for key in ("auto_map",) if config.get(key)]
    else:
        unknown = [key for key, value in config.items() if value and not _PLAIN_KEYS.fullmatch(key)]
    return replace(hints, inexact=f"sets {unknown[0]}") if unknown and not hints.inexact else hints


def check_reproduced(hints: Hints, overrides: Overrides, ranged: bool) -> None:
    """Refuse a processor with a step that we cannot reproduce, unless the user has said what stands in for it."""
    if hints.recolours and not (overrides.mean and overrides.std and "channel" not in hints.recolours):
        raise InputError(
            f"The image processor {hints.recolours}, which swin-deploy cannot reproduce. Do that step in a module of "
            "your own, and name that with --model file.py:function."
        )
    chosen = overrides.shortest_edge or overrides.longest_edge if ranged else overrides.crop_fraction
    if not hints.inexact or hints.recolours or overrides.resize or chosen or (ranged and hints.exact_in_range):
        return
    remedy = "Say how images are scaled with --shortest-edge" if ranged else "Choose the nearest resize with --resize"
    if hints.exact_in_range:
        remedy += ", or export a --size range"
    raise InputError(f"The image processor {hints.inexact}, which swin-deploy cannot reproduce. {remedy}.")


def family_of(config: dict[str, Any]) -> str:
    return re.sub("(ImageProcessor|FeatureExtractor).*", "", _class_name(config))


def _class_name(config: dict[str, Any]) -> str:
    return setting(config, "image_processor_type", str) or setting(config, "feature_extractor_type", str, "")


def _unsupported_steps(config: dict[str, Any]) -> list[str]:
    """The keys that turn on a step which a plain resize, crop and normalisation do not reproduce."""
    switches = [key for key in config if key.startswith("do_") and key.removeprefix("do_") not in _KNOWN_STEPS]
    return [key for key in switches if setting(config, key, bool)] + [key for key in _OTHER_STEPS if config.get(key)]


def _interpolation(config: dict[str, Any]) -> Interpolation:
    filters: tuple[Interpolation, ...] = get_args(Interpolation)  # In the order of Pillow's numbers.
    resample: int = setting(config, "resample", int, 2)
    if not 0 <= resample < len(filters):
        raise ValueError(f"resample is {resample}, which is none of Pillow's filters")
    return filters[resample]


def _statistic(config: dict[str, Any], family: str, key: str, neutral: float) -> tuple[float, ...]:
    """The mean or standard deviation for pixels from 0 to 1. It is `neutral` if the processor does not normalise."""
    value: float | list[float] = neutral
    if setting(config, "do_normalize", bool, family != "Swin2SR"):
        default = _DEFAULT_STATISTICS[family][key] if family in _DEFAULT_STATISTICS else 0.5
        value = setting(config, key, float | list[float], default)
    white = 255.0  # The value of a white pixel when the processor normalises it.
    if setting(config, "do_rescale", bool, True):
        white *= setting(config, "rescale_factor", float, 1 / 255)
    channels = value if isinstance(value, list) else [value]
    return tuple(channel / white for channel in channels)


def _resize(config: dict[str, Any], family: str) -> _Resize:
    crop = _sides(config, "crop_size") if setting(config, "do_center_crop", bool) else None
    if family == "Swin2SR":
        return _Resize(None, "fit", inexact=_OWN_SHAPE)
    if not setting(config, "do_resize", bool, True):
        return _Resize(crop, "crop", inexact="crops without resizing") if crop else _Resize(None, "squash")

    short_side = _short_side(config, family)
    resized = (short_side, short_side) if short_side else _sides(config, "size")
    if family == "Donut" and resized and isinstance(config["size"], list):
        resized = (resized[1], resized[0])  # Its older configs list the width first.
    crop_pct = setting(config, "crop_pct", float, 0.875 if family == "ConvNext" else None)
    if isinstance(config.get("size"), dict) and (not resized or config["size"].get("longest_edge")):
        return _Resize(crop, "fit", inexact=_OWN_SHAPE)
    if crop and resized:
        return _resize_then_crop(resized, crop, bool(short_side), bool(crop_pct))
    if not short_side:
        return _Resize(crop or resized, "squash")
    if not crop_pct:
        return _Resize(None, "fit", inexact=_OWN_SHAPE)
    if short_side >= _CONVNEXT_SQUASHES:
        return _Resize(parse_size(short_side), "squash")
    return _Resize(parse_size(short_side), "crop", (crop_pct, crop_pct))


def _short_side(config: dict[str, Any], family: str) -> int | None:
    """The length that the processor gives to an image's shorter side, if it resizes in that way."""
    size = config.get("size")
    side: int | None = None
    if isinstance(size, dict):
        side = setting(config, "size.shortest_edge", int)
    elif not isinstance(size, list) and (family in _SHORT_SIDE or "crop_pct" in config):
        side = setting(config, "size", int)
    return side


def _resize_then_crop(resized: Size, crop: Size, keeps_aspect: bool, has_crop_pct: bool) -> _Resize:
    kept = (min(crop[0] / resized[0], 1), min(crop[1] / resized[1], 1))
    inexact = None
    if crop[0] > resized[0] or crop[1] > resized[1]:
        inexact = "crops more than it resized to"
    elif has_crop_pct:
        inexact = "sets both crop_pct and crop_size"
    if keeps_aspect:
        return _Resize(crop, "crop", kept, inexact)
    return _Resize(crop, "squash" if crop == resized else "squash-crop", kept, inexact)


def _edges(config: dict[str, Any], family: str) -> dict[str, Any]:
    """The settings with which a bundle for a range of sizes scales images as this processor does."""
    if not isinstance(config.get("size"), dict):
        return {"shortest_edge": setting(config, "size", int)}
    edges = {key: setting(config, f"size.{key}", int) for key in ("shortest_edge", "longest_edge")}
    if family in ("MaskFormer", "Mask2Former"):
        edges["size_divisor"] = setting(config, "size_divisor", int, 32)
    return edges


def _sides(config: dict[str, Any], key: str) -> Size | None:
    """Read a size that is a number, a list, or a dict with a height and a width."""
    if not isinstance(config.get(key), dict):
        return setting(config, key, Size)
    sides = [setting(config, f"{key}.{side}", int) for side in ("height", "width")]
    return parse_size(sides) if all(sides) else None
