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
from swin_deploy.sources.copies import choose_copy, flatten
from swin_deploy.sources.hub import Repository
from swin_deploy.sources.hub_configs import CONFIG_NAMES, PROCESSOR
from swin_deploy.sources.unpickle import attributes_of, load_pickle
from swin_deploy.support.textfiles import read_text

_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".tar")
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_NAMES = ("adapter_model.safetensors", "adapter_model.bin")
STANDARD_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")


@dataclass(frozen=True)
class Contents:
    """The tensors of a file, the training config and arguments beside them, and any choice made between copies."""

    tensors: dict[str, torch.Tensor]
    config: Any = None
    guesses: tuple[str, ...] = ()
    arguments: Mapping[str, Any] | None = None


def locate(source: str, revision: str | None = None, guesses: list[str] | None = None) -> Path:
    """The weights file that a source string means, downloaded if it is a hub name. It may be an adapter's."""
    path = Path(source).expanduser()
    if path.exists():
        return _weights_in(path) if path.is_dir() else path
    if path.suffix.lower() in _SUFFIXES or not re.fullmatch(r"(hf[-_]hub:)?\w[\w.-]*(/[\w.-]+)?", source):
        raise InputError(f"{source} does not exist. Give a checkpoint file, a folder or a hub name.")
    name = re.sub(r"^hf[-_]hub:", "", source)
    repository = Repository(name if "/" in name else f"timm/{name}", revision)
    for name in CONFIG_NAMES:
        repository.fetch(name)
    repository.fetch_rare(PROCESSOR, guesses)
    adapter = repository.first_of(ADAPTER_NAMES) if repository.fetch_rare(ADAPTER_CONFIG, guesses) else None
    if adapter and not (adapter.parent / CONFIG_NAMES[0]).exists():
        return adapter
    weights = repository.first_of([*STANDARD_NAMES, *ADAPTER_NAMES * bool(adapter)])
    for shard in _shards(weights):
        repository.first_of([shard])
    return weights


def _shards(path: Path) -> list[str]:
    """The files that an index names, or none for any other file."""
    if not path.name.endswith(".index.json"):
        return []
    return read_text(path, lambda text: sorted({Path(name).name for name in json.loads(text)["weight_map"].values()}))


def _weights_in(folder: Path) -> Path:
    for name in (*STANDARD_NAMES, *ADAPTER_NAMES):
        if (folder / name).is_file():
            return folder / name
    entries = [path for path in folder.iterdir() if path.name[0] != "." and path.name != "training_args.bin"]
    found = sorted(path for path in entries if path.suffix.lower() in _SUFFIXES)
    steps = sorted((int(match[1]), path) for path in entries if (match := _CHECKPOINT.fullmatch(path.name)))
    if steps and not found:
        latest, state = steps[-1][1], steps[-1][1] / "trainer_state.json"
        best = read_text(state, lambda text: json.loads(text).get("best_model_checkpoint")) if state.is_file() else None
        raise InputError(
            f"{folder} is a Trainer's output folder. Name one of its {len(steps)} checkpoints: the latest is {latest}"
            + (f", and the best was {folder / Path(str(best)).name}." if best else ".")
        )
    if len(found) != 1:
        names = ", ".join(path.name for path in found[:5]) or "none"
        raise InputError(f"{folder} should hold one checkpoint (found: {names}). Name the file itself.")
    return found[0]


def read(path: Path, copy: str | None) -> Contents:
    """Read a weights file or shard index. `copy` picks `ema` or `raw` weights."""
    shards = [flatten(_open(path.parent / shard)) for shard in _shards(path)]
    loaded = {key: tensor for shard in shards for key, tensor in shard.items()} if shards else _open(path)
    tensors, guesses = choose_copy(loaded, copy)
    return Contents(tensors, loaded.get("config"), tuple(guesses), attributes_of(loaded.get("args")))


def _open(path: Path) -> Mapping[str, Any]:
    try:
        loaded = load_file(path) if path.suffix.lower() == ".safetensors" else load_pickle(path)
    except Exception as error:
        raise InputError(
            f"{path} is truncated or is not a checkpoint ({first_line(error)}). Copy, download or save it again."
        ) from error
    if not flatten(loaded):
        raise InputError(f"{path} holds no named tensors. Save model.state_dict(), not the model itself.")
    return loaded
