"""Hints from timm's hub config, and from the arguments that its training script and torchvision's keep."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from swin_deploy.sources.hints import Hints
from swin_deploy.sources.settings import setting, stated
from swin_deploy.values.spec import Activation, Interpolation, Pooling, Preprocessing, ResizeMode, Size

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
_READ = {
    "img_size",
    "window_size",
    "pretrained_window_sizes",
    "always_partition",
    "strict_img_size",
    "dynamic_img_size",
}
_READ |= {"act_layer", "norm_layer", "global_pool", "depths", "num_heads", "embed_dim", "patch_size", "in_chans"}
_READ |= {"qkv_bias", "mlp_ratio"}
# These matter only to training, or show in the shapes of the tensors.
_IDLE = re.compile(r"\w*drop\w*_rate|weight_init|device|dtype|num_classes|head_dim|features_only|out_indices")


def timm_hints(config: dict[str, Any]) -> Hints:
    """Read a timm hub config. Its architecture name is the only record of a V2 model's windows."""
    data = setting(config, "pretrained_cfg", dict) or config
    arguments = stated(global_pool=config.get("global_pool")) | setting(config, "model_args", dict, {})
    names = setting(config, "label_names", dict[int, str | int] | list[str | int])
    names = [names[index] for index in range(len(names))] if isinstance(names, dict) else names
    size = setting(data, "input_size", tuple[int, int, int])
    hints = Hints(
        dialect="timm",
        size=size and size[1:],
        preprocessing=timm_preprocessing(data),
        labels=tuple(map(str, names)) if names else None,
    )
    return _with_arguments(hints, setting(config, "architecture", str, ""), arguments, "model_args")


def training_hints(args: Mapping[str, Any], layout: str) -> Hints:
    """The arguments of the two libraries' own training scripts. Those of any other could mean anything."""
    if layout == "torchvision" and "val_crop_size" in args:
        crop, side = setting(args, "val_crop_size", int, 224), setting(args, "val_resize_size", int, 256)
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
    size = (size, size) if isinstance(size, int) else size and size[1:]
    hints = Hints(size=size or setting(args, "img_size", Size), pixels=pixels)
    arguments = stated(global_pool=args.get("gp")) | setting(args, "model_kwargs", dict, {})
    return _with_arguments(hints, args["model"], arguments, "model_kwargs")


def _with_arguments(hints: Hints, architecture: str, arguments: dict[str, Any], section: str) -> Hints:
    if unknown := [key for key in arguments if key not in _READ and not _IDLE.fullmatch(key)]:
        raise ValueError(f"{section} sets {unknown[0]}, whose effect is not known")
    window: tuple[int, ...] | None = None
    pretrained = None
    if match := re.search(r"window(\d+)(?:to(\d+))?", architecture):
        first = int(match[1])
        window = (int(match[2] or first),)
        pretrained = (first, first, first, first // 2) if match[2] else (0,)
    if sides := setting(arguments, "window_size", int | list[int | tuple[int, int]]):
        # timm reads two numbers as one window's height and width.
        pairs = [sides] if isinstance(sides, int) or (len(sides) == 2 and isinstance(sides[0], int)) else sides
        if any(not isinstance(pair, int) and pair[0] != pair[1] for pair in pairs):
            raise ValueError(f"window_size is {sides}, and only square windows are supported")
        window = tuple(pair if isinstance(pair, int) else pair[0] for pair in pairs)
    setting(arguments, "norm_layer", Literal["layernorm"])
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


def timm_preprocessing(data: dict[str, Any]) -> Preprocessing | None:
    """The evaluation transform of a timm `pretrained_cfg`."""
    if "mean" not in data:
        return None
    mode, fraction = (
        setting(data, "crop_mode", Literal[tuple(_RESIZES)], "center"),
        setting(data, "crop_pct", float, 0.875),
    )
    if not 0 < fraction <= 1:
        raise ValueError(f"crop_pct is {fraction}, and must be above 0 and at most 1")
    return Preprocessing(
        resize="squash" if (mode, fraction) == ("squash", 1) else _RESIZES[mode],
        crop_fraction=fraction,
        interpolation=setting(data, "interpolation", Interpolation, "bicubic"),
        mean=setting(data, "mean", tuple[float, ...]),
        std=setting(data, "std", tuple[float, ...], ()),
    )
