"""Opens whatever the user names as a model: a module, a function, a file, a folder, a hub name or an adapter."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from swin_deploy.bundle.manifest import SourceKind
from swin_deploy.errors import InputError
from swin_deploy.making.options import Overrides
from swin_deploy.making.sources import adapters, files
from swin_deploy.making.sources.functions import call_function, names_function


@dataclass(frozen=True)
class Place:
    """What the user named: their `module`, or else a file of `weights`. `guesses` has what was assumed to read that."""

    name: str
    kind: SourceKind
    module: nn.Module | None = None
    transform: Callable[[Any], Any] | None = None
    weights: Path | None = None
    guesses: list[str] = field(default_factory=list)

    @property
    def revision(self) -> str | None:
        """The hub's cache names each folder after its commit."""
        return self.weights.parent.name if self.weights and self.kind == "hub" else None


@dataclass(frozen=True)
class Origin:
    """An opened source's tensors, with any adapter merged. `module` is a live model, with its adapters merged too.

    `folders` are searched for config files: the base model's, and then the adapter's, which wins. `new_head` says that
    the adapter replaced the head, so the base model's labels no longer apply.
    """

    contents: files.Contents
    folders: tuple[Path, ...] = ()
    module: nn.Module | None = None
    base: str | None = None
    new_head: bool = False


def find_place(source: object, revision: str | None, run_code: bool) -> Place:
    """A source may name a function only with `run_code`, which is never set for a name read from a file."""
    if isinstance(source, nn.Module):
        place = Place(f"<live {type(source).__name__}>", "live", source)
    elif not isinstance(source, (str, os.PathLike)):
        raise InputError(f"A {type(source).__name__} is not a model. Give a path, hub name or nn.Module.")
    elif names_function(name := os.fspath(source)) and run_code:
        place = Place(Path(name).name, "function", *call_function(name))
    else:
        local = _local(name)
        guesses: list[str] = []
        weights = files.locate(name, revision, guesses)
        place = Place(local or name, "path" if local else "hub", weights=weights, guesses=guesses)
    if revision and place.kind != "hub":
        raise InputError("--revision is for a hub name, and this model is not one. Remove it.")
    return place


def open_source(place: Place, overrides: Overrides) -> Origin:
    origin = _stored(place.weights, overrides, place.guesses) if place.weights else _live(place.module)
    if overrides.base and not origin.base:
        raise InputError("--base is for an adapter, and this model is not one. Remove it.")
    return origin


def _live(original: Any) -> Origin:
    module = adapters.merged_module(original)
    tensors = {key: value for key, value in module.state_dict().items() if hasattr(value, "is_floating_point")}
    if any(map(parametrize.is_parametrized, module.modules())):
        # Compute weights such as weight_norm's, on a copy, because reading one can update the module's state.
        tensors = {key: tensor for key, tensor in tensors.items() if ".parametrizations." not in key}
        for owner, layer in adapters.evaluation_copy(module).named_modules():
            tensors |= {
                f"{owner}.{key}": getattr(layer, key).detach() for key in getattr(layer, "parametrizations", ())
            }
    return Origin(files.Contents(tensors), module=module)


def _stored(path: Path, overrides: Overrides, guesses: list[str]) -> Origin:
    folder = path.parent
    if not (adapter := _adapter_of(path, guesses)):
        return Origin(files.read(path, overrides.weights), (folder,))
    settings = adapters.read_config(folder / files.ADAPTER_CONFIG)
    path, base = _locate_base(folder, settings, overrides, guesses)
    contents = files.read(path, overrides.weights)
    tensors, new_head = adapters.merged_tensors(contents.tensors, files.read(adapter, None).tensors, settings)
    folders = tuple(dict.fromkeys((path.parent, folder)))
    return Origin(replace(contents, tensors=tensors), folders, base=base, new_head=new_head and len(folders) > 1)


def _adapter_of(weights: Path, guesses: list[str]) -> Path | None:
    """The adapter's file, if `weights` is one or has one beside it."""
    folder = weights.parent
    adapter = _first_file(folder, files.ADAPTER_NAMES)
    if adapter and weights.name not in (*files.ADAPTER_NAMES, *files.STANDARD_NAMES):
        guesses.append(
            f"{adapter.name} is not for {weights.name}; if it is, give the adapter as --model and this file as --base"
        )
        return None
    if not adapter and weights.name in files.STANDARD_NAMES and (folder / files.ADAPTER_CONFIG).exists():
        raise InputError(f"{folder} has {files.ADAPTER_CONFIG} and no adapter_model file. Copy the whole folder.")
    return adapter


def _locate_base(
    folder: Path, settings: dict[str, Any], overrides: Overrides, guesses: list[str]
) -> tuple[Path, str | None]:
    """The weights that the adapter in `folder` belongs to, and their source's name if they are not in that folder."""
    beside = _first_file(folder, files.STANDARD_NAMES)
    if beside and not overrides.base:
        guesses.append(f"the adapter is not yet merged into the {beside.name} beside it (--base)")
        return beside, None
    base = overrides.base or _named_base(settings, folder)
    path = files.locate(base, None if overrides.base else settings.get("revision"), guesses)
    if path.name in files.ADAPTER_NAMES:
        raise InputError(f"The adapter's base, {base}, is itself an adapter. Merge that one first.")
    return path, _local(base) or base


def _first_file(folder: Path, names: Sequence[str]) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _local(name: str) -> str | None:
    """The absolute path, if a source's name is a path that exists."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) else None


def _named_base(settings: dict[str, Any], folder: Path) -> str:
    base = settings.get("base_model_name_or_path")
    if not isinstance(base, str) or not base:
        raise InputError(f"The adapter in {folder} does not name its base model. Give that with --base.")
    if not _local(base) and (os.path.isabs(base) or base.startswith(".")):
        raise InputError(f"The adapter's base model, {base}, is not on this machine. Give it with --base.")
    return base
