"""Scoring one step of a path against the eager step, on the same input.

An error is measured in each window by itself, so a fault on the border weighs the same at any image size. INT8 noise
and a small fault can be equally loud, so no fixed limit tells them apart. The limit is instead what the path's own
rounding costs that window in the eager model.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from swin_deploy.parity.gate import NO_KERNELS, title
from swin_deploy.static.geometry import Windows
from swin_deploy.values.measures import decibels
from swin_deploy.values.recipes import CPU_ROUTES, Recipe, Route
from swin_deploy.values.results import StageResult
from swin_deploy.values.spec import Array

# A window may have this many times the squared error that rounding explains: 6 dB.
_MARGIN = 4.0
# The residual stream is itself rounded, a few times, which a small update cannot be blamed for.
_STREAM_ROUNDINGS = 2.0


@dataclass(frozen=True)
class Score:
    """The window of one step that is furthest below its limit, or nearest to it."""

    name: str
    half: str
    place: str
    sqnr: float
    limit: float

    def __str__(self) -> str:
        return f"{f'{self.name} {self.half}'.strip()} has {self.sqnr:.1f} dB in {self.place}"


def block_stages(
    recipe: Recipe, has_scales: bool, score: Callable[[Sequence[Route]], dict[Route, list[Score]]]
) -> list[StageResult]:
    """One stage for each path on the CPU. An engine does not show its blocks, so its graph stands for it."""
    routes = [route for route in recipe.paths if route in CPU_ROUTES]
    if recipe.calibrated and not has_scales:
        reason, scores = "this bundle does not store its scales; export it again", {}
    else:
        reason, scores = NO_KERNELS, score(routes)
    return [
        replace(
            _judge(scores[route]) if route in scores else StageResult("", "not run", reason),
            name=f"{title(recipe, route)}, each block",
            check="blocks",
            path=route,
        )
        for route in routes
    ]


def allowances(recipe: Recipe) -> tuple[float, float]:
    """The squared error that any step may have: as a share of what it adds, and as one of the stream."""
    step = float(np.finfo(np.float16 if recipe.half else np.float32).eps)
    return 10 ** (-recipe.tolerance.window / 10), (_STREAM_ROUNDINGS * step / 2) ** 2


def score_step(
    name: str,
    half: str,
    windows: Windows,
    recipe: Recipe,
    given: Tensor,
    wanted: Tensor,
    rounded: Tensor,
    actual: Tensor,
) -> Score:
    """`wanted` is the eager step's result, and `rounded` the same with the path's rounding."""
    signal, (floor, blur) = energy(wanted - given if half else wanted), allowances(recipe)
    errors = (energy(actual - wanted), energy(rounded - wanted), floor * signal + blur * energy(wanted))
    return _worst_window(name, half, windows, signal, *errors)


def energy(x: Tensor) -> Array:
    """Each token's sum of squares."""
    return np.square(torch.linalg.vector_norm(x, dim=-1).flatten().numpy(), dtype=np.float64)


def _worst_window(
    name: str, half: str, windows: Windows, signal: Array, error: Array, innocent: Array, allowed: Array
) -> Score:
    members = windows.scatter // windows.area
    signal, error, own, allowed, tokens = (
        np.bincount(members, values) for values in (signal, error, innocent, allowed, np.ones(len(members)))
    )
    # A window of few tokens may round well by chance, so each gets at least the map's mean.
    allowed = allowed + _MARGIN * np.maximum(own, innocent.mean() * tokens)
    worst = int(np.argmax(error / (allowed + np.finfo(np.float32).tiny)))  # A NaN counts as the largest.
    row, column = divmod(worst, windows.counts[1])
    place = f"window {row + 1},{column + 1} of {windows.counts[0]}x{windows.counts[1]}"
    # A block may add nothing at all, and a ratio needs something to stand on.
    level = max(signal[worst], allowed[worst])
    return Score(name, half, place, decibels(level, error[worst]), max(0.0, decibels(level, allowed[worst])))


def _judge(scores: list[Score]) -> StageResult:
    failed = [score for score in scores if score.sqnr < score.limit]
    shown = failed[0] if failed else min(scores, key=lambda score: score.sqnr - score.limit)
    faulty = tuple(dict.fromkeys(score.name for score in failed))
    detail = f"{shown}, {'below' if failed else 'limit'} {shown.limit:.1f}"
    if faulty[1:]:
        detail += f"; also {', '.join(faulty[1:4])}{' and more' * (len(faulty) > 4)}"
    worst = {score.name: min(other.sqnr for other in scores if other.name == score.name) for score in scores}
    return StageResult(
        "", "failed" if failed else "passed", detail, shown.sqnr, shown.limit, outputs=worst, faulty=faulty
    )
