"""Hints from Microsoft's config tree: a YAML file, or the copy inside a training checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from swin_deploy.bundle.preprocessing import Interpolation, Preprocessing
from swin_deploy.making.sources.hints import Hints
from swin_deploy.making.sources.settings import setting, stated
from swin_deploy.support.arrays import Size
from swin_deploy.support.textfiles import read_text

_MAX_BASES = 8
_SWIN_KEYS = {"PATCH_SIZE", "IN_CHANS", "EMBED_DIM", "DEPTHS", "NUM_HEADS", "WINDOW_SIZE", "MLP_RATIO", "QKV_BIAS"}
_SWIN_KEYS |= {"QK_SCALE", "APE", "PATCH_NORM", "PRETRAINED_WINDOW_SIZES"}


def yaml_hints(path: Path) -> Hints:
    """Read a YAML config together with the files that it lists under BASE."""

    def parse(text: str) -> Hints:
        config = _with_bases(text, path.parent, _MAX_BASES)
        hints = config_hints(config)
        _check_sections(config)
        return hints

    return read_text(path, parse)


def _check_sections(config: dict[str, Any]) -> None:
    """Refuse a file whose settings would be ignored, as they are when the indentation is wrong."""
    model = setting(config, "MODEL", dict, {})
    others = (setting(config, key, Any) for key in ("DATA.IMG_SIZE", "DATA.INTERPOLATION", "TEST.CROP"))
    if not (model.get("SWIN") or model.get("SWINV2")) and all(value is None for value in others):
        raise ValueError("it sets nothing of MODEL.SWIN, MODEL.SWINV2, DATA.IMG_SIZE, DATA.INTERPOLATION or TEST.CROP")
    misplaced = config.keys() & {*_SWIN_KEYS, "SWIN", "SWINV2", "IMG_SIZE", "CROP"}
    misplaced |= model.keys() & _SWIN_KEYS
    if misplaced:
        raise ValueError(f"{min(misplaced)} is outside its section, so check the indentation")


def _with_bases(text: str, folder: Path, depth: int) -> dict[str, Any]:
    """Parse a config, and merge it over its BASE files, which may nest `depth` deep."""
    config = yaml.safe_load(text)
    if not isinstance(config, dict) or not {"MODEL", "DATA", "TEST", "BASE"} & config.keys():
        raise ValueError("it has no MODEL or DATA section, so it is not a Microsoft Swin config")
    if not depth:
        raise ValueError("its BASE files form a loop")
    merged: dict[str, Any] = {}
    for base in filter(None, setting(config, "BASE", list[str], ())):
        path = folder / base
        merged = _merge(merged, _with_bases(read_text(path, str), path.parent, depth - 1))
    return _merge(merged, config)


def _merge(base: Any, update: Any) -> Any:
    if isinstance(base, dict) and isinstance(update, dict):
        return base | {key: _merge(base.get(key), value) for key, value in update.items()}
    return update


def config_hints(config: Mapping[str, Any]) -> Hints:
    """Read the parts of the tree that change what the model computes."""
    model = setting(config, "MODEL", dict, {})
    kind = setting(config, "MODEL.TYPE", str, "swinv2" if "SWINV2" in model and "SWIN" not in model else "swin")
    if kind not in ("swin", "swinv2"):
        raise ValueError(f"MODEL.TYPE is {kind!r}, and only 'swin' and 'swinv2' are supported")
    section = f"MODEL.{kind.upper()}"
    other = "SWIN" if kind == "swinv2" else "SWINV2"
    if unknown := sorted(map(str, setting(config, section, dict, {}).keys() - _SWIN_KEYS)):
        raise ValueError(f"{section}.{unknown[0]} is not a setting of Microsoft's Swin")
    if model.get(other) and not model.get(kind.upper()):
        raise ValueError(f"MODEL.TYPE is {kind!r}, but the settings are under MODEL.{other}")

    def swin(key: str, type_: Any) -> Any:
        return setting(config, f"{section}.{key}", type_)

    window = swin("WINDOW_SIZE", int)
    return Hints(
        size=setting(config, "DATA.IMG_SIZE", Size, (224, 224)),
        window=None if window is None else (window,),
        pretrained_window=swin("PRETRAINED_WINDOW_SIZES", tuple[int, ...]),
        qk_scale=swin("QK_SCALE", float),
        preprocessing=Preprocessing(
            "crop" if setting(config, "TEST.CROP", bool, True) else "squash",
            interpolation=setting(config, "DATA.INTERPOLATION", Interpolation, "bicubic"),
        ),
        depths=swin("DEPTHS", tuple[int, ...]),
        heads=swin("NUM_HEADS", tuple[int, ...]),
        shape=stated(
            width=swin("EMBED_DIM", int),
            patch=swin("PATCH_SIZE", int),
            channels=swin("IN_CHANS", int),
            mlp_ratio=swin("MLP_RATIO", float),
            qkv_bias=swin("QKV_BIAS", bool),
            absolute_position=swin("APE", bool),
            patch_norm=swin("PATCH_NORM", bool),
        ),
    )
