"""Hints from Microsoft's config tree: a YAML file, or the copy inside a training checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from swin_deploy.sources.hints import Hints
from swin_deploy.support.textfiles import read_text
from swin_deploy.values.options import parse_size
from swin_deploy.values.spec import Preprocessing

_MAX_BASES = 8


def yaml_hints(path: Path) -> Hints:
    """Read a YAML config together with the files that it lists under BASE."""
    return read_text(path, lambda text: config_hints(_with_bases(text, path.parent, _MAX_BASES)))


def _with_bases(text: str, folder: Path, depth: int) -> dict[str, Any]:
    config = yaml.safe_load(text)
    if not isinstance(config, dict) or not {"MODEL", "DATA", "BASE"} & config.keys():
        raise ValueError("it has no MODEL or DATA section, so it is not a Microsoft Swin config")
    if not depth:
        raise ValueError("its BASE files form a loop")
    merged: dict[str, Any] = {}
    for base in filter(None, config.get("BASE") or ()):
        path = folder / base
        merged = _merge(merged, _with_bases(read_text(path, str), path.parent, depth - 1))
    return _merge(merged, config)


def _merge(base: Any, update: Any) -> Any:
    if isinstance(base, dict) and isinstance(update, dict):
        return base | {key: _merge(base.get(key), value) for key, value in update.items()}
    return update


def config_hints(config: Mapping[str, Any]) -> Hints:
    """Read the parts of the tree that change what the model computes."""
    model, data = config.get("MODEL") or {}, config.get("DATA") or {}
    kind = model.get("TYPE", "swinv2" if "SWINV2" in model and "SWIN" not in model else "swin")
    if kind not in ("swin", "swinv2"):
        raise ValueError(f"MODEL.TYPE is {kind!r}, and only 'swin' and 'swinv2' are supported")
    swin = model.get(kind.upper()) or {}
    scale = swin.get("QK_SCALE")
    cropped = (config.get("TEST") or {}).get("CROP", True)
    interpolation = data.get("INTERPOLATION", "bicubic")

    def numbers(key: str) -> tuple[int, ...] | None:
        return tuple(map(int, swin[key])) if key in swin else None

    return Hints(
        size=parse_size(data.get("IMG_SIZE", 224)),
        window=(int(swin["WINDOW_SIZE"]),) if "WINDOW_SIZE" in swin else None,
        pretrained_window=numbers("PRETRAINED_WINDOW_SIZES"),
        qk_scale=None if scale in (None, "None") else float(scale),
        preprocessing=Preprocessing("crop" if cropped else "squash", interpolation=interpolation),
        depths=numbers("DEPTHS"),
        heads=numbers("NUM_HEADS"),
    )
