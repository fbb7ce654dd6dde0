"""The class with the highest score at each of an image's pixels, in one pass over scores of any resolution."""

from __future__ import annotations

import numpy as np

from swin_deploy.images.placement import Placement
from swin_deploy.images.resample import Taps, blended, stretches_of, taps_of
from swin_deploy.kernels import winners_kernel
from swin_deploy.support.arrays import Array
from swin_deploy.tasks.enlarged import Enlarged, stored

# Stands in for minus infinity, which a weight of zero would turn into NaN.
LOWEST_SCORE = -1e30


def mark_winners(mask: Array, scores: Array | Enlarged, placement: Placement) -> None:
    """Fill the pixels that the model saw. `scores` are [classes, rows, columns], and span the placement's canvas."""
    rows, columns = (placement.seen(axis) for axis in (0, 1))
    seen = mask[rows.start : rows.stop, columns.start : columns.stop]
    down, across = (_taps(scores, placement, axis) for axis in (0, 1))
    mark = _mark_in_kernel if winners_kernel() else _mark_in_numpy
    mark(seen, stored(scores), down, across)


def _taps(scores: Array | Enlarged, placement: Placement, axis: int) -> Taps:
    """The libraries resize scores that the model has resized already, which differs from resizing them once."""
    pixels, weights = taps_of(scores.shape[1 + axis], placement, axis, "bilinear")
    if not isinstance(scores, Enlarged):
        return pixels, weights
    cells, shares = scores.taps(axis)
    return cells[pixels].reshape(len(pixels), -1), (shares[pixels] * weights[..., None]).reshape(len(pixels), -1)


def _mark_in_kernel(mask: Array, scores: Array, down: Taps, across: Taps) -> None:
    kernel = winners_kernel()
    assert kernel
    scores = np.ascontiguousarray(scores, np.float32)
    axes = [(cells.astype(np.int32), weights.astype(np.float32)) for cells, weights in (down, across)]
    taps = [number for cells, weights in axes for number in (cells.ctypes.data, weights.ctypes.data, len(cells))]
    if not kernel(scores.ctypes.data, *scores.shape, *taps, down[0].shape[1], mask.ctypes.data, *mask.strides):
        raise MemoryError


def _mark_in_numpy(mask: Array, scores: Array, down: Taps, across: Taps) -> None:
    column_stretches = stretches_of(across)
    for rows in stretches_of(down):
        for columns in column_stretches:
            source = np.maximum(scores[:, rows.source, columns.source], LOWEST_SCORE, dtype=np.float32)
            flat = source.reshape(len(source), -1)
            # A class that is below another in every cell wins nowhere. That leaves few.
            rivals = np.flatnonzero((flat >= flat[flat.min(axis=1).argmax()]).any(axis=1))
            winners = blended(source[rivals], rows, columns).argmax(axis=0) if len(rivals) > 1 else 0
            mask[rows.target, columns.target] = rivals[winners]
