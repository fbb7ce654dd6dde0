"""Keeping sizes in the trace where a model's code hands them to Python, as in `int(math.ceil(height / window))`.

While the model is traced, the files that do so see stand-ins for `int`, `math` and the like. Each acts as the original
does, except on a traced number.
"""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

# The methods through which those functions read a tensor.
CONVERSIONS = ("__int__", "__float__", "__array__")


@contextmanager
def seeing_builtins(namespaces: Iterable[dict[str, Any]], stand_ins: dict[str, Any]) -> Iterator[None]:
    """Have the files with these globals see stand-ins for built-in names, unless they have their own."""
    with ExitStack() as stack:
        for namespace in namespaces:
            for name in stand_ins.keys() - namespace.keys():
                namespace[name] = stand_ins[name]
                stack.callback(namespace.pop, name)
        yield


@contextmanager
def sizes_stay_tensors(namespaces: Collection[dict[str, Any]]) -> Iterator[None]:
    """`namespaces` are the globals of the files."""
    with seeing_builtins(namespaces, _NUMBERS), ExitStack() as stack:
        for namespace in namespaces:
            replaced = {name: _STAND_INS[id(value)] for name, value in namespace.items() if id(value) in _STAND_INS}
            stack.enter_context(mock.patch.dict(namespace, replaced))
        yield


def _is_traced_number(value: Any) -> bool:
    return torch.jit.is_tracing() and isinstance(value, Tensor) and value.ndim == 0


class _ActsAsItsBase(type):
    """The class of a stand-in for a built-in type, which `isinstance` must still take for that."""

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.__mro__[1])


def converting(kind: type, applies: Callable[[Any], bool], convert: Callable[[Any], Any]) -> type:
    """A stand-in for `int` or `float`, which has its own way to convert the values that it `applies` to."""

    def new(_: type, *args: Any, **kwargs: Any) -> Any:
        return convert(args[0]) if args and applies(args[0]) else kind(*args, **kwargs)

    return _ActsAsItsBase(kind.__name__, (kind,), {"__new__": new})


def _on_tensors(original: Callable[..., Any], traced: Callable[[Tensor], Tensor]) -> Callable[..., Any]:
    @functools.wraps(original)
    def stand_in(x: Any, *args: Any, **kwargs: Any) -> Any:
        return traced(x.double()) if _is_traced_number(x) else original(x, *args, **kwargs)

    return stand_in


def _module_with(module: types.ModuleType, functions: dict[str, Callable[..., Any]]) -> types.ModuleType:
    stand_in = types.ModuleType(module.__name__)
    vars(stand_in).update(vars(module), **functions)
    return stand_in


_NUMBERS = {
    "int": converting(int, _is_traced_number, lambda x: (x.double() if x.is_floating_point() else x).long()),
    "float": converting(float, _is_traced_number, lambda x: x.double()),
}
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
