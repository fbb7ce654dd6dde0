"""Pixels that nobody is meant to see: those with no data, and those under transparency."""

from __future__ import annotations

import math

import numpy as np

from swin_deploy.support.arrays import Array

# How many pixels far the visible colours spread. Models that make pictures draw on little beyond that.
_REACH = 16
_BEFORE = slice(None, -1)
_AFTER = slice(1, None)
# For each of the four directions, the pixels that take a colour and their neighbours that give it.
_NEIGHBOURS = [
    ((slice(None), _AFTER), (slice(None), _BEFORE)),
    ((slice(None), _BEFORE), (slice(None), _AFTER)),
    ((_AFTER, slice(None)), (_BEFORE, slice(None))),
    ((_BEFORE, slice(None)), (_AFTER, slice(None))),
]


def missing_pixels(bands: Array, no_data: float) -> Array:
    """[rows, columns] of bool: where every band has the no-data value, or any is NaN."""
    missing = np.zeros(bands.shape[:2], bool)
    if not math.isnan(no_data):
        with np.errstate(over="ignore"):
            missing = (bands == no_data).all(axis=2)
    return missing | np.isnan(bands).any(axis=2) if bands.dtype.kind == "f" else missing


def cover_hidden(colours: Array, hidden: Array) -> None:
    """Give hidden pixels the nearest visible colour, in place, so that a model finds no edge to smear there."""
    known = ~hidden
    colours[hidden] = 0
    for _ in range(_REACH):
        for takers, givers in _NEIGHBOURS:
            taken = np.divmod(np.flatnonzero(known[givers] > known[takers]), max(known[takers].shape[1], 1))
            colours[takers][taken] = colours[givers][taken]
            known[takers][taken] = True
