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

from swin_deploy.bundle.parity_report import StageResult
from swin_deploy.bundle.recipes import CPU_ROUTES, Recipe, Route
from swin_deploy.making.parity.routes import NO_KERNELS, title
from swin_deploy.making.parts.base import Step
from swin_deploy.making.swin.windows import Windows
from swin_deploy.support.arrays import Array
from swin_deploy.support.sqnr import decibels

# A window may have this many times the squared error that rounding explains: 6 dB.
_MARGIN = 4.0
# The residual stream is itself rounded, which a small update cannot be blamed for. As shares of its energy: in FP16,
# the most that one rounding can cost, which is five times the usual; in float32, room for the kernels' order of sums.
_FP16_STREAM_NOISE = float(np.finfo(np.float16).eps / 2) ** 2
_FP32_STREAM_NOISE = float(np.finfo(np.float32).eps) ** 2
# A step that adds less than this above that noise could be quite wrong, and still pass.
_FAINTEST_DB = 10.0


@dataclass(frozen=True)
class Score:
    """The window of one step that is furthest below its limit, or nearest to it.

    `too_faint` means that the step adds so little to the residual stream that passing says nothing.
    """

    name: str
    step: str
    place: str
    sqnr: float
    limit: float
    too_faint: bool = False

    def __str__(self) -> str:
        return f"{f'{self.name} {self.step}'.strip()} has {self.sqnr:.1f} dB in {self.place}"


def block_stages(
    recipe: Recipe, obstacle: str | None, score: Callable[[Sequence[Route]], dict[Route, list[Score]]]
) -> list[StageResult]:
    """One stage for each path on the CPU, unless there is an `obstacle`. An engine's graph stands for the engine."""
    routes = [route for route in recipe.paths if route in CPU_ROUTES]
    scores = {} if obstacle else score(routes)
    stages = []
    for route in routes:
        stage = judge_scores(scores[route]) if route in scores else StageResult("", "not run", obstacle or NO_KERNELS)
        stages.append(replace(stage, name=f"{title(recipe, route)}, each block", check="blocks", path=route))
        if faint := list(dict.fromkeys(score.name for score in scores.get(route, ()) if score.too_faint)):
            reason = "the rounding of the residual stream is nearly as large as what they add, and would hide a fault"
            name = f"{title(recipe, route)}, {_some_of(faint)}"
            stages.append(StageResult(name, "not run", reason, check="blocks", path=route))
    return stages


def output_limit(recipe: Recipe) -> float:
    """The limit in dB for the nodes around the parts."""
    return -10 * float(np.log10(sum(_allowances(recipe))))


def _allowances(recipe: Recipe) -> tuple[float, float]:
    """The squared error that any step may have: as a share of what it adds, and as one of the stream."""
    return 10 ** (-recipe.tolerance.window / 10), _FP16_STREAM_NOISE if recipe.half else _FP32_STREAM_NOISE


def score_step(
    name: str,
    step: Step,
    windows: Windows,
    recipe: Recipe,
    given: Tensor,
    wanted: Tensor,
    rounded: Tensor,
    actual: Tensor,
) -> Score:
    """`wanted` is the eager step's result, and `rounded` the same with the path's rounding."""
    signal = energy(wanted - given if step.residual else wanted)
    of_update, of_stream = _allowances(recipe)
    stream_noise = of_stream * energy(wanted)
    if recipe.half:
        # Two roundings can cost four times that. They average out over many channels, but not in one that dominates.
        stream_noise += 3 * of_stream * energy(wanted.abs().topk(min(2, wanted.shape[-1])).values)
    allowed = of_update * signal + stream_noise
    label = step.name if step.residual else ""
    score = _worst_window(name, label, windows, signal, energy(actual - wanted), energy(rounded - wanted), allowed)
    return replace(score, too_faint=decibels(signal.sum(), stream_noise.sum()) < _FAINTEST_DB)


def energy(x: Tensor) -> Array:
    """Each token's sum of squares."""
    return np.square(torch.linalg.vector_norm(x, dim=-1).flatten().numpy(), dtype=np.float64)


def _worst_window(
    name: str, step: str, windows: Windows, signal: Array, error: Array, rounding: Array, allowed: Array
) -> Score:
    """The arrays have each token's energy: of the update, the error, rounding's error, and the error always allowed."""
    members = windows.scatter // windows.area
    signal, error, own, allowed, tokens = (
        np.bincount(members, values) for values in (signal, error, rounding, allowed, np.ones(len(members)))
    )
    # A window of few tokens may round well by chance, so each gets at least the map's mean.
    allowed = allowed + _MARGIN * np.maximum(own, rounding.mean() * tokens)
    worst = int(np.argmax(error / (allowed + np.finfo(np.float32).tiny)))  # A NaN counts as the largest.
    row, column = divmod(worst, windows.counts[1])
    place = f"window {row + 1},{column + 1} of {windows.counts[0]}x{windows.counts[1]}"
    # A block may add nothing at all, and a ratio needs something to stand on.
    level = max(signal[worst], allowed[worst])
    return Score(name, step, place, decibels(level, error[worst]), max(0.0, decibels(level, allowed[worst])))


def _some_of(names: Sequence[str]) -> str:
    shown = ", ".join(names[:3])
    return f"{shown} and {len(names) - 3} more" if names[3:] else shown


def judge_scores(scores: list[Score]) -> StageResult:
    failed = [score for score in scores if score.sqnr < score.limit]
    shown = failed[0] if failed else min(scores, key=lambda score: (score.too_faint, score.sqnr - score.limit))
    faulty = tuple(dict.fromkeys(score.name for score in failed))
    detail = f"{shown}, {'below' if failed else 'limit'} {shown.limit:.1f}"
    if faulty[1:]:
        detail += f"; also {_some_of(faulty[1:])}"
    worst: dict[str, float] = {}
    for score in scores:
        worst[score.name] = min(score.sqnr, worst.get(score.name, score.sqnr))
    return StageResult(
        "", "failed" if failed else "passed", detail, shown.sqnr, shown.limit, outputs=worst, faulty=faulty
    )
