"""Pixels that nobody is meant to see: those with no data, and those under transparency."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from swin_deploy.support.arrays import Array

# How many pixels far the visible colours spread. Models that make pictures draw on little beyond that.
_REACH = 16
# The no-data value of floats is often their lowest, and files state that to any number of digits.
_NEAR_LARGEST_FLOAT = 3.4e38
_BEFORE = slice(None, -1)
_AFTER = slice(1, None)
# For each of the four directions, the pixels that take a colour and their neighbours that give it.
_NEIGHBOURS = [
    ((slice(None), _AFTER), (slice(None), _BEFORE)),
    ((slice(None), _BEFORE), (slice(None), _AFTER)),
    ((_AFTER, slice(None)), (_BEFORE, slice(None))),
    ((_BEFORE, slice(None)), (_AFTER, slice(None))),
]


def no_data_of(text: str, dtype: np.dtype[Any]) -> float | None:
    """The no-data value that a file states, if pixels of this type can have it."""
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        return None
    if dtype.kind in "ui" and not (value.is_integer() and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max):
        return None
    return value


def missing_pixels(bands: Array, no_data: float) -> Array:
    """[rows, columns] of bool: where a band has the no-data value, or is NaN.

    Zero, and any value of a byte, is also an ordinary level of one band. So there every band must have it.
    """
    missing: Any = np.zeros(bands.shape[:2], bool)
    if abs(no_data) > _NEAR_LARGEST_FLOAT:
        missing = (np.abs(bands) > _NEAR_LARGEST_FLOAT).any(axis=2)
    elif not math.isnan(no_data):
        matches = bands == (no_data if bands.dtype.kind == "f" else int(no_data))
        missing = matches.all(axis=2) if bands.dtype == np.uint8 or not no_data else matches.any(axis=2)
    return missing | np.isnan(bands).any(axis=2) if bands.dtype.kind == "f" else missing


def cover_hidden(colours: Array, hidden: Array) -> None:
    """Give hidden pixels the nearest visible colour, in place, so that a model finds no edge there.

    Those that are far from any get the mean of the visible ones.
    """
    known = ~hidden
    if not known.any():
        colours[:] = 0
        return
    for band in np.moveaxis(colours, -1, 0):
        band[hidden] = band[known].mean(dtype=np.float64)
    for _ in range(_REACH):
        if known.all():
            break
        for takers, givers in _NEIGHBOURS:
            taken = np.divmod(np.flatnonzero(known[givers] > known[takers]), max(known[takers].shape[1], 1))
            colours[takers][taken] = colours[givers][taken]
            known[takers][taken] = True
