"""Seeing which tests a submodule's Python makes of its input's sizes, in a form that can be redone for other sizes."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from swin_deploy.making.sources.code_lines import CodeLine, deciding_line
from swin_deploy.making.whole.eager.calls import leaves, name_of
from swin_deploy.making.whole.eager.size_arithmetic import converting, seeing_builtins

# From arrays of batches, rows and columns, which broadcast together, to what a number is for each combination.
Formula = Callable[[Sequence[Any]], Any]

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ROUNDINGS: dict[str, Any] = {"ceil": np.ceil, "floor": np.floor, "trunc": np.trunc, "neg": np.negative, "abs": np.abs}
_REORDERINGS = {"permute", "transpose", "movedim", "swapaxes", "mT"}
_RESHAPINGS = {"view", "reshape", "expand"}


@dataclass(frozen=True)
class Decision:
    """Python went on as it did because `formula` gave `outcome`."""

    formula: Formula
    outcome: Any
    line: CodeLine


class _Followed:
    """A Python number that comes from sizes. It acts as any other, and reports what is decided by it."""

    formula: Formula
    follower: SizeFollower

    def __bool__(self) -> bool:
        return self != 0

    def __hash__(self) -> int:
        # A library hashes sizes only to cache a result.
        if (line := deciding_line()) and not line.in_library:
            self.follower.note(self.formula, _plain(self))
        return hash(_plain(self))

    def __int__(self) -> int:
        self.follower.note(self.formula, _plain(self))
        return int(_plain(self))

    def __float__(self) -> float:
        self.follower.note(self.formula, _plain(self))
        return float(_plain(self))

    def __round__(self, digits: int | None = None) -> Any:
        return self.follower.number(round(_plain(self), digits), lambda at: np.round(self.formula(at), digits or 0))

    def __deepcopy__(self, memo: Any) -> Any:
        return self


class _FollowedInt(_Followed, int):  # type: ignore[misc]
    pass


class _FollowedFloat(_Followed, float):  # type: ignore[misc]
    pass


def _plain(number: Any) -> Any:
    return number.real if isinstance(number, (_FollowedInt, _FollowedFloat)) else number


def _operator(function: Any, on_arrays: Any, is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: _Followed, *others: Any) -> Any:
        if not all(isinstance(other, (int, float, np.number)) for other in others):
            return NotImplemented
        operands = (*others, self) if is_reflected else (self, *others)

        def formula(at: Sequence[Any]) -> Any:
            return on_arrays(*(each.formula(at) if isinstance(each, _Followed) else each for each in operands))

        result = function(*map(_plain, operands))
        if isinstance(result, (bool, np.bool_)):
            self.follower.note(formula, result)
            return result
        return self.follower.number(result, formula)

    return method


for _name in (*_ARITHMETIC, *_COMPARISONS):
    _function = getattr(operator, _name)
    setattr(_Followed, f"__{_name}__", _operator(_function, _function))
    if _name in _ARITHMETIC:
        setattr(_Followed, f"__r{_name}__", _operator(_function, _function, is_reflected=True))
for _name, _function in _ROUNDINGS.items():
    setattr(_Followed, f"__{_name}__", _operator(getattr(math, _name, None) or getattr(operator, _name), _function))


def _is_followed(value: Any) -> bool:
    return isinstance(value, _Followed)


_BUILTINS = {
    "int": converting(int, _is_followed, math.trunc),
    "float": converting(float, _is_followed, lambda number: number * 1.0),
    "len": lambda value: value.shape[0] if isinstance(value, Tensor) else len(value),
}


class SizeFollower(TorchFunctionMode):
    """While it is on, the sizes of a followed tensor, and of what is computed from it, are followed numbers."""

    def __init__(self) -> None:
        super().__init__()
        self.decisions: list[Decision] = []
        self._shapes = WeakIdKeyDictionary()
        self._is_noting = False

    def number(self, value: Any, formula: Formula) -> Any:
        followed = (_FollowedInt if isinstance(value, (int, np.integer)) else _FollowedFloat)(value)
        followed.formula = formula
        followed.follower = self
        return followed

    def follow(self, tensor: Tensor, shape: Sequence[int]) -> None:
        self._shapes[tensor] = tuple(shape)

    def note(self, formula: Formula, outcome: Any) -> None:
        if self._is_noting and (line := deciding_line()):
            self.decisions.append(Decision(formula, outcome, line))

    def run(self, module: nn.Module, call: Callable[[], Any]) -> None:
        """Call the module. The files of its classes see an `int`, a `float` and a `len` that keep following."""
        files = {kind.__module__ for inner in module.modules() for kind in type(inner).__mro__}
        own = (file for file in files & sys.modules.keys() if file.partition(".")[0] not in ("torch", "builtins"))
        with seeing_builtins([vars(sys.modules[file]) for file in own], _BUILTINS), self, self._noting(True):
            call()

    @contextmanager
    def _noting(self, is_on: bool) -> Iterator[None]:
        before = self._is_noting
        self._is_noting = is_on
        try:
            yield
        finally:
            self._is_noting = before

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = name_of(func)
        given = leaves(args, kwargs)
        source = next((each for each in given if isinstance(each, Tensor) and each in self._shapes), None)
        if name in ("tensor", "as_tensor", "new_tensor", "__len__"):  # Nothing follows the number from here on.
            for number in given if name != "__len__" else self._shapes.get(args[0], ())[:1]:
                if isinstance(number, _Followed):
                    self.note(number.formula, _plain(number))
        with self._noting(False):
            result = func(*args, **kwargs)
            if source is None:
                return result
            shape = self._shapes[source]
            if name in ("shape", "size"):
                return torch.Size(shape) if isinstance(result, tuple) else shape[given[1]]
            if name in ("numel", "nelement"):
                return math.prod(shape)
            for tensor in leaves(result):
                if isinstance(tensor, Tensor) and tensor is not source:
                    if name in _REORDERINGS:
                        probe = func(torch.empty(tuple(range(source.ndim))), *args[1:], **kwargs)
                        self.follow(tensor, [shape[axis] for axis in probe.shape])
                    else:
                        stated = [each for each in given if isinstance(each, int)]
                        self.follow(tensor, _shape_after(name, shape, stated, tensor.shape))
        return result


def _shape_after(name: str, before: Sequence[int], stated: list[int], after: Sequence[int]) -> list[int]:
    """A result's shape, in terms of its source's and of the whole numbers that the call `stated`."""
    if name == "pad":
        padded = list(before)
        for place, amount in enumerate(stated[: len(stated) // 2 * 2]):
            padded[-1 - place // 2] += amount
        return padded
    known: dict[int, int] = {}
    for axis, length in enumerate(after):
        kept = [before[place] for place in (axis, axis - len(after)) if -len(before) <= place < len(before)]
        if name in _RESHAPINGS and len(stated) == len(after):
            kept = [stated[axis]]
        elif name == "__getitem__":
            kept += [each for each in stated if isinstance(each, _Followed)]
        if length in kept:
            known[axis] = kept[kept.index(length)]

    def inferred(axis: int) -> int:
        length = after[axis]
        if len(known) == len(after) - 1 and math.prod(before) == math.prod(after) > 0:
            return math.prod(before) // math.prod(known.values())
        if len(before) == len(after) and 0 < length < before[axis]:  # As a stride does.
            stride = max(round(_plain(before[axis]) / length), 1)
            return before[axis] // stride + (length - _plain(before[axis]) // stride)
        return length

    return [known[axis] if axis in known else inferred(axis) for axis in range(len(after))]
