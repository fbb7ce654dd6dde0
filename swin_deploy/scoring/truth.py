"""The right answers for some images, and the difference between two bundles' scores on them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.polynomial.polynomial import polyval

from swin_deploy.support.arrays import Array
from swin_deploy.tasks.figures import amount, figure_text, is_of_one_class, title_of

Measures = dict[str, float]
Interval = tuple[float, float]

_RESAMPLES = 500
# At least a quarter of the draws miss any one image, and under a seventh miss both of two.
_LEAST_DRAWS = 0.8 * _RESAMPLES
# The 97.5th percentile of Student's t, as a series in 1 / degrees of freedom. It is within 0.3% from one degree on.
_STUDENT = (1.96, 2.372, 2.823, 2.556, 1.589, 1.406)


@dataclass(frozen=True)
class Difference:
    """One measure of two bundles on the same images. `difference` is new minus old.

    `interval` is its paired 95% confidence interval, which one image cannot give.
    """

    measure: str
    new: float
    old: float
    difference: float
    interval: Interval | None

    @property
    def drop(self) -> float:
        """How much worse the new bundle is."""
        return self.difference if self.measure.endswith("_error") else -self.difference

    def exceeds(self, max_drop: float) -> bool:
        return round(self.drop, 9) > max_drop  # One image in a hundred is exactly one point.

    @property
    def is_clear(self) -> bool:
        """Whether the choice of images cannot explain it."""
        return self.interval is not None and not self.interval[0] <= 0 <= self.interval[1]

    @property
    def interval_text(self) -> str:
        return f"{self.interval[0]:+.2f} to {self.interval[1]:+.2f}" if self.interval else "unknown"

    @property
    def cells(self) -> list[str]:
        """Its row of a table."""
        sides = (amount(self.measure, side) for side in (self.new, self.old))
        return [title_of(self.measure), *sides, f"{self.difference:+.2f}", self.interval_text]

    def __str__(self) -> str:
        return (
            f"{figure_text(self.measure, self.new)} against {amount(self.measure, self.old)}, a difference of "
            f"{self.difference:+.2f} points (95% interval {self.interval_text})"
        )


class Truth(ABC):
    """The right answers for some images, which are known by their positions. `notes` say how they were read."""

    notes: list[str]

    @abstractmethod
    def compare(self, position: int, result: Any) -> Any:
        """What one image's result adds to the figures. A list of these is `compared` below."""

    @abstractmethod
    def weighing(self, compared: Sequence[Any]) -> Callable[[Array], Measures]:
        """A function from how often each image counts to the measures, with the main one first."""

    @abstractmethod
    def near_chance(self, compared: Sequence[Any]) -> float | None:
        """The main measure of answers that do not depend on the image, if these are hardly better."""

    def measures(self, compared: Sequence[Any]) -> Measures:
        return self.weighing(compared)(np.ones(len(compared), np.int64))

    def differences(self, new: Sequence[Any], old: Sequence[Any]) -> list[Difference]:
        """Of every measure that both sides have, with the main one first."""
        ours = self.measures(new)
        theirs = self.measures(old)
        intervals = self._intervals(new, old)
        return [
            Difference(name, figure, theirs[name], figure - theirs[name], intervals.get(name))
            for name, figure in ours.items()
            if name in theirs
        ]

    def _intervals(self, new: Sequence[Any], old: Sequence[Any]) -> Mapping[str, Interval]:
        """A seeded bootstrap. Each draw of the images scores both sides.

        Its own percentiles would never reach beyond the images' differences, which is far too narrow for a few images.
        So it gives only the standard error, for Student's interval.
        """
        count = len(new)
        if count < 2:
            return {}
        sides = (self.weighing(new), self.weighing(old))
        random = np.random.default_rng(0)
        drawn = defaultdict(list)
        for _ in range(_RESAMPLES):
            weights = np.bincount(random.integers(count, size=count), minlength=count)
            ours, theirs = (side(weights) for side in sides)
            for name in ours.keys() & theirs.keys():
                drawn[name].append(ours[name] - theirs[name])
        width = polyval(1 / (count - 1), _STUDENT) * math.sqrt(count / (count - 1))
        ours, theirs = (side(np.ones(count, np.int64)) for side in sides)
        intervals = {}
        for name, values in drawn.items():
            if len(values) >= _LEAST_DRAWS:  # Otherwise only one image has it.
                difference = ours[name] - theirs[name]
                radius = float(width * np.std(values))
                intervals[name] = (difference - radius, difference + radius)
        return intervals


def lost_most(differences: Sequence[Difference], most: int = 5) -> list[Difference]:
    """The classes that got worse, worst first."""
    lost = [each for each in differences if is_of_one_class(each.measure) and each.drop > 0]
    return sorted(lost, key=lambda each: -each.drop)[:most]


def distinct_names(labels: Sequence[str], count: int) -> list[str]:
    """A name for each class's own figure. Two classes may have one label, as ImageNet's cranes do."""
    names = [*labels, *map(str, range(len(labels), count))]
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name} ({index})" for index, name in enumerate(names)]
