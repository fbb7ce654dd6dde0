"""Choosing a layer's smoothing, and the range that its 256 steps cover."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from swin_deploy.bundle.builds import RangeMethod
from swin_deploy.calibration.scales import half_exact
from swin_deploy.calibration.statistics import Histogram
from swin_deploy.support.arrays import Array

_SMOOTHING_STRENGTH = 0.65
_PERCENTILE = 99.99
_ENTROPY_BINS = 2048


def smoothing_for(magnitude: Array, weight: Array) -> Array:
    """Move part of each channel's range into the weights, whose per-output scales have room to spare.

    Floors at a share of the median keep a channel that the images barely excited from being blown up.
    """
    activations, weights = (np.maximum(v, 0.25 * np.median(v) + 1e-12) for v in (magnitude, np.abs(weight).max(axis=0)))
    factors = activations**_SMOOTHING_STRENGTH / weights ** (1 - _SMOOTHING_STRENGTH)
    return (factors / np.median(factors)).astype(np.float16).clip(2.0**-7, 2.0**7).astype(np.float32)


def choose_range(histogram: Histogram, method: RangeMethod, one_sided: bool) -> tuple[float, int]:
    """The scale and the shift. A `one_sided` input, such as GELU's output, is clipped only at the top."""
    peak = max(-histogram.low, histogram.high, 1e-12)

    def grid(limit: float) -> tuple[float, int]:
        if not one_sided:
            return half_exact(limit / 127), 0
        scale = half_exact((limit - histogram.low) / 254)
        return scale, 128 - math.ceil(-histogram.low / scale)

    if method == "max":
        return grid(peak)
    if method == "search":
        return _least_error(histogram, peak, grid)
    magnitudes, edges = np.histogram(np.abs(histogram.centres), _ENTROPY_BINS, (0, peak), weights=histogram.mass)
    if method == "percentile":
        return grid(edges[1 + np.searchsorted(np.cumsum(magnitudes), magnitudes.sum() * _PERCENTILE / 100)])
    return grid(edges[_least_divergence(magnitudes, 255 if one_sided else 128)])


def _least_error(histogram: Histogram, peak: float, grid: Callable[[float], tuple[float, int]]) -> tuple[float, int]:
    """The histogram is weighted by squared gradients, so this minimises the error at the model's outputs."""
    values = histogram.centres

    def error(choice: tuple[float, int]) -> float:
        scale, shift = choice
        rounded = np.rint(values / scale).clip(shift - 128, shift + 127) * scale
        return float(histogram.mass @ np.square(rounded - values))

    return min(map(grid, peak * np.geomspace(1, 0.05, 80)), key=error)


def _least_divergence(counts: Array, levels: int) -> int:
    """How many bins to keep so that the quantised distribution is closest to the clipped one, by KL."""
    counts = counts.copy()
    counts[0] = counts[1]  # Exact zeros, such as padding, quantise without loss at any scale.

    def divergence(kept: int) -> float:
        clipped = counts[:kept].copy()
        clipped[-1] += counts[kept:].sum()
        level = np.arange(kept) * levels // kept
        used = clipped > 0
        spread = np.bincount(level, counts[:kept]) / np.maximum(np.bincount(level, used), 1)
        p = clipped[used]
        q = np.maximum(spread[level][used], 1e-9)
        return float(np.sum(p / p.sum() * np.log(p / p.sum() / (q / q.sum()))))

    return min(range(len(counts), levels - 1, -16), key=divergence)
