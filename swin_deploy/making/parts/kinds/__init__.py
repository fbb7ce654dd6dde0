"""The kinds of part. Every subclass of `Part` in a file of this folder is one; nothing else lists them."""

from __future__ import annotations

import importlib
import inspect
import pkgutil

from swin_deploy.making.parts.base import Part


def all_kinds() -> list[type[Part]]:
    kinds = []
    for file in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{file.name}")
        for _, found in inspect.getmembers(module, inspect.isclass):
            if issubclass(found, Part) and found.__module__ == module.__name__:
                kinds.append(found)
    return kinds
