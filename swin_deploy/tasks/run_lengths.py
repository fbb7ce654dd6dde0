"""COCO's run-length form of a mask.

The pixels are read column by column. The lengths of the runs alternate between outside and inside, starting outside.
From the fourth on, each is stored as its difference from the one two before. A number is written five bits at a time,
lowest first, as characters from "0" on; a sixth bit says that more follow, and the last bit written is the sign.
"""

from __future__ import annotations

from typing import TypedDict

import numpy as np

from swin_deploy.support.arrays import Array

_FIRST_CHARACTER = ord("0")
_BITS = 5
_MORE = 1 << _BITS
_SIGN = 1 << (_BITS - 1)
_MOST_CHARACTERS = 7


class RunLengths(TypedDict):
    """`size` is [height, width]."""

    size: list[int]
    counts: str


def encode_mask(mask: Array) -> RunLengths:
    """This is quickest for a mask whose columns are contiguous."""
    flat = mask.ravel(order="F")
    ends = np.append(np.flatnonzero(flat[1:] != flat[:-1]) + 1, len(flat))
    runs = np.diff(ends, prepend=[0, 0] if flat[0] else 0)
    numbers = runs.copy()
    numbers[3:] -= runs[1:-2]

    rest = numbers[:, None] >> (_BITS * np.arange(_MOST_CHARACTERS))
    continues = (rest >= _SIGN) | (rest < -_SIGN)
    is_written = np.insert(continues[:, :-1], 0, True, axis=1)
    characters = (rest & (_MORE - 1)) + _MORE * continues + _FIRST_CHARACTER
    return {"size": list(mask.shape), "counts": characters[is_written].astype(np.uint8).tobytes().decode()}


def decode_mask(encoded: RunLengths) -> Array:
    """[rows, columns] of bool."""
    runs: list[int] = []
    number = 0
    shift = 0
    for character in encoded["counts"].encode():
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
    is_inside = np.arange(len(runs)) % 2 == 1
    return np.repeat(is_inside, runs).reshape(encoded["size"], order="F")
