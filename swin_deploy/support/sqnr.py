"""The signal-to-quantisation-noise ratio (SQNR) of an array against its reference, in dB."""

from __future__ import annotations

import math

import numpy as np

from swin_deploy.support.arrays import Array, Arrays

# Reports are JSON, which has no infinity: an exact match is +200 dB and a NaN is -200.
EXTREME_DB = 200.0
# A value this large that both sides have exactly is taken for a mask.
_MASK = 1e4
# Their copies stay in the cache.
_VALUES_AT_ONCE = 2**15


def decibels(signal: float, noise: float) -> float:
    if not (math.isfinite(signal) and math.isfinite(noise)):
        return -EXTREME_DB
    if not noise:
        return EXTREME_DB
    if not signal:
        return -EXTREME_DB
    return min(max(10 * math.log10(signal / noise), -EXTREME_DB), EXTREME_DB)


def energies(reference: Array, output: Array) -> Array:
    """[images, 2]: each image's sum of squared reference values and of squared errors."""
    if reference.shape != output.shape:
        return np.full((len(reference), 2), np.nan)
    size = reference[:1].size
    wanted, found = (side.reshape(len(side), size) for side in (reference, output))
    sums = np.zeros((len(reference), 2))
    with np.errstate(invalid="ignore", over="ignore"):
        for start in range(0, size, _VALUES_AT_ONCE):
            piece = np.s_[:, start : start + _VALUES_AT_ONCE]
            for column, values in enumerate((wanted[piece], found[piece] - wanted[piece])):
                doubles = values.astype(np.float64)
                sums[:, column] += np.einsum("ij,ij->i", doubles, doubles)
    return sums


def sqnr(reference: Array, output: Array) -> float:
    return decibels(*energies(reference, output).sum(axis=0))


def comparable(reference: Array, output: Array) -> tuple[Array, Array]:
    """An output and its reference, as floats whose SQNR means something.

    Masked places hold NaN, infinity or a huge constant, which would drown any error, so they count only where they
    differ. Integers are equal or not, and a single difference is the worst score.
    """
    if reference.shape != output.shape:
        return reference, output
    if reference.dtype.kind != "f":
        return np.ones(reference.shape), np.where(reference == output, 1, np.nan)
    if reference.min(initial=0) > -_MASK and reference.max(initial=0) < _MASK:
        return reference, output
    masked = (reference == output) & (np.abs(reference) >= _MASK)
    masked |= np.isnan(reference) & np.isnan(output)
    return np.where(masked, 0, reference), np.where(masked, 0, output)


def relative_error(reference: Arrays, first: Arrays, second: Arrays) -> float:
    """The squared distance between two results, with each output weighed by the reference's energy."""
    return float(
        sum(energies(first[name], second[name])[:, 1].sum() / np.square(y).sum() for name, y in reference.items())
    )
