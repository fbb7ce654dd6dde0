"""What the writers of every task's last steps share."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from swin_deploy.bundle.decoding import Decoding, Role
from swin_deploy.bundle.manifest import Manifest
from swin_deploy.exporters.builder import Graph
from swin_deploy.making.portable.numbers import Number, checked, integers, length_of
from swin_deploy.making.portable.placing import Axes, Sides
from swin_deploy.tasks.winners import LOWEST_SCORE

SIDES = ("height", "width")


@dataclass(frozen=True)
class Answer:
    """One output of the file. A text in its shape names a length that varies."""

    value: str
    dtype: ir.DataType
    shape: tuple[int | str, ...]


@dataclass(frozen=True)
class Outputs:
    """The model's outputs for one picture, and where the picture lies in its input."""

    g: Graph
    manifest: Manifest
    values: dict[str, str]
    axes: Axes

    @property
    def decoding(self) -> Decoding:
        assert self.manifest.decoding
        return self.manifest.decoding

    def floats(self, role: Role, may_mask: bool = False) -> str:
        return self.finite(self.decoding.outputs[role], may_mask)

    def finite(self, name: str, may_mask: bool) -> str:
        """An output as float32. A NaN or an infinity fails the run, except minus infinity with `may_mask`."""
        g = self.g
        x = g.op("Cast", self.values[name], to=ir.DataType.FLOAT)
        if may_mask:
            x = g.op("Where", g.op("Less", x, LOWEST_SCORE), LOWEST_SCORE, x)
        total = g.op("ReduceSum", x, keepdims=0)
        is_finite = Number.of(g, g.op("Less", g.op("Abs", total), np.inf))
        return checked(g, x, is_finite, f"the model's {name} must hold no NaN and no infinity")

    def placed(self, planes: str) -> tuple[Sides, Axes]:
        """As `placed_by_cover`: how many cells the map stands for each way, and where the picture lies on those."""
        lengths = tuple(length_of(self.g, planes, axis) for axis in (-2, -1))
        cover = self.decoding.cover
        if not cover:
            return lengths, self.axes
        if not any(cover.origin):
            needed = ((axis.canvas / cover.stride).ceil() for axis in self.axes)
            lengths = tuple(map(Number.at_least, lengths, needed))
        return lengths, tuple(
            replace(axis, canvas=(length * cover.stride).round(), offset=axis.offset - origin)
            for axis, length, origin in zip(self.axes, lengths, cover.origin, strict=True)
        )


def as_planes(g: Graph, x: str) -> str:
    """[channels, rows, columns], for a map that may have no axis of channels."""
    return g.op("Reshape", x, g.op("Concat", [-1], g.op("Shape", x, start=-2), axis=0))


def with_unseen(g: Graph, seen: str, axes: Axes, value: np.generic) -> str:
    """[rows, columns, channels] of the whole picture, with this value in the pixels that the model did not see."""
    (top, rows), (left, columns) = (axis.seen for axis in axes)
    pads = integers(g, top, left, 0, axes[0].image - top - rows, axes[1].image - left - columns, 0)
    return g.op("Pad", seen, pads, np.array(value))


def sigmoid(g: Graph, logits: str) -> str:
    """ONNX Runtime's Sigmoid rounds the smallest values to 0."""
    return g.op("Reciprocal", g.op("Add", g.op("Exp", g.op("Neg", logits)), 1.0))


def class_shares(outputs: Outputs) -> str:
    """[queries, classes], for a model whose last class is "no object"."""
    g = outputs.g
    return g.op("Slice", g.op("Softmax", outputs.floats("logits", may_mask=True)), [0], [-1], [1])


def at_mask_side(g: Graph, masks: str, side: int | None) -> str:
    """[masks, rows, columns], resized as their library does before it reads them."""
    if not side:
        return masks
    sizes = integers(g, 1, length_of(g, masks, 0), side, side)
    return g.op("Squeeze", g.op("Resize", g.op("Unsqueeze", masks, [0]), None, None, sizes, mode="linear"), [0])
