"""The preprocessing that a transformers image processor states."""

from __future__ import annotations

import re
from typing import Any, get_args

from swin_deploy.sources.hints import Hints
from swin_deploy.sources.settings import setting
from swin_deploy.values.guesses import Guess
from swin_deploy.values.options import parse_size
from swin_deploy.values.spec import Interpolation, Preprocessing, ResizeMode, Size

# These classes do only what their keys say. The second group reads a lone number as the shorter side.
_SQUARE = ("ViT", "DeiT", "Beit", "Segformer", "Siglip", "Blip", "")
_SHORT_SIDE = ("Bit", "CLIP", "ConvNext", "MobileNetV1", "MobileNetV2")
_KNOWN_STEPS = ("resize", "center_crop", "rescale", "normalize", "convert_rgb", "reduce_labels", "convert_annotations")
_OTHER_STEPS = ("size_divisor", "keep_aspect_ratio", "rescale_offset", "include_top")
# From this size on, ConvNeXt's processor squashes and ignores its crop_pct.
_CONVNEXT_SQUASHES = 384
_OWN_SHAPE = "keeps each image's own shape"


def processor_hints(config: dict[str, Any]) -> Hints:
    """The processor's size wins over the config's, which fine-tuning at another size leaves as it was."""
    name = setting(config, "image_processor_type", str) or setting(config, "feature_extractor_type", str, "")
    family = re.sub("(ImageProcessor|FeatureExtractor).*", "", name)
    gain = 255 * (setting(config, "rescale_factor", float, 1 / 255) if setting(config, "do_rescale", bool, True) else 1)
    normalises = setting(config, "do_normalize", bool, family != "Swin2SR")

    def per_channel(key: str, idle: float) -> tuple[float, ...]:
        value = setting(config, key, float | list[float], 0.5) if normalises else idle
        return tuple(part / gain for part in (value if isinstance(value, list) else [value]))

    size, mode, fractions, inexact = _geometry(config, family)
    edges = _edges(config, family) if mode == "fit" else {}
    steps = [
        key for key in config if key.startswith("do_") and key[3:] not in _KNOWN_STEPS and setting(config, key, bool)
    ]
    if steps := steps + [key for key in _OTHER_STEPS if config.get(key) and key not in edges]:
        inexact = f"sets {steps[0]}"
    if not 0 <= (resample := setting(config, "resample", int, 2)) < len(get_args(Interpolation)):
        raise ValueError(f"resample is {resample}, which is none of Pillow's filters")
    guesses = [f"{name} does only what its keys say (--resize)"] * (family not in _SQUARE + _SHORT_SIDE and not inexact)
    if not setting(config, "do_resize", bool, True) and not inexact:
        guesses.append("images of another size are squashed, where the processor would not resize them (--resize)")
    preprocessing = Preprocessing(
        resize=mode,
        crop_fraction=fractions[0],
        interpolation=get_args(Interpolation)[resample],
        mean=per_channel("image_mean", 0.0),
        std=per_channel("image_std", 1.0),
        crop_offset="floor",
        width_fraction=None if fractions[1] == fractions[0] else fractions[1],
        **edges,
    )
    return Hints(
        size=size,
        preprocessing=preprocessing,
        inexact=inexact,
        exact_in_range=bool(edges.get("shortest_edge")) and not steps,
        guesses=tuple(Guess(g, "pixels") for g in guesses),
    )


def _geometry(config: dict[str, Any], family: str) -> tuple[Size | None, ResizeMode, tuple[float, float], str | None]:
    """The input size, the resize, the shares of height and width that the crop keeps, and what does not fit those."""
    crop = _sides(config, "crop_size") if setting(config, "do_center_crop", bool) else None
    if family == "Swin2SR":
        return None, "fit", (1, 1), _OWN_SHAPE
    if not setting(config, "do_resize", bool, True):
        return crop, "crop" if crop else "squash", (1, 1), "crops without resizing" if crop else None
    keyed = isinstance(config.get("size"), dict)
    short = setting(config, "size.shortest_edge", int) if keyed else None
    if not keyed and not isinstance(config.get("size"), list) and (family in _SHORT_SIDE or "crop_pct" in config):
        short = setting(config, "size", int)
    frame = (short, short) if short else _sides(config, "size")
    fraction = setting(config, "crop_pct", float, 0.875 if family == "ConvNext" else None)
    if keyed and (not frame or config["size"].get("longest_edge")):
        return crop, "fit", (1, 1), _OWN_SHAPE
    if fraction and short and not crop:
        squashes = short >= _CONVNEXT_SQUASHES
        return parse_size(short), "squash" if squashes else "crop", (1, 1) if squashes else (fraction, fraction), None
    if not crop or not frame:
        return (None, "fit", (1, 1), _OWN_SHAPE) if short else (crop or frame, "squash", (1, 1), None)
    shares = (min(crop[0] / frame[0], 1), min(crop[1] / frame[1], 1))
    inexact = "sets both crop_pct and crop_size" if fraction else None
    if crop[0] > frame[0] or crop[1] > frame[1]:
        inexact = "crops more than it resized to"
    return crop, "crop" if short else "squash" if crop == frame else "squash-crop", shares, inexact


def _edges(config: dict[str, Any], family: str) -> dict[str, Any]:
    """What a bundle with a range of sizes needs in order to scale as this processor does."""
    if not isinstance(config.get("size"), dict):
        return {"shortest_edge": setting(config, "size", int)}
    edges = {key: setting(config, f"size.{key}", int) for key in ("shortest_edge", "longest_edge")}
    return edges | (
        {"size_divisor": setting(config, "size_divisor", int, 32)} if family in ("MaskFormer", "Mask2Former") else {}
    )


def _sides(config: dict[str, Any], key: str) -> Size | None:
    if not isinstance(config.get(key), dict):
        return setting(config, key, Size)
    sides = [setting(config, f"{key}.{side}", int) for side in ("height", "width")]
    return parse_size(sides) if all(sides) else None
