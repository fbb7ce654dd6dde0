"""One recorded call of a submodule, and how closely a part reproduces it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from torch import Tensor, nn

from swin_deploy.making.parts.base import Part
from swin_deploy.making.parts.from_module.sites import Site, as_map
from swin_deploy.support.arrays import Size
from swin_deploy.support.sqnr import decibels

# In dB of what the part adds. Rounding alone gives about 120, so no search goes on past `EXACT_DB`.
ACCEPTED_DB = 80.0
EXACT_DB = 110.0
# The sum with the residual stream is rounded too, which a small update cannot be blamed for.
_STREAM_NOISE = 1e-13

_Part = TypeVar("_Part", bound=Part)


@dataclass(frozen=True)
class Stress:
    """A change that drives a submodule far outside its usual values, for one call.

    `parameters` pairs some of its parameters with the values that they then hold.
    """

    description: str
    input_factor: float = 1.0
    parameters: list[tuple[Tensor, Tensor]] = field(default_factory=list)


@dataclass(frozen=True)
class Record:
    """A submodule's input `x` and result `y`, read in the layouts of a site. `repeat` calls it on another input."""

    module: nn.Module
    site: Site
    grid: Size
    x: Tensor
    y: Tensor
    repeat: Callable[[Tensor], Tensor]
    is_first_part: bool

    def score(self, part: Part) -> float:
        """The SQNR of the part on the first image."""
        x = as_map(self.x[:1], self.site.takes, self.grid)
        try:
            ours = part.compute(x)
        except (RuntimeError, IndexError):  # These rules do not even fit the tensors.
            return -math.inf
        _, rows, columns, width = ours.shape
        shapes = {"tokens": (rows * columns, width), "map": (rows, columns, width), "planes": (width, rows, columns)}
        if self.y.shape != (len(self.x), *shapes[self.site.gives]):
            return -math.inf
        y = as_map(self.y[:1], self.site.gives, (rows, columns))
        update = y - x if all(step.residual for step in part.steps) else y
        least_signal = _energy(y) * _STREAM_NOISE * 10 ** (ACCEPTED_DB / 10)
        return decibels(max(_energy(update), least_signal), _energy(ours - y))

    def best(self, candidates: Iterable[_Part]) -> _Part:
        """The candidate with the highest score, or the first that is exact."""
        scored = []
        for part in candidates:
            score = self.score(part)
            if score >= EXACT_DB:
                return part
            scored.append((score, part))
        return max(scored, key=lambda pair: pair[0])[1]

    def under(self, stress: Stress, part: _Part) -> tuple[Record, _Part]:
        """The same call under a stress, and the part with the weights that the submodule then has."""
        originals = [parameter.data for parameter, _ in stress.parameters]
        x = self.x * stress.input_factor
        try:
            for parameter, value in stress.parameters:
                parameter.data = value
            y = self.repeat(x)
            reread = part.from_module(part.name, self.module) if stress.parameters else part
        finally:
            for (parameter, _), original in zip(stress.parameters, originals, strict=True):
                parameter.data = original
        assert reread is not None
        return replace(self, x=x, y=y), replace(part, weights=reread.weights)


def _energy(x: Tensor) -> float:
    return float(x.double().square().sum())
