"""Recording the state that a module's forward pass can change, and putting it back."""

from __future__ import annotations

import functools
import sys
import types
from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from swin_deploy.eager.code_lines import LIBRARY_FOLDERS

# A container this long is data, such as a vocabulary. Objects this far from any module belong to something else.
_MOST_ITEMS = 10_000
_MOST_STEPS = 6
_CONTAINERS = (dict, list, set, deque)
_NUMBERS = (int, float)


class Snapshot:
    """The attributes of a module and of all that it reaches: submodules, containers, hooks' closures and tensors.

    In the user's own code it also covers the globals and class attributes that functions name. Parameters are not
    copied, so a forward pass that writes into one is not undone.
    """

    def __init__(self, module: nn.Module) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._globals: list[tuple[dict[str, Any], str, Any]] = []
        self._cells: list[tuple[types.CellType, Any]] = []
        self._tensors: list[tuple[Tensor, Tensor]] = []
        # Holding each object keeps its id from being used again.
        seen: dict[int, Any] = {}
        pending: deque[tuple[Any, int]] = deque([(module, 0)])
        while pending:
            value, steps = pending.popleft()
            if isinstance(value, nn.Module):
                steps = 0
            if id(value) not in seen and steps <= _MOST_STEPS:
                seen[id(value)] = value
                pending.extend((inner, steps + 1) for inner in self._record(value))

    def restore(self) -> None:
        for container, saved in self._containers:
            if container or saved:
                _refill(container, saved)
        for names, name, value in self._globals:
            names[name] = value
        for cell, value in self._cells:
            cell.cell_contents = value
        for tensor, saved in self._tensors:
            if tensor.shape != saved.shape or tensor.dtype != saved.dtype:
                tensor.data = saved.clone()
            elif not torch.equal(tensor, saved):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data.copy_(saved)

    def changed_numbers(self) -> Iterator[tuple[dict[Any, Any], Any]]:
        """Each dictionary and key whose Python number has changed since the snapshot, as a counter's does."""
        for container, saved in self._containers:
            if isinstance(container, dict):
                for key, value in container.items():
                    if type(value) in _NUMBERS and (type(saved.get(key)) not in _NUMBERS or saved[key] != value):
                        yield container, key
        for names, name, value in self._globals:
            if type(value) in _NUMBERS and type(names.get(name)) in _NUMBERS and names[name] != value:
                yield names, name

    def _record(self, value: Any) -> list[Any]:
        """Save what can change in this object, and return the objects that it holds."""
        if isinstance(value, Tensor):
            if not isinstance(value, nn.Parameter) and value.layout == torch.strided and not value.is_meta:
                self._tensors.append((value, value.detach().clone()))
            return []
        if isinstance(value, (*_CONTAINERS, tuple)):
            if len(value) > _MOST_ITEMS:
                return []
            if type(value).__module__ in ("builtins", "collections") and not isinstance(value, tuple):
                self._containers.append((value, value.copy()))
            return list(dict.values(value) if isinstance(value, dict) else value)
        if isinstance(value, types.FunctionType):
            return self._record_function(value)
        if isinstance(value, types.MethodType):
            return [value.__self__, value.__func__]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, type):
            return [] if _is_library(value.__module__) else [*vars(value).values(), *value.__bases__]
        is_standard = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
        if hasattr(value, "__dict__") and (isinstance(value, (types.SimpleNamespace, Namespace)) or not is_standard):
            return [vars(value), type(value)]
        return []

    def _record_function(self, function: types.FunctionType) -> list[Any]:
        held: list[Any] = [function.__defaults__]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The cell is empty.
                self._cells.append((cell, cell.cell_contents))
                held.append(cell.cell_contents)
        if not function.__code__.co_filename.startswith(LIBRARY_FOLDERS):
            names = function.__globals__
            for name in function.__code__.co_names:
                if name in names and isinstance(names[name], (*_CONTAINERS, *_NUMBERS, Tensor, type(None))):
                    self._globals.append((names, name, names[name]))
                    held.append(names[name])
        return held


def _is_library(module_name: str) -> bool:
    if module_name.partition(".")[0] in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(module_name), "__file__", None)
    return bool(file and file.startswith(LIBRARY_FOLDERS))


def _refill(container: Any, saved: Any) -> None:
    if isinstance(container, dict):
        # Another thread may be reading a module's attributes, so an unchanged dictionary is never emptied.
        if list(container) != list(saved):
            container.clear()
        container.update(saved)
        return
    container.clear()
    if isinstance(container, set):
        container.update(saved)
    else:
        container.extend(saved)
