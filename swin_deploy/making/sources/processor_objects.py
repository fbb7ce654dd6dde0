"""A whole model's image processor: transformers' own object, and the rules that only such processors have."""

from __future__ import annotations

import importlib.util
import json
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from swin_deploy.bundle.guesses import Guess
from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.bundle.sizes import SizeRange
from swin_deploy.errors import require
from swin_deploy.images.transforms import Processor
from swin_deploy.making.sources.hints import Hints
from swin_deploy.making.sources.processors import family_of, processor_hints, untested_hints
from swin_deploy.making.sources.settings import setting
from swin_deploy.support.arrays import Size

_LONGEST_SIDE = 2048
_SHORTEST_SIDE = 32
_MATTING_SIZES = SizeRange((64, 64), (512, 512), (1024, 1024))


def open_processor(config: dict[str, Any]) -> tuple[Hints, Processor | None]:
    """What a whole model's processor states, and the processor itself if transformers has its class."""
    require("transformers", "Loading a whole model")
    if "sampling_rate" in config:
        guess = Guess("the folder's feature extractor is for audio, so the bundle takes what that gives", "pixels")
        return Hints(preprocessing=Preprocessing("squash", mean=(0.0,), std=(1.0,)), guesses=(guess,)), None
    processor = _built(config)
    if not processor:
        return _hints(config, untested_hints), None
    hints = hints_of(processor)
    if setting(config, "reduce_labels", bool):  # The older name, which the class no longer reads.
        hints = replace(hints, reduce_labels=True)
    return hints, _described(processor, hints)


def swin_processor_hints(config: dict[str, Any]) -> Hints:
    """For a bare Swin. Any class but ViT's, which is Swin's usual one, may do more than its config says."""
    is_usual = family_of(config) == "ViT" or not importlib.util.find_spec("transformers")
    processor = None if is_usual else _built(config)
    if not processor:
        return untested_hints(config)
    hints = processor_hints(_without_nulls(json.loads(processor.to_json_string())))
    return hints if hints.inexact else replace(hints, processor=_described(processor, hints))


def _built(config: dict[str, Any]) -> Any:
    import transformers

    family = family_of(config)
    names = (f"{family}ImageProcessorPil", f"{family}ImageProcessor")
    kind = next(filter(None, (getattr(transformers, name, None) for name in names)), None)
    # auto_map names code of the checkpoint's own. With class_info_file, OneFormer's would download a file.
    if not family or not hasattr(kind, "from_dict") or config.get("auto_map"):
        return None
    return kind.from_dict(_without(config, "class_info_file"))  # type: ignore[union-attr]


def _described(processor: Any, hints: Hints) -> Processor:
    assert hints.preprocessing
    name = type(processor).__name__.removesuffix("Pil")
    return Processor(name, processor, hints.preprocessing, hints.inexact, hints.size)


def _without_nulls(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if value is not None}


def is_processor(transform: object) -> bool:
    return "ImageProcessor" in type(transform).__name__ and hasattr(transform, "to_json_string")


def hints_of(processor: Any) -> Hints:
    """The object has its class's defaults filled in. The gate compares with it, so nothing about it is a guess."""
    return replace(_hints(json.loads(processor.to_json_string())), guesses=())


def _hints(config: dict[str, Any], read: Callable[[dict[str, Any]], Hints] = processor_hints) -> Hints:
    config = _without_nulls(config)
    reduce_labels = any(setting(config, key, bool) for key in ("do_reduce_labels", "reduce_labels"))
    if family_of(config) == "Swin2SR":
        hints = _mirrored(config)
    elif family_of(config) == "VitMatte":
        hints = trimap_hints(config)
    elif all(setting(config, f"do_{step}", bool) for step in ("resize", "thumbnail", "pad")):
        hints = _thumbnail(config)
    else:
        hints = _resized(config, read)
    return replace(hints, reduce_labels=reduce_labels)


def _with(hints: Hints, **settings: Any) -> Hints:
    assert hints.preprocessing
    return replace(hints, preprocessing=replace(hints.preprocessing, **settings))


def _without(config: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in keys}


def _mirrored(config: dict[str, Any]) -> Hints:
    """Swin2SR's processor never resizes."""
    hints = replace(processor_hints(config), inexact=None)
    if not setting(config, "do_pad", bool, True):
        return _with(hints, resize="reflect")
    divisor = setting(config, "size_divisor", int) or setting(config, "pad_size", int, 8)
    return _with(hints, resize="mirror", size_divisor=divisor)


def trimap_hints(config: dict[str, Any]) -> Hints:
    """ViTMatte's processor never resizes. It adds the trimap, which it does not normalise, and then pads with zeros."""
    colours = processor_hints(_without(config, "do_pad", "size_divisor")).preprocessing
    assert colours
    divisor = setting(config, "size_divisor", int) or setting(config, "size_divisibility", int, 32)
    settings = Preprocessing(
        "reflect",
        interpolation="bilinear",
        mean=(*(colours.mean * 3)[:3], 0.0),
        std=(*(colours.std * 3)[:3], 1 / (255 * setting(config, "rescale_factor", float, 1 / 255))),
        size_divisor=divisor if setting(config, "do_pad", bool, True) else 1,
        padding="mean",
        trimap=True,
    )
    return Hints(preprocessing=settings, size=_MATTING_SIZES.opt, sizes=_MATTING_SIZES)


def _thumbnail(config: dict[str, Any]) -> Hints:
    hints = processor_hints(_without(config, "do_thumbnail", "do_pad", "do_align_long_axis"))
    return _with(hints, resize="thumbnail", turn=setting(config, "do_align_long_axis", bool, False))


def _resized(config: dict[str, Any], read: Callable[[dict[str, Any]], Hints]) -> Hints:
    family = family_of(config)
    divisor = setting(config, "size_divisor", int)
    handled = []
    if "pad_size" not in config and (not divisor or family != "DPT"):
        handled.append("do_pad")  # It pads a batch to its largest image, and so leaves one image as it is.
    stretches = family in ("MaskFormer", "Mask2Former")
    if stretches or (family == "DPT" and not setting(config, "do_pad", bool)):
        handled.append("size_divisor")
    hints = read(_without(config, *handled))
    settings = hints.preprocessing
    assert settings
    if hints.exact_in_range:
        settings = replace(settings, resize="edges", size_divisor=divisor if stretches else None)
        sizes = sizes_for(settings)
        return replace(hints, preprocessing=settings, inexact=None, size=sizes.opt, sizes=sizes)
    if settings.resize != "squash" or not hints.size or hints.inexact:
        return hints
    if stretches and divisor:
        return replace(hints, size=_rounded_up(hints.size, divisor))
    step = setting(config, "ensure_multiple_of", int, 1)
    return replace(hints, size=(round(hints.size[0] / step) * step, round(hints.size[1] / step) * step))


def sizes_for(settings: Preprocessing) -> SizeRange:
    """A range that holds what these edges make of any but very long images. OPT is for a photograph of 3 by 4."""
    assert settings.shortest_edge
    short = min(settings.shortest_edge, settings.longest_edge or _LONGEST_SIDE, _LONGEST_SIDE)
    long = min(settings.longest_edge or _LONGEST_SIDE, 3 * short, _LONGEST_SIDE)
    least = min(max(short // 2, _SHORTEST_SIDE), short)
    sizes = ((least, least), (short, min(short * 4 // 3, long)), (long, long))
    smallest, usual, largest = (_rounded_up(size, settings.size_divisor or 1) for size in sizes)
    return SizeRange(smallest, usual, largest)


def _rounded_up(size: Size, step: int) -> Size:
    return math.ceil(size[0] / step) * step, math.ceil(size[1] / step) * step
