"""The numbers behind the report's charts. Positions are percent of the plot area; page.html draws them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_BINS = 120


@dataclass(frozen=True)
class Axis:
    """A chart's axis. Its ticks are round numbers, from zero or below to above the largest value."""

    ticks: list[float]

    @classmethod
    def covering(cls, values: Sequence[float]) -> Axis:
        """An axis for these values, whose step is 1, 2 or 5 times a power of ten."""
        low = min(*values, 0)
        high = max(*values, 1e-3) * 1.1
        unit = 10 ** math.floor(math.log10((high - low) / 5))
        step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 7)
        return cls([step * index for index in range(math.floor(low / step), math.ceil(high / step) + 1)])

    def place(self, value: float) -> float:
        """A value's position, in percent of the axis's length."""
        return round(100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 2)


def tradeoff(points: Sequence[tuple[str, float, float]]) -> dict[str, Any] | None:
    """The scatter plot of speed against accuracy. Each point is (name, milliseconds for each image, SQNR in dB)."""
    if not points:
        return None
    _, milliseconds, decibels = zip(*points, strict=True)
    return {"x": Axis.covering(milliseconds), "y": Axis.covering(decibels), "points": points}


def distributions(series: Sequence[tuple[str, Sequence[float]]]) -> dict[str, Any] | None:
    """A latency histogram for each contender, as (left, height) bars on one axis. The last bar holds the outliers."""
    if not series:
        return None
    axis = Axis.covering([float(np.percentile(samples, 95)) for _, samples in series])
    rows = []
    for name, samples in series:
        counts, edges = np.histogram(np.minimum(samples, axis.ticks[-1]), _BINS, (0, axis.ticks[-1]))
        bars = [(axis.place(edge), round(100 * n / counts.max())) for edge, n in zip(edges, counts, strict=False) if n]
        rows.append((name, len(samples), bars))
    return {"x": axis, "rows": rows, "bar_width": 100 / _BINS}
