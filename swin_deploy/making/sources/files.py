"""Finds the weights file of a path or hub name, and reads its tensors."""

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
from swin_deploy.making.sources.copies import choose_copy, flatten
from swin_deploy.making.sources.hub import Repository
from swin_deploy.making.sources.hub_configs import CONFIG_NAMES, PROCESSOR
from swin_deploy.making.sources.unpickle import attributes_of, load_pickle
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
    """What a weights file holds: its tensors, and any training config or arguments that were saved with them."""

    tensors: dict[str, torch.Tensor]
    config: Any = None
    guesses: tuple[str, ...] = ()
    arguments: Mapping[str, Any] | None = None


def locate(source: str, revision: str | None = None, guesses: list[str] | None = None) -> Path:
    """Return the weights file of a path or hub name, after downloading it if needed. It may be an adapter's file."""
    path = Path(source).expanduser()
    if path.exists():
        return _weights_in(path) if path.is_dir() else path
    if path.suffix.lower() in _SUFFIXES or not re.fullmatch(r"(hf[-_]hub:)?\w[\w.-]*(/[\w.-]+)?", source):
        raise InputError(f"{source} does not exist. Give a checkpoint file, a folder or a hub name.")
    name = re.sub(r"^hf[-_]hub:", "", source)
    return _download(Repository(name if "/" in name else f"timm/{name}", revision), guesses)


def _download(repository: Repository, guesses: list[str] | None) -> Path:
    """Fetch a hub model's weights and configs. Returns the weights file, with the others beside it."""
    for name in CONFIG_NAMES:
        repository.fetch(name)
    repository.fetch_rare(PROCESSOR, guesses)
    candidates = list(STANDARD_NAMES)
    if repository.fetch_rare(ADAPTER_CONFIG, guesses):
        adapter = repository.first_of(ADAPTER_NAMES)
        if not (adapter.parent / CONFIG_NAMES[0]).exists():  # So the base model is in another repository.
            return adapter
        candidates += ADAPTER_NAMES
    weights = repository.first_of(candidates)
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
        raise _trainer_folder_error(folder, [path for _, path in steps])
    if len(found) != 1:
        names = ", ".join(path.name for path in found[:5]) or "none"
        raise InputError(f"{folder} should hold one checkpoint (found: {names}). Name the file itself.")
    return found[0]


def _trainer_folder_error(folder: Path, checkpoints: list[Path]) -> InputError:
    latest = checkpoints[-1]
    message = (
        f"{folder} is a Trainer's output folder. Name one of its {len(checkpoints)} checkpoints: the latest is {latest}"
    )
    state = latest / "trainer_state.json"
    if state.is_file() and (best := read_text(state, lambda text: json.loads(text).get("best_model_checkpoint"))):
        message += f", and the best was {folder / Path(str(best)).name}"
    return InputError(f"{message}.")


def read(path: Path, copy: str | None) -> Contents:
    """Read a weights file or shard index. `copy` picks `ema` or `raw` weights."""
    shards = [flatten(open_weights(path.parent / shard)) for shard in _shards(path)]
    loaded = {key: tensor for shard in shards for key, tensor in shard.items()} if shards else open_weights(path)
    tensors, guesses = choose_copy(loaded, copy)
    return Contents(tensors, loaded.get("config"), tuple(guesses), attributes_of(loaded.get("args")))


def open_weights(path: Path) -> Mapping[str, Any]:
    """A file's dicts and tensors, read without running any of its code."""
    try:
        loaded = load_file(path) if path.suffix.lower() == ".safetensors" else load_pickle(path)
    except Exception as error:
        raise InputError(
            f"{path} is truncated or is not a checkpoint ({first_line(error)}). Copy, download or save it again."
        ) from error
    if not flatten(loaded):
        raise InputError(f"{path} holds no named tensors. Save model.state_dict(), not the model itself.")
    return loaded
