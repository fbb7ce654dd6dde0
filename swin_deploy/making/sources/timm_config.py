"""Hints from timm's hub config, and from the arguments that its training script and torchvision's keep."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from swin_deploy.bundle.preprocessing import Interpolation, Preprocessing, ResizeMode
from swin_deploy.making.sources.hints import Hints
from swin_deploy.making.sources.settings import setting, stated
from swin_deploy.making.swin.spec import Activation, Pooling
from swin_deploy.support.arrays import Size

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_tanh": "gelu-tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
POOLINGS: dict[str, Pooling] = {
    "avg": "average",
    "fast": "average",
    "fast_avg": "average",
    "max": "max",
    "fast_max": "max",
}
_RESIZES: dict[str, ResizeMode] = {"center": "crop", "squash": "squash-crop", "border": "border"}
# The model arguments whose effect is known. Any other is refused, unless it matches `_HARMLESS`.
_KNOWN = {
    *("img_size", "strict_img_size", "dynamic_img_size"),
    *("window_size", "pretrained_window_sizes", "always_partition"),
    *("act_layer", "norm_layer", "global_pool"),
    *("depths", "num_heads", "embed_dim", "patch_size", "in_chans", "qkv_bias", "mlp_ratio"),
}
# These matter only to training, or show in the shapes of the tensors.
_HARMLESS = re.compile(r"\w*drop\w*_rate|weight_init|device|dtype|num_classes|head_dim|features_only|out_indices")


def timm_hints(config: dict[str, Any]) -> Hints:
    """Read a timm hub config. Its architecture name is the only record of a V2 model's windows."""
    data = setting(config, "pretrained_cfg", dict) or config
    arguments = stated(global_pool=config.get("global_pool")) | setting(config, "model_args", dict, {})
    names = setting(config, "label_names", dict[int, str | int] | list[str | int])
    names = [names[index] for index in range(len(names))] if isinstance(names, dict) else names
    size = setting(data, "input_size", tuple[int, int, int])
    hints = Hints(
        dialect="timm",
        size=size[1:] if size else None,
        preprocessing=timm_preprocessing(data),
        labels=tuple(map(str, names)) if names else None,
    )
    return _with_arguments(hints, setting(config, "architecture", str, ""), arguments, "model_args")


def training_hints(args: Mapping[str, Any], layout: str) -> Hints:
    """Read the `args` that timm's and torchvision's training scripts save. Those of other scripts are ignored."""
    if layout == "torchvision" and "val_crop_size" in args:
        crop = setting(args, "val_crop_size", int, 224)
        side = setting(args, "val_resize_size", int, 256)
        method = setting(args, "interpolation", Interpolation, "bilinear")
        return Hints(size=(crop, crop), preprocessing=Preprocessing("crop", min(crop / side, 1), method))
    if layout != "microsoft" or not str(args.get("model")).rpartition("/")[2].startswith("swin"):
        return Hints()
    size = setting(args, "input_size", tuple[int, int, int] | int)
    pixels = stated(
        crop_fraction=setting(args, "crop_pct", float),
        interpolation=setting(args, "interpolation", Interpolation | Literal[""]) or None,
        mean=setting(args, "mean", tuple[float, ...]),
        std=setting(args, "std", tuple[float, ...]),
    )
    if isinstance(size, int):
        size = (size, size)
    elif size:
        size = size[1:]  # The channels come first.
    hints = Hints(size=size or setting(args, "img_size", Size), pixels=pixels)
    arguments = stated(global_pool=args.get("gp")) | setting(args, "model_kwargs", dict, {})
    return _with_arguments(hints, args["model"], arguments, "model_kwargs")


def _with_arguments(hints: Hints, architecture: str, arguments: dict[str, Any], section: str) -> Hints:
    """Add what timm's model name and constructor arguments state. `section` names the arguments in an error."""
    if unknown := [key for key in arguments if key not in _KNOWN and not _HARMLESS.fullmatch(key)]:
        raise ValueError(f"{section} sets {unknown[0]}, whose effect is not known")
    window, pretrained = _windows_in_name(architecture)
    window = _window_argument(arguments) or window
    setting(arguments, "norm_layer", Literal["layernorm"])  # Refuses any other norm.
    pooling = setting(arguments, "global_pool", Literal[(*POOLINGS, "")], "avg")
    size = setting(arguments, "img_size", Size) or hints.size
    flexible = setting(arguments, "dynamic_img_size", bool) or not setting(arguments, "strict_img_size", bool, True)
    return replace(
        hints,
        dialect="timm-always-partition" if setting(arguments, "always_partition", bool) else hints.dialect,
        size=size,
        built_for=size if flexible else None,
        window=window,
        pretrained_window=setting(arguments, "pretrained_window_sizes", tuple[int, ...]) or pretrained,
        eps=1e-5,
        usual_scale=True,
        activation=_ACTIVATIONS[setting(arguments, "act_layer", Literal[tuple(_ACTIVATIONS)], "gelu")],
        pooling=POOLINGS.get(pooling),
        depths=setting(arguments, "depths", tuple[int, ...]),
        heads=setting(arguments, "num_heads", tuple[int, ...]),
        shape=stated(
            width=setting(arguments, "embed_dim", int),
            patch=setting(arguments, "patch_size", int),
            channels=setting(arguments, "in_chans", int),
            qkv_bias=setting(arguments, "qkv_bias", bool),
            mlp_ratio=setting(arguments, "mlp_ratio", float),
        ),
    )


def _windows_in_name(architecture: str) -> tuple[tuple[int, ...] | None, tuple[int, ...] | None]:
    """The window and the pretrained windows that a name with "window7" or "window12to16" in it states."""
    match = re.search(r"window(\d+)(?:to(\d+))?", architecture)
    if not match:
        return None, None
    first = int(match[1])
    if match[2]:
        return (int(match[2]),), (first, first, first, first // 2)
    return (first,), (0,)


def _window_argument(arguments: dict[str, Any]) -> tuple[int, ...] | None:
    """The sides that `window_size` states: one for the whole model, or one for each stage."""
    sides = setting(arguments, "window_size", int | list[int | tuple[int, int]])
    if not sides:
        return None
    # timm reads two numbers as one window's height and width.
    is_one_window = isinstance(sides, int) or (len(sides) == 2 and isinstance(sides[0], int))
    windows = [sides] if is_one_window else sides
    if any(not isinstance(window, int) and window[0] != window[1] for window in windows):
        raise ValueError(f"window_size is {sides}, and only square windows are supported")
    return tuple(window if isinstance(window, int) else window[0] for window in windows)


def timm_preprocessing(data: dict[str, Any]) -> Preprocessing | None:
    """The evaluation transform of a timm `pretrained_cfg`."""
    if "mean" not in data:
        return None
    mode = setting(data, "crop_mode", Literal[tuple(_RESIZES)], "center")
    fraction = setting(data, "crop_pct", float, 0.875)
    if not 0 < fraction <= 1:
        raise ValueError(f"crop_pct is {fraction}, and must be above 0 and at most 1")
    return Preprocessing(
        resize="squash" if (mode, fraction) == ("squash", 1) else _RESIZES[mode],
        crop_fraction=fraction,
        interpolation=setting(data, "interpolation", Interpolation, "bicubic"),
        mean=setting(data, "mean", tuple[float, ...]),
        std=setting(data, "std", tuple[float, ...], ()),
    )
