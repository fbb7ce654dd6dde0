"""Keeping sizes in the trace where a model's code hands them to Python, as in `int(math.ceil(height / window))`.

While the model is traced, the files that do so see stand-ins for `int`, `math` and the like. Each acts as the original
does, except on a traced number.
"""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

# The methods through which those functions read a tensor.
CONVERSIONS = ("__int__", "__float__", "__array__")


@contextmanager
def sizes_stay_tensors(namespaces: Iterable[dict[str, Any]]) -> Iterator[None]:
    """`namespaces` are the globals of the files."""
    with ExitStack() as stack:
        for namespace in namespaces:
            stand_ins = {"int": _Int, "float": _Float}
            stand_ins = {name: kind for name, kind in stand_ins.items() if name not in namespace}
            replaced = {name: _STAND_INS[id(value)] for name, value in namespace.items() if id(value) in _STAND_INS}
            stack.enter_context(mock.patch.dict(namespace, stand_ins | replaced))
        yield


def _is_traced_number(value: Any) -> bool:
    return torch.jit.is_tracing() and isinstance(value, Tensor) and value.ndim == 0


class ActsAsItsBase(type):
    """The class of a stand-in for a built-in type, which `isinstance` must still take for that."""

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.__mro__[1])


class _Int(int, metaclass=ActsAsItsBase):
    def __new__(cls, *args: Any) -> Any:
        if not args or not _is_traced_number(args[0]):
            return int(*args)
        return (args[0].double() if args[0].is_floating_point() else args[0]).long()


class _Float(float, metaclass=ActsAsItsBase):
    def __new__(cls, *args: Any) -> Any:
        return args[0].double() if args and _is_traced_number(args[0]) else float(*args)


def _on_tensors(original: Callable[..., Any], traced: Callable[[Tensor], Tensor]) -> Callable[..., Any]:
    @functools.wraps(original)
    def stand_in(x: Any, *args: Any, **kwargs: Any) -> Any:
        return traced(x.double()) if _is_traced_number(x) else original(x, *args, **kwargs)

    return stand_in


def _module_with(module: types.ModuleType, functions: dict[str, Callable[..., Any]]) -> types.ModuleType:
    stand_in = types.ModuleType(module.__name__)
    vars(stand_in).update(vars(module), **functions)
    return stand_in


_OF_MATH = {
    "sqrt": _on_tensors(math.sqrt, torch.sqrt),
    "ceil": _on_tensors(math.ceil, lambda x: x.ceil().long()),
    "floor": _on_tensors(math.floor, lambda x: x.floor().long()),
}
_OF_NUMPY = {name: _on_tensors(getattr(np, name), getattr(torch, name)) for name in _OF_MATH}
_STAND_INS: dict[int, Any] = {
    id(math): _module_with(math, _OF_MATH),
    id(np): _module_with(np, _OF_NUMPY),
    **{id(getattr(math, name)): function for name, function in _OF_MATH.items()},
}
