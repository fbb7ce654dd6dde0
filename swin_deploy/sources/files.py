"""From a file, folder or hub name to named tensors."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from swin_deploy.errors import InputError, first_line
from swin_deploy.sources.hub import Repository
from swin_deploy.sources.hub_configs import CONFIG_NAMES
from swin_deploy.sources.unpickle import load_pickle
from swin_deploy.support.textfiles import read_text

_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".tar")
_STANDARD_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_EMA_KEYS = ("state_dict_ema", "model_ema", "ema_state_dict", "ema_model", "ema")
_RAW_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "module")
_HEAD_KEYS = ("head", "classifier", "fc")
_TRAINING_STATE = re.compile("optim|sched|scaler|rng|amp")


@dataclass(frozen=True)
class Contents:
    """The tensors of a file, the training config beside them, and any choice made between copies."""

    tensors: dict[str, torch.Tensor]
    config: Any = None
    guesses: tuple[str, ...] = ()


def locate(source: str, revision: str | None = None) -> Path:
    """The weights file that a source string means, downloaded if it is a hub name."""
    path = Path(source).expanduser()
    if path.exists():
        return _weights_in(path) if path.is_dir() else path
    if path.suffix.lower() in _SUFFIXES or not re.fullmatch(r"(hf[-_]hub:)?\w[\w.-]*(/[\w.-]+)?", source):
        raise InputError(f"{source} does not exist. Give a checkpoint file, a folder or a hub name.")
    name = re.sub(r"^hf[-_]hub:", "", source)
    repository = Repository(name if "/" in name else f"timm/{name}", revision)
    for name in CONFIG_NAMES:
        repository.fetch(name)
    weights = repository.first_of(_STANDARD_NAMES)
    for shard in _shards(weights):
        repository.first_of([shard])
    return weights


def _shards(path: Path) -> list[str]:
    """The files that an index names, or none for any other file."""
    if not path.name.endswith(".index.json"):
        return []
    return read_text(path, lambda text: sorted({Path(name).name for name in json.loads(text)["weight_map"].values()}))


def _weights_in(folder: Path) -> Path:
    for name in _STANDARD_NAMES:
        if (folder / name).is_file():
            return folder / name
    found = sorted(path for path in folder.iterdir() if path.suffix.lower() in _SUFFIXES and path.name[0] != ".")
    if len(found) != 1:
        names = ", ".join(path.name for path in found[:5]) or "none"
        raise InputError(f"{folder} should hold one checkpoint (found: {names}). Name the file itself.")
    return found[0]


def read(path: Path, copy: str | None) -> Contents:
    """Read a weights file or shard index. `copy` picks `ema` or `raw` weights."""
    if shards := _shards(path):
        parts = [read(path.parent / shard, copy).tensors for shard in shards]
        return Contents({key: tensor for part in parts for key, tensor in part.items()})
    try:
        loaded = load_file(path) if path.suffix.lower() == ".safetensors" else load_pickle(path)
    except Exception as error:
        raise InputError(
            f"{path} is truncated or is not a checkpoint ({first_line(error)}). Copy, download or save it again."
        ) from error
    if not (tensors := _flatten(loaded)):
        raise InputError(f"{path} holds no named tensors. Save model.state_dict(), not the model itself.")
    key, guesses = _choose_copy(loaded, copy)
    if key:
        others = [str(name) for name, value in loaded.items() if name not in _EMA_KEYS + _RAW_KEYS and _flatten(value)]
        heads = {name: loaded[name] for name in others if name in _HEAD_KEYS}
        tensors = _flatten({key: loaded[key], **heads} if heads else loaded[key])
        if unread := [name for name in others if name not in heads and not _TRAINING_STATE.search(name)]:
            guesses.append(f"the model is under '{key}', and the tensors under {', '.join(unread)} are no part of it")
    return Contents(tensors, loaded.get("config"), tuple(guesses))


def _choose_copy(loaded: Mapping[str, Any], copy: str | None) -> tuple[str | None, list[str]]:
    ema, raw = (next((key for key in keys if _flatten(loaded.get(key))), None) for keys in (_EMA_KEYS, _RAW_KEYS))
    if raw and ema == "ema_state_dict" and ("meta" in loaded or "steps" in loaded[ema]):
        ema, raw = raw, ema  # mmengine swaps the two when it saves.
    if copy == "ema" and not ema:
        raise InputError("The checkpoint holds no EMA weights. Drop --weights ema.")
    if ema and raw and not copy:
        return ema, [f"the EMA weights under '{ema}' are the ones to use (--weights)"]
    return (raw if copy == "raw" and raw else ema or raw), []


def _flatten(node: Any, prefix: str = "", depth: int = 4) -> dict[str, torch.Tensor]:
    tensors = {}
    if isinstance(node, Mapping) and depth:
        for key, value in node.items():
            if isinstance(value, torch.Tensor):
                tensors[f"{prefix}{key}"] = value
            else:
                tensors.update(_flatten(value, f"{prefix}{key}.", depth - 1))
    return tensors
