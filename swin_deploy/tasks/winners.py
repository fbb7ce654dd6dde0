"""The class with the highest score at each of an image's pixels, in one pass over scores of any resolution."""

from __future__ import annotations

import ctypes
import itertools

import numpy as np

from swin_deploy.images.placement import Placement
from swin_deploy.images.resample import Axis, Taps, blended, stretches_of, taps_of
from swin_deploy.kernels import query_winners_kernel, winners_kernel
from swin_deploy.support.arrays import Array
from swin_deploy.tasks.base import sigmoid
from swin_deploy.tasks.enlarged import Enlarged, stored

# Stands in for minus infinity, which a weight of zero would turn into NaN.
LOWEST_SCORE = -1e30
_ROWS_AT_ONCE = 16
_LIKELIEST = 15
# The likeliest classes are judged on one column in this many.
_SAMPLE_STEP = 8


def mark_winners(mask: Array, scores: Array | Enlarged, placement: Placement) -> None:
    """Fill the pixels that the model saw. `scores` are [classes, rows, columns], and span the placement's canvas."""
    down, across = (_taps(scores, placement, axis) for axis in (0, 1))
    _mark(_seen(mask, placement), stored(scores), down, across)


def mark_winners_of_queries(mask: Array, logits: Array, shares: Array, side: int | None, placement: Placement) -> None:
    """As `mark_winners`, for MaskFormer and its successors. Their queries' `logits` are made probabilities.

    A class's score is the sum of those, weighted by its `shares`, which are [queries, classes]. Mask2Former first
    resizes the logits to a square of this `side`.
    """
    grid = Placement.filling((side, side) if side else logits.shape[1:])
    to_grid = [taps_of(logits.shape[1 + axis], grid, axis, "bilinear") for axis in (0, 1)]
    down, across = (taps_of(grid.image[axis], placement, axis, "bilinear") for axis in (0, 1))
    seen = _seen(mask, placement)
    if kernel := query_winners_kernel():
        assert shares.size
        assert len(shares) == len(logits)
        logits = np.ascontiguousarray(logits, np.float32)
        shares = np.ascontiguousarray(shares, np.float32)
        queries = (logits.ctypes.data, *logits.shape, shares.ctypes.data, shares.shape[1])
        axes = [ctypes.byref(Axis(taps)) for taps in (*to_grid, down, across)]
        if not kernel(*queries, *axes, seen.ctypes.data, *seen.strides):
            raise MemoryError
    elif side:
        _mark_in_bands(seen, logits, shares, to_grid, down, across)
    else:
        _mark_in_numpy(seen, np.tensordot(shares.T, sigmoid(logits), axes=1), down, across)


def _mark_in_bands(mask: Array, logits: Array, shares: Array, to_grid: list[Taps], down: Taps, across: Taps) -> None:
    """A few of the square's rows at a time."""
    logits = np.maximum(logits, LOWEST_SCORE, dtype=np.float32)
    widened = np.concatenate([logits[..., each.source] @ each.weights.T for each in stretches_of(to_grid[1])], axis=2)
    sources, source_weights = to_grid[0]
    cells, weights = down
    _, starts = np.unique(cells[:, 0] // _ROWS_AT_ONCE, return_index=True)
    for start, stop in itertools.pairwise([*starts, len(cells)]):
        band = slice(cells[start, 0], cells[stop - 1, 1] + 1)
        (rows,) = stretches_of((sources[band], source_weights[band]))
        within_band = (cells[start:stop] - band.start, weights[start:stop])
        _mark_band(mask[start:stop], sigmoid(rows.weights @ widened[:, rows.source]), shares, within_band, across)


def _mark_band(mask: Array, probabilities: Array, shares: Array, down: Taps, across: Taps) -> None:
    """The likeliest classes run first, against one stand-in that has the highest share of all the others.

    None of those can score more than it does. So they need to be scored only if it wins somewhere.
    """
    by_total = np.argsort(-probabilities[:, :, ::_SAMPLE_STEP].sum(axis=(1, 2)) @ shares)
    likeliest = np.sort(by_total[:_LIKELIEST])
    stand_in = shares[:, by_total[_LIKELIEST:]].max(axis=1, initial=0)
    _mark(mask, np.tensordot(np.vstack([stand_in, shares.T[likeliest]]), probabilities, axes=1), down, across)
    if mask.all():
        mask[:] = likeliest[mask - 1]
    else:
        _mark(mask, np.tensordot(shares.T, probabilities, axes=1), down, across)


def _seen(mask: Array, placement: Placement) -> Array:
    rows, columns = (placement.seen(axis) for axis in (0, 1))
    return mask[rows.start : rows.stop, columns.start : columns.stop]


def _taps(scores: Array | Enlarged, placement: Placement, axis: int) -> Taps:
    """The libraries resize scores that the model has resized already, which differs from resizing them once."""
    pixels, weights = taps_of(scores.shape[1 + axis], placement, axis, "bilinear")
    if not isinstance(scores, Enlarged):
        return pixels, weights
    cells, shares = scores.taps(axis)
    return cells[pixels].reshape(len(pixels), -1), (shares[pixels] * weights[..., None]).reshape(len(pixels), -1)


def _mark(mask: Array, scores: Array, down: Taps, across: Taps) -> None:
    kernel = winners_kernel()
    if not kernel:
        _mark_in_numpy(mask, scores, down, across)
        return
    scores = np.ascontiguousarray(scores, np.float32)
    axes = [ctypes.byref(Axis(taps)) for taps in (down, across)]
    if not kernel(scores.ctypes.data, *scores.shape, *axes, mask.ctypes.data, *mask.strides):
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
