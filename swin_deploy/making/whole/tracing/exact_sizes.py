"""Rounding a number that comes from sizes as Python does, as in `int(height * scale)`.

A traced size is a tensor, and PyTorch divides those in float32. Python uses float64, and at some sizes the two land
on different sides of a whole number. So each such number gets a float64 twin, which is what is rounded or compared.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from swin_deploy.making.whole.eager.calls import name_of

_SIZE_READERS = {"size", "shape", "_shape_as_tensor"}
_BOUNDS = ("start", "end", "step")
_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "pow", "neg", "abs", "remainder")},
    **{name: getattr(torch, name) for name in ("sqrt", "floor", "ceil")},
    **{name: getattr(torch, name) for name in ("min", "max", "lt", "le", "gt", "ge", "eq", "ne")},
    "truediv": torch.div,
    "floordiv": torch.floor_divide,
    "floor_divide": torch.floor_divide,
    "mod": torch.remainder,
}


class ExactSizes(TorchFunctionMode):
    """`double()` of such a number gives its twin."""

    def __init__(self) -> None:
        super().__init__()
        # A whole number needs no twin, and has None.
        self._twins = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = name_of(func)
        if name == "interpolate":
            factors = tree_map_only(Tensor, self._twin, kwargs.get("scale_factor"))
            return func(*args, **kwargs | {"scale_factor": factors})
        if name == "arange" and (spaced := self._fractional_range(*args, **kwargs)) is not None:
            return spaced
        if name == "double" and self._is_from_sizes(args[0]):
            twin = self._twin(args[0])
            result = twin.reshape(()) if args[0].ndim == 0 else twin.clone()
            self._twins[result] = twin
            return result
        result = func(*args, **kwargs)
        if name in _SIZE_READERS:
            for size in result if isinstance(result, tuple) else [result]:
                if isinstance(size, Tensor):
                    self._twins[size] = None
        elif isinstance(result, Tensor) and args:
            operation, operands = _operation(name, args)
            if operation and not kwargs and all(map(self._is_known, operands)):
                return self._with_twin(result, operation, operands)
            self._follow(name, args[0], result)
        return result

    def _with_twin(self, result: Tensor, operation: Callable[..., Tensor], operands: Any) -> Tensor:
        """Note a result of sizes and Python's numbers. A comparison is made again, from the twins."""
        has_fraction = any(each.is_floating_point() if torch.is_tensor(each) else each % 1 for each in operands)
        if result.dtype == torch.bool:
            return operation(*map(self._twin, operands)).reshape(()) if has_fraction and not result.ndim else result
        self._twins[result] = operation(*map(self._twin, operands)).reshape(-1) if result.is_floating_point() else None
        return result

    def _follow(self, name: str, first: Any, result: Tensor) -> None:
        if result is first:
            if name.endswith("_"):  # It has been changed in place, by something else than sizes.
                self._twins.pop(result, None)
        elif name in ("to", "long", "__getitem__") and self._is_from_sizes(first) and result.ndim <= 1:
            if not result.is_floating_point():
                self._twins[result] = None
            elif name == "to":
                self._twins[result] = self._twin(first)

    def _fractional_range(self, *bounds: Any, dtype: torch.dtype | None = None, **named: Any) -> Tensor | None:
        """`arange` with a fraction among its bounds, whose length PyTorch works out in float64. None for any other."""
        given = dict(zip(["end"] if len(bounds) == 1 and "end" not in named else _BOUNDS, bounds, strict=False)) | named
        numbers = [given.get("start", 0), given["end"], given.get("step", 1)]
        has_fraction = any(each.is_floating_point() if torch.is_tensor(each) else each % 1 for each in numbers)
        if not (has_fraction and any(map(torch.is_tensor, numbers)) and all(map(self._is_known, numbers))):
            return None
        start, end, step = map(self._twin, numbers)
        count: Any = ((end - start) / step).ceil().long().reshape(())
        return (start + step * torch.arange(count).double()).to(dtype or torch.float32)

    def _is_known(self, value: Any) -> bool:
        return isinstance(value, (int, float, np.integer)) or self._is_from_sizes(value)

    def _is_from_sizes(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value in self._twins

    def _twin(self, number: Any) -> Tensor:
        """It has an axis, as the exporter writes all arithmetic on single numbers in float32."""
        if not isinstance(number, Tensor):
            return torch.tensor([number], dtype=torch.float64)
        twin: Tensor | None = self._twins.get(number)
        return number.double().reshape(-1) if twin is None else twin


def rounding_of_sizes() -> AbstractContextManager[Any]:
    """Python's `round` takes no tensor, and a traced size is one."""

    def rounded(number: Tensor) -> Tensor:
        return number.double().round().long()

    return mock.patch.object(Tensor, "__round__", rounded, create=True)


def _operation(name: str, args: Any) -> tuple[Callable[..., Tensor] | None, Any]:
    """The arithmetic that a tensor's method does, with its operands in order."""
    if name in ("min", "max") and not all(map(torch.is_tensor, args)):  # The number is an axis.
        return None, args
    if operation := _OPERATIONS.get(name.strip("_")):
        return operation, args
    if name.startswith(("__r", "__i")):  # It is reflected, or in place.
        return _OPERATIONS.get(name[3:-2]), args[::-1] if name.startswith("__r") else args
    return None, args
