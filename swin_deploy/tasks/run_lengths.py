"""COCO's run-length form of a mask.

The pixels are read column by column. The lengths of the runs alternate between outside and inside, starting outside.
From the fourth on, each is stored as its difference from the one two before. A number is written five bits at a time,
lowest first, as characters from "0" on; a sixth bit says that more follow, and the last bit written is the sign.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from swin_deploy.support.arrays import Array, Size

_FIRST_CHARACTER = ord("0")
_BITS = 5
_MORE = 1 << _BITS
_SIGN = 1 << (_BITS - 1)
_MOST_CHARACTERS = 8


class RunLengths(TypedDict):
    """`size` is [height, width]."""

    size: list[int]
    counts: str


@dataclass(frozen=True, eq=False)
class Patch:
    """A part of a mask outside which it is empty, so that a small object costs little in a large image.

    `pixels` is [rows, columns] of bool, and `top` and `left` are the row and the column at which it starts.
    """

    pixels: Array
    top: int = 0
    left: int = 0

    @property
    def box(self) -> tuple[int, int, int, int]:
        return self.left, self.top, self.left + self.pixels.shape[1], self.top + self.pixels.shape[0]

    def within(self, left: int, top: int, right: int, bottom: int) -> Array:
        """The mask's pixels in any box."""
        result = np.zeros((max(bottom - top, 0), max(right - left, 0)), bool)
        own = self.pixels[max(top - self.top, 0) :, max(left - self.left, 0) :]
        target = result[max(self.top - top, 0) :, max(self.left - left, 0) :]
        rows, columns = np.minimum(own.shape, target.shape)
        target[:rows, :columns] = own[:rows, :columns]
        return result

    def united(self, other: Patch) -> Patch:
        if not (self.pixels.size and other.pixels.size):
            return self if self.pixels.size else other
        left, top, _, _ = map(min, self.box, other.box)
        _, _, right, bottom = map(max, self.box, other.box)
        return Patch(self.within(left, top, right, bottom) | other.within(left, top, right, bottom), top, left)

    def trimmed(self) -> Patch:
        """Without its empty rows and columns at the edges."""
        rows = np.flatnonzero(self.pixels.any(axis=1)).tolist()
        columns = np.flatnonzero(self.pixels.any(axis=0)).tolist()
        if not rows:
            return Patch(np.zeros((0, 0), bool))
        pixels = self.pixels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        return Patch(pixels, self.top + rows[0], self.left + columns[0])


def encode_mask(mask: Array) -> RunLengths:
    """This is quickest for a mask whose columns are contiguous."""
    flat = mask.ravel(order="F")
    ends = np.append(np.flatnonzero(flat[1:] != flat[:-1]) + 1, len(flat))
    return {"size": list(mask.shape), "counts": _text_of(np.diff(ends, prepend=[0, 0] if flat[0] else 0))}


def encode_patch(patch: Patch, size: Size) -> RunLengths:
    """The mask of an image of this size."""
    height, width = size
    columns, rows = np.nonzero(np.diff(patch.pixels.T, axis=1, prepend=False, append=False))
    changes, counts = np.unique((columns + patch.left) * height + rows + patch.top, return_counts=True)
    # A run that ends at the foot of one column goes on if another starts at the head of the next.
    ends = np.append(changes[(counts == 1) & (changes < height * width)], height * width)
    return {"size": [height, width], "counts": _text_of(np.diff(ends, prepend=0))}


def decode_mask(encoded: RunLengths) -> Array:
    """[rows, columns] of bool."""
    runs = _runs_of(encoded["counts"])
    is_inside = np.arange(len(runs)) % 2 == 1
    return np.repeat(is_inside, runs).reshape(encoded["size"], order="F")


def decode_patch(encoded: RunLengths) -> Patch:
    """The smallest patch that holds the mask."""
    runs = _runs_of(encoded["counts"])
    height = encoded["size"][0]
    starts, stops = np.cumsum(runs[: len(runs) // 2 * 2], dtype=np.int64).reshape(-1, 2).T
    if not len(starts):
        return Patch(np.zeros((0, 0), bool))
    columns, rows = np.divmod([starts, stops - 1], height)
    top, bottom = (0, height) if (columns[0] != columns[1]).any() else (int(rows.min()), int(rows.max()) + 1)
    left = int(columns.min())
    shape = (bottom - top, int(columns.max()) + 1 - left)
    firsts, lasts = (columns - left) * shape[0] + rows - top
    ends = np.append(np.stack([firsts, lasts + 1], axis=1), shape[0] * shape[1])
    pixels = np.repeat(np.arange(len(ends)) % 2 == 1, np.diff(ends, prepend=0))
    return Patch(pixels.reshape(shape, order="F"), top, left)


def _text_of(runs: Array) -> str:
    numbers = runs.copy()
    numbers[3:] -= runs[1:-2]

    rest = numbers[:, None] >> (_BITS * np.arange(_MOST_CHARACTERS))
    continues = (rest >= _SIGN) | (rest < -_SIGN)
    is_written = np.insert(continues[:, :-1], 0, True, axis=1)
    characters = (rest & (_MORE - 1)) + _MORE * continues + _FIRST_CHARACTER
    return characters[is_written].astype(np.uint8).tobytes().decode()


def _runs_of(text: str) -> list[int]:
    runs: list[int] = []
    number = 0
    shift = 0
    for character in text.encode():
        bits = character - _FIRST_CHARACTER
        number |= (bits & (_MORE - 1)) << shift
        shift += _BITS
        if bits & _MORE:
            continue
        if bits & _SIGN:
            number -= 1 << shift
        runs.append(number + runs[-2] if len(runs) > 2 else number)
        number = 0
        shift = 0
    return runs
