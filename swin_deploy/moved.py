"""The earlier import paths of modules that have moved. Each gives the very same module, and only when asked for."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MODULES = {
    f"swin_deploy.{old}": f"swin_deploy.{package}.{old.rpartition('.')[2]}"
    for package, names in {
        "values": ("checkpoint", "dialects", "options", "parity.measures", "results", "signature", "spec"),
        "support": ("progress", "textfiles"),
        "gpu": ("runners.device", "runners.flavours"),
        "parity": ("bundle.source", "runners.probes"),
        "pipeline": ("rebuild", "request"),
        "serving": ("doctor", "predict", "triton"),
    }.items()
    for old in names
}


class _Aliases(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_MODULES[module.__name__])


def forwarded(owner: str, **homes: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, for its submodules that have moved and for the names that now live in `homes`."""

    def find(name: str) -> Any:
        if name in homes:
            return getattr(importlib.import_module(f"swin_deploy.{homes[name]}"), name)
        if f"{owner}.{name}" in _MODULES:
            return importlib.import_module(f"{owner}.{name}")
        raise AttributeError(f"module {owner!r} has no attribute {name!r}")

    return find


sys.meta_path.insert(0, _Aliases())
