"""Resampling planes of floats as PyTorch's `interpolate` does, a block at a time and with no torch.

Each axis is a matrix with a few weights in each row, and a block of the result is two small products. A kernel of ours
does them where it can run, as the threads of NumPy's BLAS go on spinning afterwards, and slow the model's next run.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from swin_deploy.images.placement import Placement
from swin_deploy.kernels import blending_kernel
from swin_deploy.support.arrays import Array, Size

# "antialiased" is bilinear, over a wider stretch where it shrinks.
Filter = Literal["bilinear", "bicubic", "antialiased"]
# For each pixel along an axis, [pixels, taps] of indices into the source, and of their weights.
Taps = tuple[Array, Array]

_BLOCK = 128
_CUBIC = -0.75


class Axis(ctypes.Structure):
    """Taps as the kernels take them."""

    _fields_ = (
        ("cells", ctypes.c_void_p),
        ("weights", ctypes.c_void_p),
        ("pixels", ctypes.c_size_t),
        ("taps", ctypes.c_size_t),
    )

    def __init__(self, taps: Taps) -> None:
        cells = np.ascontiguousarray(taps[0], np.int32)
        weights = np.ascontiguousarray(taps[1], np.float32)
        super().__init__(cells.ctypes.data, weights.ctypes.data, *cells.shape)
        self._kept_alive = (cells, weights)


@dataclass(frozen=True, eq=False)
class Stretch:
    """A stretch of one axis. The result's `target` is made from the source's `source`, within which `taps` count."""

    target: slice
    source: slice
    taps: Taps

    @functools.cached_property
    def weights(self) -> Array:
        """The taps as a matrix of [target, source]."""
        indices, weights = self.taps
        matrix = np.zeros((len(indices), self.source.stop - self.source.start), np.float32)
        np.add.at(matrix, (np.arange(len(indices))[:, None], indices), weights)
        return matrix

    @functools.cached_property
    def axis(self) -> Axis:
        return Axis(self.taps)


class Resampler:
    """From planes that cover the graph's input, at any resolution, to the pixels of the image that was placed on it."""

    def __init__(self, size: tuple[int, ...], placement: Placement, method: Filter = "bilinear") -> None:
        self.size = placement.image
        self._rows, self._columns = (
            stretches_of(taps_of(size[axis], placement, axis, method), placement.seen(axis).start) for axis in (0, 1)
        )

    def blocks(self) -> Iterator[tuple[Stretch, Stretch]]:
        """The rows and the columns of each block of the part of the image that the model saw."""
        return ((rows, columns) for rows in self._rows for columns in self._columns)

    def __call__(self, planes: Array, unseen: float = 0.0) -> Array:
        """The last two axes of `planes`, resampled. Pixels that a crop left out get the value `unseen`."""
        result = np.full((*planes.shape[:-2], *self.size), unseen, np.float32)
        for rows, columns in self.blocks():
            result[..., rows.target, columns.target] = blended(planes[..., rows.source, columns.source], rows, columns)
        return result

    def above(self, planes: Array, level: float, order: Literal["C", "F"] = "C") -> Array:
        """Where the resampled planes are above a level, as bool."""
        result = np.zeros((*planes.shape[:-2], *self.size), bool, order)
        for rows, columns in self.blocks():
            source = planes[..., rows.source, columns.source]
            if source.max() > level:
                result[..., rows.target, columns.target] = blended(source, rows, columns) > level
        return result


def blended(source: Array, rows: Stretch, columns: Stretch) -> Array:
    """One block of the result, from the part of the source that it reads."""
    kernel = blending_kernel()
    if not kernel:
        return rows.weights @ (source @ columns.weights.T)
    planes = np.ascontiguousarray(source, np.float32).reshape(-1, *source.shape[-2:])
    block = np.empty((*source.shape[:-2], rows.axis.pixels, columns.axis.pixels), np.float32)
    axes = map(ctypes.byref, (rows.axis, columns.axis))
    if not kernel(planes.ctypes.data, *planes.shape, *axes, block.ctypes.data):
        raise MemoryError
    return block


def resized(planes: Array, size: Size, method: Filter = "bilinear") -> Array:
    return Resampler(planes.shape[-2:], Placement.filling(size), method)(planes)


def nearest_indices(length: int, placement: Placement, axis: int) -> Array:
    """For each seen pixel along an axis, which of `length` values PyTorch's `nearest` takes."""
    step, start = _step_and_start(length, placement, axis)
    seen = placement.seen(axis)
    places = np.arange(seen.start, seen.stop, dtype=np.float32) * np.float32(step) + np.float32(start)
    return places.astype(np.intp).clip(0, length - 1)


def _step_and_start(length: int, placement: Placement, axis: int) -> tuple[float, float]:
    """The length of one of the image's pixels, and where the image starts, both in the source's pixels."""
    ratio = length / placement.canvas[axis]
    start, scaled = placement.span(axis)
    return ratio * scaled / placement.image[axis], ratio * start


def stretches_of(taps: Taps, first: int = 0) -> list[Stretch]:
    """`first` is the place of the first pixel in the result."""
    indices, weights = taps
    stretches = []
    for start in range(0, len(indices), _BLOCK):
        own = indices[start : start + _BLOCK]
        source = slice(int(own.min()), int(own.max()) + 1)
        target = slice(first + start, first + start + len(own))
        stretches.append(Stretch(target, source, (own - source.start, weights[start : start + _BLOCK])))
    return stretches


def _widened_taps(centres: Array, step: float, length: int) -> Taps:
    indices = np.floor(centres).astype(np.intp) + np.arange(-int(step), int(step) + 2)
    weights = (1 - np.abs(indices - centres) / step).clip(0) * (indices >= 0) * (indices < length)
    return indices.clip(0, length - 1), weights / weights.sum(axis=1, keepdims=True)


def taps_of(length: int, placement: Placement, axis: int, method: Filter) -> Taps:
    """Those of the pixels that the model saw, into a source of this length."""
    step, start = _step_and_start(length, placement, axis)
    seen = placement.seen(axis)
    centres = (np.arange(seen.start, seen.stop)[:, None] + 0.5) * step + start - 0.5
    if method == "antialiased" and step > 1:
        return _widened_taps(centres, step, length)
    indices = np.floor(centres).astype(np.intp) + ([-1, 0, 1, 2] if method == "bicubic" else [0, 1])
    distance = np.abs(indices - centres)
    weights = 1 - distance
    if method == "bicubic":
        near = (_CUBIC + 2) * distance**3 - (_CUBIC + 3) * distance**2 + 1
        far = _CUBIC * (distance**3 - 5 * distance**2 + 8 * distance - 4)
        weights = np.where(distance <= 1, near, far)
    return indices.clip(0, length - 1), weights
