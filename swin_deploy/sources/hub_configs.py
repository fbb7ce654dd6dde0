"""Hints from the JSON files that transformers and timm keep beside their weights."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any, get_args

from swin_deploy.sources.hints import Hints
from swin_deploy.support.textfiles import read_text
from swin_deploy.values.options import parse_size
from swin_deploy.values.spec import Activation, Interpolation, Preprocessing

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu-tanh",
    "gelu_fast": "gelu-tanh",
    "gelu_pytorch_tanh": "gelu-tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
CONFIG_NAMES = ("config.json", "preprocessor_config.json")


def folder_hints(folder: Path, layout: str) -> Hints:
    """Read the config files of the library that the tensors' layout belongs to, where they exist."""
    hints = Hints()
    config, processor = (folder / name for name in CONFIG_NAMES)
    if config.is_file():
        hints = read_text(config, lambda text: _config_hints(json.loads(text), layout))
    if processor.is_file() and layout == "huggingface":
        hints |= read_text(processor, lambda text: _processor_hints(json.loads(text)))
    return hints


def _config_hints(config: dict[str, Any], layout: str) -> Hints:
    if layout == "huggingface":
        return transformers_hints(config)
    return timm_hints(config) if layout == "microsoft" and "architecture" in config else Hints()


def transformers_hints(config: dict[str, Any]) -> Hints:
    """Read a Swin config, or the backbone config inside a detector's or segmenter's."""
    nested = config.get("backbone_config")
    swin = nested or config
    if swin.get("model_type") not in ("swin", "swinv2", "maskformer-swin"):
        raise ValueError(f"its model_type is {swin.get('model_type')!r}, not 'swin' or 'swinv2'")
    activation = swin.get("hidden_act", "gelu")
    if activation not in _ACTIVATIONS:
        raise ValueError(f"hidden_act {activation!r} is not one of {', '.join(_ACTIVATIONS)}")
    v2 = swin["model_type"] == "swinv2"
    task = "".join(config.get("architectures") or ())
    names = {int(index): str(name) for index, name in (config.get("id2label") or {}).items()}
    size = parse_size(swin.get("image_size", 224))
    classifier = task.endswith("ForImageClassification")
    return Hints(
        dialect="huggingface-backbone" if not v2 and (nested or task.endswith("Backbone")) else None,
        size=size,
        built_for=size if v2 else None,
        window=(int(swin.get("window_size", 7)),),
        pretrained_window=tuple(map(int, swin.get("pretrained_window_sizes") or (0,))) if v2 else None,
        eps=float(swin.get("layer_norm_eps", 1e-5)),
        activation=_ACTIVATIONS[activation],
        labels=tuple(names[index] for index in range(len(names))) if names and classifier else None,
        depths=tuple(map(int, swin["depths"])) if "depths" in swin else None,
        heads=tuple(map(int, swin["num_heads"])) if "num_heads" in swin else None,
        classes=len(names) if classifier and names else None,
    )


def _processor_hints(config: dict[str, Any]) -> Hints:
    """The processor's size wins over the config's, which fine-tuning at another size leaves as it was."""

    def per_channel(key: str, default: float) -> tuple[float, ...]:
        value = config.get(key, 0.5) if config.get("do_normalize", True) else default
        return tuple(float(part) / gain for part in (value if isinstance(value, list) else [value]))

    gain = 255 * config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 255
    size, crop = config.get("size"), config.get("crop_size") if config.get("do_center_crop") else None
    short_side = size.get("shortest_edge") if isinstance(size, dict) else size if crop else None
    fraction = config.get("crop_pct")
    if crop and short_side:
        fraction = (crop["height"] if isinstance(crop, dict) else crop) / short_side
    final = crop or (size if config.get("do_resize", True) else None)
    if isinstance(final, dict):
        final = (final["height"], final["width"]) if "height" in final else None
    preprocessing = Preprocessing(
        resize="crop" if fraction else "fit" if short_side else "squash",
        crop_fraction=min(float(fraction or 1), 1.0),
        interpolation=get_args(Interpolation)[config.get("resample", 2)],
        mean=per_channel("image_mean", 0.0),
        std=per_channel("image_std", 1.0),
        crop_offset="floor",
    )
    return Hints(size=parse_size(final) if final else None, preprocessing=preprocessing)


def timm_hints(config: dict[str, Any]) -> Hints:
    """Read a timm hub config. Its architecture name is the only record of a V2 model's windows."""
    data = config.get("pretrained_cfg") or config
    arguments = config.get("model_args") or {}
    if (pooling := config.get("global_pool", "avg")) not in ("avg", ""):
        raise ValueError(f"global_pool is {pooling!r}, and only average pooling is supported")
    window = pretrained = None
    if match := re.search(r"window(\d+)(?:to(\d+))?", config.get("architecture", "")):
        first = int(match[1])
        window = (int(match[2] or first),)
        pretrained = (first, first, first, first // 2) if match[2] else (0,)
    if isinstance(side := arguments.get("window_size"), int):
        window = (side,)
    names = config.get("label_names")
    return Hints(
        dialect="timm-always-partition" if arguments.get("always_partition") else "timm",
        size=parse_size(arguments.get("img_size") or data["input_size"][1:]) if "input_size" in data else None,
        window=window,
        pretrained_window=tuple(arguments.get("pretrained_window_sizes", ())) or pretrained,
        preprocessing=timm_preprocessing(data),
        labels=tuple(map(str, names)) if isinstance(names, list) else None,
    )


def timm_preprocessing(data: dict[str, Any]) -> Preprocessing | None:
    """The evaluation transform of a timm `pretrained_cfg`."""
    if "mean" not in data:
        return None
    return Preprocessing(
        resize="squash" if data.get("crop_mode") == "squash" else "crop",
        crop_fraction=float(data.get("crop_pct", 0.875)),
        interpolation=data.get("interpolation", "bicubic"),
        mean=tuple(data["mean"]),
        std=tuple(data["std"]),
    )
