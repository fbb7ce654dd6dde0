"""Resampling as products with weights that the graph computes. Tensors are [rows, columns, channels].

ONNX's Resize would not do. OpenVINO ignores its `antialias` and `exclude_outside`, no runtime rounds as Pillow does,
and it cannot leave out a crop. A block of pixels reads only a band of the source, so only that band is multiplied.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir
from PIL import Image

from swin_deploy.bundle.preprocessing import Interpolation
from swin_deploy.exporters.builder import Graph
from swin_deploy.images.resample import Filter
from swin_deploy.images.synthetic import dead_leaves
from swin_deploy.making.portable.numbers import Number, first_rows, integers, length_of, stacked, taken, where
from swin_deploy.making.portable.placing import Axes, Axis

_BLOCK = 16
# Pillow's weights have 22 bits. Sums of bytes times either half of those are exact in float32.
_HALF = 2.0**11


@dataclass(frozen=True)
class Bands:
    """How `count` pixels along one axis are resampled.

    places: [blocks, band], the source's pixels that each block reads.
    weights: [blocks, pixels of a block, band].
    """

    count: Number
    places: Number
    weights: Number

    def down(self, x: str) -> str:
        """Floats, resampled along their first axis."""
        g = self.count.g
        return self._joined(g.op("MatMul", self.weights.cast(ir.DataType.FLOAT), self._read(x)), x)

    def down_in_bytes(self, x: str) -> str:
        """As `down` for bytes, in Pillow's fixed-point arithmetic."""
        g = self.count.g
        whole = (self.weights * _HALF**2 + 0.5).op("Floor")
        high = (whole / _HALF).op("Floor")
        source = g.op("Cast", self._read(x), to=ir.DataType.FLOAT)
        highs, lows = (g.op("MatMul", half.cast(ir.DataType.FLOAT), source) for half in (high, whole - high * _HALF))
        total = g.op("Add", highs, g.op("Floor", g.op("Mul", lows, 1 / _HALF)))
        levels = g.op("Floor", g.op("Add", g.op("Mul", total, 1 / _HALF), 0.5))
        return self._joined(g.op("Cast", g.op("Clip", levels, 0.0, 255.0), to=ir.DataType.UINT8), x)

    def _read(self, x: str) -> str:
        g = self.count.g
        return g.op("Reshape", taken(g, x, self.places, 0), [0, 0, -1])

    def _joined(self, blocks: str, like: str) -> str:
        g = self.count.g
        shape = g.op("Concat", [-1], g.op("Shape", like, start=1), axis=0)
        return first_rows(g, g.op("Reshape", blocks, shape), self.count)


def across(g: Graph, down: Callable[[str], str], x: str) -> str:
    """Do to the columns what `down` does to the rows."""
    return g.op("Transpose", down(g.op("Transpose", x, perm=[1, 0, 2])), perm=[1, 0, 2])


def _pixels(first: Number, count: Number) -> Number:
    """[blocks, pixels of a block, 1] of their numbers. The last pixel is repeated to fill its block."""
    numbers = ((count / _BLOCK).ceil() * _BLOCK).range().at_most(count - 1)
    return (numbers + first).reshaped(-1, _BLOCK, 1)


def _band(centres: Number, count: Number, step: Number, reach: Number | float) -> Number:
    """[blocks, 1, band]: every place within reach of a block's centres, which are `step` apart."""
    g = count.g
    first = Number(g, g.op("Slice", centres.name, [0], [1], [1])) - reach
    length = (count.at_most(_BLOCK) - 1) * step + reach * 2
    return first.op("Floor") + (length.ceil() + 2).range()


def _triangle(distance: Number) -> Number:
    return (1 - abs(distance)).at_least(0)


def _cubic(distance: Number, a: float) -> Number:
    x = abs(distance)
    near = (x * (a + 2) - (a + 3)) * x * x + 1
    far = (((x - 5) * x + 8) * x - 4) * a
    return where(x < 1, near, far * (x < 2))


def _sinc(distance: Number) -> Number:
    angle = abs(distance).at_least(1e-12) * math.pi
    return angle.op("Sin") / angle


def _lanczos(distance: Number) -> Number:
    return _sinc(distance) * _sinc(distance / 3) * (abs(distance) < 3)


def _hamming(distance: Number) -> Number:
    cosine = ((distance + 0.5) * math.pi).op("Sin")  # ONNX Runtime has no Cos for doubles.
    return _sinc(distance) * (cosine * float(np.float32(0.46)) + float(np.float32(0.54))) * (abs(distance) < 1)


def _box(distance: Number) -> Number:
    return (distance > -0.5) * (distance <= 0.5)


# Each filter's radius and function.
_PILLOWS: dict[Interpolation, tuple[float, Callable[[Number], Number]]] = {
    "box": (0.5, _box),
    "bilinear": (1, _triangle),
    "hamming": (1, _hamming),
    "bicubic": (2, partial(_cubic, a=-0.5)),
    "lanczos": (3, _lanczos),
}
_PYTORCHS: dict[Filter, tuple[float, Callable[[Number], Number]]] = {
    "bilinear": (1, _triangle),
    "bicubic": (2, partial(_cubic, a=-0.75)),
}


# From the picture to the model's input


def antialiased(g: Graph, image: str, axes: Axes, method: Interpolation) -> str:
    """The bytes that Pillow's resize gives, for the part of the scaled picture that lies on the canvas."""
    if method == "nearest":
        return taken(g, taken(g, image, _pillows_nearest(axes[0]), 0), _pillows_nearest(axes[1]), 1)
    rows, columns = (_pillows_bands(axis, method).down_in_bytes for axis in axes)
    if not _pillow_may_go_down_first():
        return rows(across(g, columns, image))
    lost_rows, lost_columns = (axis.image - axis.scaled for axis in axes)
    down_first = lost_rows > (lost_columns * 2).at_least(0)

    def source(is_needed: Number) -> str:
        """The order that is not needed gets one pixel. After an If, OpenVINO's first run gives wrong values."""
        return g.op("Slice", image, [0, 0], integers(g, *(where(is_needed, axis.image, 1) for axis in axes)))

    orders = (across(g, columns, rows(source(down_first))), rows(across(g, columns, source(1 - down_first))))
    return g.op("Where", down_first.is_true(), *orders)


def interpolated(g: Graph, image: str, axes: Axes) -> str:
    """As `antialiased`, for the floats that PyTorch's `interpolate` gives by default."""
    rows, columns = (_pytorchs_bands(*_shown(axis), axis.image / axis.scaled, 0, "bilinear") for axis in axes)
    return across(g, columns.down, rows.down(g.op("Cast", image, to=ir.DataType.FLOAT)))


def _shown(axis: Axis) -> tuple[Number, Number]:
    """The first pixel of the scaled picture that lies on the canvas, and the number of those."""
    start, stop = axis.on_canvas
    return start - axis.offset, stop - start


def _pillow_may_go_down_first() -> bool:
    """Pixels are rounded between the two passes, and newer releases start with the one that leaves much less."""
    image = Image.fromarray(dead_leaves(0, (32, 8), 3))
    return image.resize((7, 7)) != image.resize((7, 32)).resize((7, 7))


def _pillows_bands(axis: Axis, method: Interpolation) -> Bands:
    radius, weigh = _PILLOWS[method]
    first, count = _shown(axis)
    step = axis.image / axis.scaled
    stretch = step.at_least(1)
    reach = stretch * radius
    centres = (_pixels(first, count) + 0.5) * step
    places = _band(centres, count, step, reach)
    start = (centres - reach + 0.5).op("Floor").at_least(0)
    stop = (centres + reach + 0.5).op("Floor").at_most(axis.image)
    weights = weigh((places - centres + 0.5) * (1 / stretch)) * (places >= start) * (places < stop)
    total = Number(count.g, count.g.op("ReduceSum", weights.name, [2]))
    return Bands(count, places.reshaped(0, -1), weights / total)


def _pillows_nearest(axis: Axis) -> Number:
    """Pillow adds up its steps, and the rounding of that sum decides where a centre lies between two pixels."""
    g = axis.image.g
    first, count = _shown(axis)
    step = axis.image / axis.scaled
    pixels = (first + count).range()
    exact = (pixels + 0.5) * step
    summed = Number(g, g.op("CumSum", where(pixels > 0, step, step * 0.5).name, np.array(0)))
    places = where(abs(summed - exact) < 1e-7, summed, exact).floor()
    return Number(g, taken(g, places.name, count.range() + first, 0))


# From a map that spans the canvas to the picture


def _step_and_start(length: Number, axis: Axis) -> tuple[Number, Number]:
    ratio = length / axis.canvas
    return ratio * axis.scaled / axis.image, ratio * axis.offset


def to_picture(length: Number, axis: Axis, method: Filter = "bilinear") -> Bands:
    """From `length` cells to the pixels that the model saw, as `Resampler` does."""
    return _pytorchs_bands(*axis.seen, *_step_and_start(length, axis), method)


def nearest_cells(length: Number, axis: Axis) -> Number:
    """As `nearest_indices`, which computes in float32."""
    g = length.g
    first, count = axis.seen
    pixels, step, start = (x.cast(ir.DataType.FLOAT) for x in (count.range() + first, *_step_and_start(length, axis)))
    return Number.of(g, g.op("Floor", g.op("Add", g.op("Mul", pixels, step), start)))


def by_strips(g: Graph, planes: str, bands: Sequence[Bands], finish: Callable[[str], str], dtype: ir.DataType) -> str:
    """Resample [planes, rows, columns] a strip at a time, as all the planes at a photograph's size would fill memory.

    `finish` turns a strip of [rows, columns, planes] into `dtype`, and keeps those three axes.
    """
    rows, columns = bands
    shape = integers(g, _BLOCK, columns.count, -1)
    all_weights = rows.weights.cast(ir.DataType.FLOAT)

    def strip(turn: str) -> str:
        source = taken(g, planes, Number(g, g.op("Gather", rows.places.name, turn)), 1)
        wide = g.op("Transpose", columns.down(g.op("Transpose", source, perm=[2, 1, 0])), perm=[1, 0, 2])
        weights = g.op("Gather", all_weights, turn)
        return finish(g.op("Reshape", g.op("MatMul", weights, g.op("Reshape", wide, [0, -1])), shape))

    blocks = length_of(g, rows.places.name, 0)
    strips = stacked(g, blocks, strip, dtype)
    return first_rows(g, g.op("Reshape", strips, integers(g, blocks * _BLOCK, columns.count, -1)), rows.count)


def _pytorchs_bands(first: Number, count: Number, step: Number, start: Number | float, method: Filter) -> Bands:
    radius, weigh = _PYTORCHS[method]
    centres = (_pixels(first, count) + 0.5) * step + start - 0.5
    places = _band(centres, count, step, radius)
    return Bands(count, places.reshaped(0, -1), weigh(places - centres))
