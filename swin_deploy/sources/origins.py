"""Whatever the user names as a model, opened: its tensors with any adapter merged, and where its configs lie."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from swin_deploy.errors import InputError
from swin_deploy.sources import adapters, files
from swin_deploy.sources.functions import call_function, names_function
from swin_deploy.values.checkpoint import SourceKind
from swin_deploy.values.options import Overrides


@dataclass(frozen=True)
class Origin:
    """Where two `folders` have a config, the later one wins. `new_head` means that the first one's labels are stale."""

    name: str
    kind: SourceKind
    contents: files.Contents
    folders: tuple[Path, ...] = ()
    module: nn.Module | None = None
    original: nn.Module | None = None
    transform: Callable[[Any], Any] | None = None
    revision: str | None = None
    base: str | None = None
    new_head: bool = False


def open_source(source: object, overrides: Overrides, run_code: bool) -> Origin:
    """Only with `run_code` may the source name a function. No manifest or config ever gets that."""
    if isinstance(source, nn.Module):
        origin = _live(f"<live {type(source).__name__}>", "live", source)
    elif not isinstance(source, (str, os.PathLike)):
        raise InputError(f"A {type(source).__name__} is not a model. Give a path, hub name or nn.Module.")
    elif run_code and names_function(name := os.fspath(source)):
        module, transform = call_function(name)
        origin = replace(_live(Path(name).name, "function", module), transform=transform)
    else:
        origin = _stored(os.fspath(source), overrides)
    if overrides.base and not origin.base:
        raise InputError("--base is for an adapter, and this model is not one. Drop it.")
    if overrides.revision and origin.kind != "hub":
        raise InputError("--revision is for a hub name, and this model is not one. Drop it.")
    return origin


def _live(name: str, kind: SourceKind, original: nn.Module) -> Origin:
    module = adapters.merged_module(original)
    tensors = {key: value for key, value in module.state_dict().items() if hasattr(value, "is_floating_point")}
    if any(map(parametrize.is_parametrized, module.modules())):  # Such as weight_norm. Reading one may update it.
        tensors = {key: tensor for key, tensor in tensors.items() if ".parametrizations." not in key}
        for owner, part in copy.deepcopy(module).eval().named_modules():
            tensors |= {f"{owner}.{key}": getattr(part, key).detach() for key in getattr(part, "parametrizations", ())}
    return Origin(name, kind, files.Contents(tensors), module=module, original=original)


def _stored(name: str, overrides: Overrides) -> Origin:
    guesses: list[str] = []
    path, local = files.locate(name, overrides.revision, guesses), _local(name)
    folder, base = path.parent, None
    adapter = next(filter(Path.is_file, (folder / file for file in files.ADAPTER_NAMES)), None)
    if adapter and path.name not in (*files.ADAPTER_NAMES, *files.STANDARD_NAMES):
        guesses.append(f"{adapter.name} is not for {path.name}; if it is, name it as the model and this file as --base")
        adapter = None
    elif not adapter and path.name in files.STANDARD_NAMES and (folder / files.ADAPTER_CONFIG).exists():
        raise InputError(f"{folder} has {files.ADAPTER_CONFIG} and no adapter_model file. Copy the whole folder.")
    if adapter:
        settings = adapters.read_config(folder / files.ADAPTER_CONFIG)
        beside = next(filter(Path.is_file, (folder / file for file in files.STANDARD_NAMES)), None)
        if beside and not overrides.base:
            path = beside
            guesses.append(f"the adapter is not yet merged into the {beside.name} beside it (--base)")
        else:
            base = overrides.base or _named_base(settings, folder)
            path = files.locate(base, None if overrides.base else settings.get("revision"), guesses)
            if path.name in files.ADAPTER_NAMES:
                raise InputError(f"The adapter's base, {base}, is itself an adapter. Merge that one first.")
    contents, new_head = files.read(path, overrides.weights), False
    if adapter:
        tensors, new_head = adapters.merged_tensors(contents.tensors, files.read(adapter, None).tensors, settings)
        contents = replace(contents, tensors=tensors)
    return Origin(
        local or name,
        "path" if local else "hub",
        replace(contents, guesses=(*contents.guesses, *guesses)),
        tuple(dict.fromkeys((path.parent, folder))),
        revision=None if local else folder.name,
        base=base and (_local(base) or base),
        new_head=new_head and path.parent != folder,
    )


def _local(name: str) -> str | None:
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) else None


def _named_base(settings: dict[str, Any], folder: Path) -> str:
    base = settings.get("base_model_name_or_path")
    if not isinstance(base, str) or not base:
        raise InputError(f"The adapter in {folder} does not name its base model. Give that with --base.")
    if not _local(base) and (os.path.isabs(base) or base.startswith(".")):
        raise InputError(f"The adapter's base model, {base}, is not on this machine. Give it with --base.")
    return base
