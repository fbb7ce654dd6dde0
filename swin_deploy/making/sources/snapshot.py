"""Recording the state that a module's forward pass can change, and putting it back."""

from __future__ import annotations

import functools
import itertools
import math
import sys
import types
from argparse import Namespace
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from swin_deploy.making.sources.code_lines import LIBRARY_FOLDERS
from swin_deploy.support.spool import Kept, Spool

# A container this long is data, such as a vocabulary. Objects this far from any module belong to something else.
_MOST_ITEMS = 10_000
_MOST_STEPS = 6
_CONTAINERS = (dict, list, set, deque)
_NUMBERS = (int, float)
_STATE = (*_CONTAINERS, *_NUMBERS, Tensor, np.ndarray, type(None))
# A list that grows with every call is aged to this length.
_LATE_LENGTH = 5000


@dataclass(frozen=True)
class _Variable:
    """A global, a class attribute or a closure's variable, with the value that it had."""

    name: str
    get: Callable[[], Any]
    set: Callable[[Any], None]
    saved: Any


class Snapshot:
    """The state of a module and of all that it reaches: attributes, containers, hooks' closures, tensors and arrays.

    In the user's own code it also covers class attributes, and the globals that functions name. Copying the
    `parameters` can be left out where the snapshot is not for putting them back.
    """

    def __init__(self, module: nn.Module, parameters: bool = True) -> None:
        self._with_parameters = parameters
        self._containers: list[tuple[Any, Any]] = []
        self._variables: list[_Variable] = []
        # Each tensor, the memory that it had, and a copy of that.
        self._tensors: list[tuple[Tensor, Tensor, Tensor]] = []
        # As those, for large parameters. Their copies are on disk, as they would double the model's memory.
        self._weights: list[tuple[Tensor, Tensor, Kept]] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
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
        for variable in self._variables:
            variable.set(variable.saved)
        for array, saved in self._arrays:
            array[...] = saved
        weights = ((tensor, memory, torch.from_numpy(read())) for tensor, memory, read in self._weights)
        for tensor, memory, saved in itertools.chain(self._tensors, weights):
            with torch.inference_mode(tensor.is_inference()):
                if not tensor.is_set_to(memory):
                    tensor.data = memory
                if not torch.equal(memory, saved):
                    memory.copy_(saved)

    def age(self, count: int) -> list[str]:
        """Act as if whatever has changed since the snapshot had gone on changing, and return the names that it has.

        Each single number becomes `count`, and each list that has grown becomes long.
        """
        names = []
        for variable in self._variables:
            if _is_changed_number(variable.get(), variable.saved):
                variable.set(variable.get() * 0 + count)
                names.append(variable.name)
        for container, saved in self._containers:
            if isinstance(container, (list, deque)) and len(container) > len(saved):
                container.extend([container[-1]] * _LATE_LENGTH)
                names.append(self._name_of(container))
            elif isinstance(container, (dict, list)) and len(container) == len(saved):
                for key in list(container) if isinstance(container, dict) else range(len(container)):
                    if (isinstance(saved, list) or key in saved) and _is_changed_number(container[key], saved[key]):
                        container[key] = container[key] * 0 + count
                        names.append(key if isinstance(key, str) else self._name_of(container))
        pairs: list[tuple[Any, Any]] = [(tensor, saved) for tensor, _, saved in self._tensors]
        for value, saved in pairs + self._arrays:
            if _is_changed_number(value, saved):
                value[...] = count
                names.append(self._name_of(value))
        return names

    def _name_of(self, value: Any) -> str:
        dictionaries = (container for container, _ in self._containers if isinstance(container, dict))
        keys = (key for dictionary in dictionaries for key, held in dictionary.items() if held is value)
        return str(next(keys, type(value).__name__))

    def _record(self, value: Any) -> list[Any]:
        """Save what can change in this object, and return the objects that it holds."""
        if isinstance(value, Tensor):
            self._record_tensor(value)
            return []
        if isinstance(value, np.ndarray):
            if value.size <= _MOST_ITEMS and value.flags.writeable:
                self._arrays.append((value, value.copy()))
            return []
        if isinstance(value, (*_CONTAINERS, tuple)):
            if len(value) > _MOST_ITEMS:
                return []
            if type(value).__module__ in ("builtins", "collections") and not isinstance(value, tuple):
                self._containers.append((value, value.copy()))
            return list(dict.values(value) if isinstance(value, dict) else value)
        if isinstance(value, types.MethodType):
            return [value.__self__, value.__func__]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, type):
            return [] if is_library(value.__module__) else self._record_class(value)
        owner = value.__module__ if isinstance(value, types.FunctionType) else type(value).__module__
        package = (owner or "").partition(".")[0]
        if package == "swin_deploy" and not isinstance(
            value, nn.Module
        ):  # Our own hooks must keep what they have seen.
            return []
        if isinstance(value, types.FunctionType):
            return self._record_function(value)
        is_plain_object = (
            isinstance(value, (types.SimpleNamespace, Namespace)) or package not in sys.stdlib_module_names
        )
        return [vars(value), type(value)] if is_plain_object and hasattr(value, "__dict__") else []

    def _record_tensor(self, tensor: Tensor) -> None:
        if tensor.layout != torch.strided or tensor.is_meta:
            return
        # Any other parameter is run as a converted copy, which leaves it alone.
        is_run_itself = tensor.dtype == torch.float32 and tensor.device.type == "cpu"
        is_parameter = isinstance(tensor, nn.Parameter)
        if is_parameter and not (self._with_parameters and is_run_itself):
            return
        if type(tensor) is nn.Parameter and tensor.numel() > _MOST_ITEMS:
            # `numpy` forbids resizing a tensor's memory from then on, so it gets a copy.
            self._weights.append((tensor, tensor.data, self._spool.keep(tensor.data.clone().numpy())))
        else:
            self._tensors.append((tensor, tensor.data, tensor.data.clone()))

    @functools.cached_property
    def _spool(self) -> Spool:
        return Spool()

    def _record_class(self, kind: type) -> list[Any]:
        for name, value in vars(kind).items():
            if isinstance(value, _STATE) and not name.startswith("__"):
                get = functools.partial(getattr, kind, name)
                self._variables.append(_Variable(name, get, functools.partial(_set_if_changed, kind, name), value))
        return [*vars(kind).values(), *kind.__bases__]

    def _record_function(self, function: types.FunctionType) -> list[Any]:
        variables = []
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty.
                get = functools.partial(getattr, cell, "cell_contents")
                variables.append(_Variable(name, get, functools.partial(setattr, cell, "cell_contents"), get()))
        if not function.__code__.co_filename.startswith(LIBRARY_FOLDERS):
            names = function.__globals__
            for name in function.__code__.co_names:
                if name in names and isinstance(names[name], _STATE):
                    get = functools.partial(names.get, name)
                    variables.append(_Variable(name, get, functools.partial(names.__setitem__, name), get()))
        self._variables += variables
        return [function.__defaults__, *(variable.saved for variable in variables)]


def _set_if_changed(kind: type, name: str, value: Any) -> None:
    if vars(kind).get(name) is not value:
        setattr(kind, name, value)


def _is_changed_number(value: Any, saved: Any) -> bool:
    def is_number(x: Any) -> bool:
        if isinstance(x, (Tensor, np.ndarray)):
            return math.prod(x.shape) == 1 and "bool" not in str(x.dtype)
        return type(x) in _NUMBERS

    return is_number(value) and is_number(saved) and bool(value != saved)


def is_library(module_name: str) -> bool:
    if module_name.partition(".")[0] in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(module_name), "__file__", None)
    return bool(file and file.startswith(LIBRARY_FOLDERS))


def _refill(container: Any, saved: Any) -> None:
    if isinstance(container, dict):
        # Another thread may be reading a module's attributes, so an unchanged dictionary is never emptied.
        if list(container) != list(saved):
            container.clear()
        for key, value in saved.items():  # A Counter's `update` would add.
            container[key] = value
        return
    container.clear()
    if isinstance(container, set):
        container.update(saved)
    else:
        container.extend(saved)
