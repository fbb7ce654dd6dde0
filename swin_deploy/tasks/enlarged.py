"""A segmenter's scores as they were before its graph enlarged them. They stand in for the full-size output."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from swin_deploy.bundle.decoding import Sampling
from swin_deploy.images.resample import Taps
from swin_deploy.support.arrays import Array, Size


@dataclass(frozen=True, eq=False)
class Enlarged:
    """`small`, with its last two axes resized to `size`. Only `np.asarray` computes that."""

    small: Array
    size: Size
    sampling: Sampling

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.small.shape[:-2], *self.size)

    def __getitem__(self, index: int | slice) -> Self:
        """Along the first axis, which must not be one of the last two."""
        return replace(self, small=self.small[index])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        values = self.small
        for axis in (1, 0):
            cells, weights = self.taps(axis)
            shares = weights.astype(np.float32).T.reshape(2, -1, *[1] * (1 - axis))
            values = values.take(cells[:, 0], axis - 2) * shares[0] + values.take(cells[:, 1], axis - 2) * shares[1]
        return np.asarray(values, dtype)

    def taps(self, axis: int) -> Taps:
        """The two cells that each row, or for axis 1 each column, is blended from. No weight is zero."""
        before = self.small.shape[axis - 2]
        after = self.size[axis]
        pixels = np.arange(after)
        if self.sampling == "nearest":  # In float32, as the graph rounds.
            places = np.floor(pixels.astype(np.float32) / (np.float32(after) / np.float32(before)))
        elif self.sampling == "corners":
            places = pixels * (before - 1) / max(after - 1, 1)
        else:
            places = (pixels + 0.5) * before / after - 0.5
        places = places.clip(0, before - 1)
        cells = np.stack([np.floor(places), np.ceil(places)], axis=1).astype(np.intp)
        shares = np.where(cells[:, 0] == cells[:, 1], 0.5, places - cells[:, 0])
        return cells, np.stack([1 - shares, shares], axis=1)

    def mean_and_std(self) -> tuple[float, float]:
        """Those of the full-size values, which must be finite.

        A pixel blends only neighbouring cells, so the sum of all squares needs only the products of neighbours.
        """
        planes = self.small.reshape(-1, *self.small.shape[-2:])
        down, across = (self._matrix(axis) for axis in (0, 1))
        count = len(planes) * len(down) * len(across)
        mean = down.sum(axis=0) @ planes.sum(axis=0, dtype=np.float64) @ across.sum(axis=0) / count
        gaps = planes - np.float32(mean)
        _, height, width = gaps.shape
        squares = 0.0
        # How far each cell's partner lies down and across. All but the first stand for their opposite too.
        for rows, columns in ((0, 0), (0, 1), (1, -1), (1, 0), (1, 1)):
            cells = gaps[:, : height - rows, max(-columns, 0) : width - max(columns, 0)]
            partners = gaps[:, rows:, max(columns, 0) : width - max(-columns, 0)]
            products = np.einsum("cij,cij->ij", cells, partners)
            total = _overlaps(down, rows) @ products @ _overlaps(across, abs(columns))
            squares += 2 * total if rows or columns else total
        return float(mean), float(np.sqrt(max(squares, 0) / count))

    def _matrix(self, axis: int) -> Array:
        """[pixels, cells] of weights."""
        cells, weights = self.taps(axis)
        matrix = np.zeros((len(cells), self.small.shape[axis - 2]))
        np.add.at(matrix, (np.arange(len(cells))[:, None], cells), weights)
        return matrix


def stored(output: Array | Enlarged) -> Array:
    """The values that an output holds in memory. They are finite only if all of its values are."""
    return output.small if isinstance(output, Enlarged) else np.asarray(output)


def _overlaps(matrix: Array, distance: int) -> Array:
    """For each cell, its weight times that of the cell at this distance, summed over the pixels."""
    return (matrix[:, : matrix.shape[1] - distance] * matrix[:, distance:]).sum(axis=0)
