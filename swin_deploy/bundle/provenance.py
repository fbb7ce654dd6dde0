"""Remembering where a bundle's source lies, and finding it again.

A bundle travels, so it holds only the name of a checkpoint's file. The full path stays in this user's cache.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any, TypeVar

from swin_deploy.bundle.manifest import Source, SourceKind
from swin_deploy.errors import InputError
from swin_deploy.support.names import printable
from swin_deploy.support.textfiles import read_text, write_file
from swin_deploy.support.user_cache import cache_file

_Loaded = TypeVar("_Loaded")
_REMEDY = "Pass --model with the checkpoint that the bundle was exported from."


def portable_name(name: str, kind: SourceKind) -> str:
    """A source's name without its folders. The dot keeps any release from taking a file's name for a hub's."""
    return f"./{printable(PureWindowsPath(name).name)}" if kind == "path" else name


def remember_source(source: Source, place: str, base: str | None = None) -> None:
    """Note where a checkpoint lies, and an adapter's base. Where that cannot be written, `verify` needs --model."""
    with suppress(InputError):
        write_file(_note(source), json.dumps({"place": place, "base": base}).encode())


def without_path(source: Source) -> Source:
    """For a manifest from a release that stored the full path."""
    portable = replace(source, name=portable_name(source.name, source.kind))
    if portable != source:
        remember_source(portable, source.name)
    return portable


def find_again(source: Source, given: object, load: Callable[[Any, str | None, str | None], _Loaded | None]) -> _Loaded:
    """Load the model that the user has `given`, or else look in each place where the source may lie.

    load(place, revision, base) returns None for a model with other weights. `base` is that of an adapter.
    """
    if given is None and source.kind == "live":
        raise InputError(f"The bundle was exported from a live module. {_REMEDY}")
    if given is None and source.kind == "function":
        raise InputError(
            f"The bundle was exported from {source.name}, and a bundle never runs code. Name it with --model."
        )
    noted: dict[str, Any] = {}
    with suppress(InputError):
        noted = read_text(_note(source), json.loads)
    places: list[Any]
    if given is not None:
        places = [given]
    elif source.kind == "hub":
        places = [source.name]
    else:
        places = [Path(place) for place in (noted.get("place"), source.name) if place and os.path.exists(place)]

    problem = InputError(f"{source.title}, which the bundle was exported from, is not on this machine.")
    for place in places:
        from_hub = place == source.name and not os.path.exists(source.name)
        try:
            if loaded := load(place, source.revision if from_hub else None, noted.get("base")):
                return loaded
            name = Path(place).name if isinstance(place, (str, os.PathLike)) else "The module"
            problem = InputError(f"{name} holds other weights than the bundle.")
        except InputError as error:
            problem = error
    raise InputError(f"{problem}\n{_REMEDY}") from problem


def _note(source: Source) -> Path:
    return cache_file("sources", f"{source.sha256} {source.name}")
