"""The kinds of part. Nothing lists them: a file here is found by its `Submodule` classes, or by its `FINDER`."""

from __future__ import annotations

import importlib
import inspect
import pkgutil
from types import ModuleType

from swin_deploy.making.parts.from_graph.editor import Finder
from swin_deploy.making.parts.from_module.submodule import Submodule


def submodule_kinds() -> list[type[Submodule]]:
    classes = ((file, found) for file in _files() for _, found in inspect.getmembers(file, inspect.isclass))
    return [found for file, found in classes if issubclass(found, Submodule) and found.__module__ == file.__name__]


def finders() -> list[Finder]:
    """In the order of the files' names."""
    return [file.FINDER for file in _files() if hasattr(file, "FINDER")]


def _files() -> list[ModuleType]:
    return [importlib.import_module(f"{__name__}.{file.name}") for file in pkgutil.iter_modules(__path__)]
