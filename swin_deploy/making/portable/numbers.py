"""Arithmetic on sizes and positions that a graph learns only when it runs.

It is in doubles, as Python's is, so that every size rounds as it does in `images`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from swin_deploy.exporters.builder import Graph


@dataclass(frozen=True, eq=False)
class Number:
    """A scalar or a tensor of doubles in the graph. Each operator adds a node, and a comparison gives 0 or 1."""

    g: Graph
    name: str

    @classmethod
    def of(cls, g: Graph, value: Number | float | str) -> Number:
        """A constant, or the graph's value of this name, which may have any type."""
        if isinstance(value, Number):
            return value
        if isinstance(value, str):
            return cls(g, g.op("Cast", value, to=ir.DataType.DOUBLE))
        return cls(g, g.constant(np.array(value, np.float64)))

    def op(self, kind: str, *others: Number | float) -> Number:
        return Number(self.g, self.g.op(kind, self.name, *(Number.of(self.g, other).name for other in others)))

    def __add__(self, other: Number | float) -> Number:
        return self.op("Add", other)

    def __sub__(self, other: Number | float) -> Number:
        return self.op("Sub", other)

    def __mul__(self, other: Number | float) -> Number:
        return self.op("Mul", other)

    def __truediv__(self, other: Number | float) -> Number:
        return self.op("Div", other)

    def __rsub__(self, other: float) -> Number:
        return Number.of(self.g, other) - self

    def __rtruediv__(self, other: float) -> Number:
        return Number.of(self.g, other) / self

    def __neg__(self) -> Number:
        return self.op("Neg")

    def __abs__(self) -> Number:
        return self.op("Abs")

    def __lt__(self, other: Number | float) -> Number:
        return Number.of(self.g, self.op("Less", other).name)

    def __le__(self, other: Number | float) -> Number:
        return Number.of(self.g, self.op("LessOrEqual", other).name)

    def __gt__(self, other: Number | float) -> Number:
        return Number.of(self.g, other) < self

    def __ge__(self, other: Number | float) -> Number:
        return Number.of(self.g, other) <= self

    def equals(self, other: Number | float) -> Number:
        return abs(self - other) <= 0

    def at_most(self, other: Number | float) -> Number:
        return self.op("Min", other)

    def at_least(self, other: Number | float) -> Number:
        return self.op("Max", other)

    def floor(self) -> Number:
        return self._settled().op("Floor")

    def ceil(self) -> Number:
        return -(-self).floor()

    def round(self) -> Number:
        """A half goes to the even number, as in Python."""
        return self._settled().op("Round")

    def _settled(self) -> Number:
        """OpenVINO computes doubles as floats. There, a near miss of a whole or a half number becomes that."""
        is_float = (self * (1 + 2**-30)).equals(self)
        nearest = (self * 2).op("Round") * 0.5
        return where(abs(self - nearest) <= abs(self) * is_float * 2**-22, nearest, self)

    def is_true(self) -> str:
        """A condition as bool."""
        return self.op("Greater", 0).name

    def cast(self, dtype: ir.DataType) -> str:
        return self.g.op("Cast", self.name, to=dtype)

    def range(self) -> Number:
        """The whole numbers from 0 up to this one."""
        return Number.of(self.g, self.g.op("Range", np.array(0), self.cast(ir.DataType.INT64), np.array(1)))

    def reshaped(self, *shape: int) -> Number:
        return Number(self.g, self.g.op("Reshape", self.name, list(shape)))


def where(condition: Number, then: Number | float, otherwise: Number | float) -> Number:
    g = condition.g
    return Number(g, g.op("Where", condition.is_true(), Number.of(g, then).name, Number.of(g, otherwise).name))


def integers(g: Graph, *values: Number | int) -> str:
    """A vector of int64, such as a shape."""
    parts = (value.reshaped(1).cast(ir.DataType.INT64) if isinstance(value, Number) else [value] for value in values)
    return g.op("Concat", *parts, axis=0)


def length_of(g: Graph, x: str, axis: int) -> Number:
    return Number.of(g, g.op("Gather", g.op("Shape", x), np.array(axis)))


def first_rows(g: Graph, x: str, count: Number) -> str:
    return g.op("Slice", x, [0], integers(g, count), [0])


def taken(g: Graph, x: str, places: Number, axis: int) -> str:
    """The values at these places along an axis. A place past an end stands for that end."""
    inside = places.at_least(0).at_most(length_of(g, x, axis) - 1)
    return g.op("Gather", x, inside.cast(ir.DataType.INT64), axis=axis)


def checked(g: Graph, x: str, holds: Number, rule: str) -> str:
    """The same tensor, through a node that fails unless the condition holds. The error shows its name, `rule`.

    That node subtracts vectors of different lengths. OpenVINO may drop a Reshape, and lets a Gather read out of bounds.
    """
    gaps = g.op("Sub", (3 - holds).range().cast(ir.DataType.FLOAT), np.arange(2, dtype=np.float32))
    g.nodes[-1].name = rule
    zero = g.op("Cast", g.op("ReduceSum", gaps), to=ir.DataType.INT64)
    return g.op("Slice", x, zero, g.op("Shape", x, end=1), [0])


def stacked(g: Graph, count: Number, write: Callable[[str], str], dtype: ir.DataType) -> str:
    """A Loop that stacks its results, which have this type. `write` is given the number of the turn."""
    turn, goes_on = (f"{count.name}/{name}" for name in ("turn", "goes_on"))
    start = len(g.nodes)
    inputs = [g.value(turn), g.value(goes_on)]
    outputs = [g.value(g.op("Identity", goes_on)), g.value(write(turn))]
    for value, own in zip((*inputs, outputs[0]), (ir.DataType.INT64, ir.DataType.BOOL, ir.DataType.BOOL), strict=True):
        value.dtype = own
        value.shape = ir.Shape([])
    outputs[1].dtype = dtype
    body = ir.Graph(inputs, outputs, nodes=g.take_nodes_from(start), name=turn)
    return g.op("Loop", count.cast(ir.DataType.INT64), np.array(True), body=body)
