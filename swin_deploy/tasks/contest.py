"""Sharing an image's pixels out among overlapping masks, as transformers does for MaskFormer and its successors."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from swin_deploy.bundle.decoding import Form
from swin_deploy.images.placement import Placement
from swin_deploy.images.resample import Filter, Resampler, blended
from swin_deploy.support.arrays import Array

# A mask is dropped unless it wins more than this share of the number of pixels that it claims.
LEAST_HOLD = 0.8
_CLAIM = 0.5


@dataclass(frozen=True, eq=False)
class Contest:
    """Each pixel goes to the mask with the highest bid, however low that is.

    winners: [rows, columns] of each pixel's mask, counted from 1. It is 0 where the model saw nothing.
    holds: for each mask, the pixels that it won over those that it claimed, or 0 if it claimed none.
    """

    winners: Array
    holds: Array


def contest_of(bids: Array, placement: Placement, form: Form) -> Contest:
    """`bids` is [masks, rows, columns]: each mask times its score, at any resolution."""
    winners = np.zeros(placement.image, np.uint16)
    won, claimed = np.zeros((2, len(bids)), np.int64)
    if not len(bids):
        return Contest(winners, won)
    method: Filter = "antialiased" if form == "oneformer-queries" else "bilinear"
    for rows, columns in Resampler(bids.shape[1:], placement, method).blocks():
        source = bids[:, rows.source, columns.source]
        flat = source.reshape(len(source), -1)
        # A mask that is below another in every cell wins nothing here.
        may_win = (flat >= flat[flat.min(axis=1).argmax()]).any(axis=1)
        rivals = np.flatnonzero(may_win | (flat.max(axis=1) >= _CLAIM))
        block = blended(source[rivals], rows, columns)
        best = block.argmax(axis=0)
        winners[rows.target, columns.target] = rivals[best] + 1
        won[rivals] += np.bincount(best.ravel(), minlength=len(rivals))
        claimed[rivals] += np.count_nonzero(block >= _CLAIM, axis=(1, 2))
    return Contest(winners, np.where(claimed > 0, won / np.maximum(claimed, 1), 0))
