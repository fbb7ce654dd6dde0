"""Scoring one part of a graph against the same part in PyTorch, on the same inputs.

An error is measured in each window by itself, so a fault on the border weighs the same at any image size. INT8 noise
and a small fault can be equally loud, so no fixed limit tells them apart. The limit is instead what the route's own
rounding costs that window in the eager model.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from swin_deploy.bundle.parity_report import StageResult
from swin_deploy.bundle.recipes import Recipe
from swin_deploy.calibration.rounding import BundleRounding
from swin_deploy.making.parity.routes import NO_KERNELS
from swin_deploy.making.parts.base import EXACT, Part
from swin_deploy.serving.runners.routes import Route, cpu_routes
from swin_deploy.support.arrays import Array, Size
from swin_deploy.support.names import some_of
from swin_deploy.support.sqnr import decibels

# A window may have this many times the squared error that rounding explains: 6 dB.
_MARGIN = 4.0
# The residual stream is itself rounded, which a small update cannot be blamed for. As shares of its energy: in FP16,
# the most that one rounding can cost, which is five times the usual; in float32, room for the kernels' order of sums.
_FP16_STREAM_NOISE = float(np.finfo(np.float16).eps / 2) ** 2
_FP32_STREAM_NOISE = float(np.finfo(np.float32).eps) ** 2
# What FP16 operands and an FP16 result may add to a channel, as a share of its energy.
_FP16_NOISE = 1e-5
# A part that adds less than this above that noise could be quite wrong, and still pass.
_FAINTEST_DB = 10.0


@dataclass(frozen=True)
class Score:
    """The window of one part that is furthest below its limit, or nearest to it.

    `too_faint` means that the part adds so little to the residual stream that passing says nothing.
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
    """One stage for each route on the CPU, unless there is an `obstacle`. An engine's graph stands for the engine."""
    routes = cpu_routes(recipe)
    scores = {} if obstacle else score(routes)
    stages = []
    for route in routes:
        stage = _judged(scores[route]) if route in scores else StageResult("", "not run", obstacle or NO_KERNELS)
        stages.append(replace(stage, name=f"{route.title(recipe)}, each block", check="blocks", path=route.name))
        if faint := list(dict.fromkeys(score.name for score in scores.get(route, ()) if score.too_faint)):
            reason = "the rounding of the residual stream is nearly as large as what they add, and would hide a fault"
            name = f"{route.title(recipe)}, {some_of(faint)}"
            stages.append(StageResult(name, "not run", reason, check="blocks", path=route.name))
    return stages


def output_limit(recipe: Recipe) -> float:
    """The limit in dB for the nodes around the parts."""
    return -10 * float(np.log10(sum(_allowances(recipe))))


def _allowances(recipe: Recipe) -> tuple[float, float]:
    """The squared error that any part may have: as a share of what it adds, and as one of the stream."""
    return 10 ** (-recipe.tolerance.window / 10), _FP16_STREAM_NOISE if recipe.half else _FP32_STREAM_NOISE


@dataclass(frozen=True)
class Scorer:
    """Scores the parts of one graph on one route. `fused` names the results of the nodes that run in `kernels`."""

    recipe: Recipe
    rounding: BundleRounding
    fused: Container[str] = ()
    kernels: str | None = None

    def score(self, part: Part, inputs: dict[str, Tensor], result: str, actual: Tensor) -> Score:
        """`actual` is what the graph gave for these inputs, under the name `result`."""
        if part.channel_axis is not None:  # What is clipped could be large enough to hide a fault.
            inputs = {"x": self.rounding.clipped(inputs["x"], part.name)}
        wanted = rounded = part.compute(inputs, EXACT)
        if actual.shape != wanted.shape:
            return Score(part.name, "", "its shape", -200, 0)
        if not self.rounding.is_exact(part.layer_names):
            rounded = part.compute(inputs, self.rounding.of_part(part, self.kernels if result in self.fused else None))
        if part.channel_axis is not None:
            return _worst_channel(part, wanted, rounded, actual)
        wanted, rounded, actual = (part.judged(each, inputs) for each in (wanted, rounded, actual))
        given = part.residual(inputs)
        tensors = [wanted if given is None else wanted - given, wanted, rounded, actual]
        if not wanted.sum().isfinite():  # A mask's infinities must be in the same places, and then count for nothing.
            masked = (wanted == actual) & wanted.isinf() | wanted.isnan() & actual.isnan()
            tensors = [tensor.masked_fill(masked, 0) for tensor in tensors]
        return self._in_windows(part, *map(_as_map, tensors))

    def _in_windows(self, part: Part, update: Tensor, wanted: Tensor, rounded: Tensor, actual: Tensor) -> Score:
        signal = _energy(update)
        of_update, of_stream = _allowances(self.recipe)
        stream_noise = of_stream * _energy(wanted)
        if self.recipe.half:
            # Two roundings can cost four times that. They average out over many channels, but not in a dominant one.
            stream_noise += 3 * of_stream * _energy(wanted.abs().topk(min(2, wanted.shape[-1])).values)
        allowed = of_update * signal + stream_noise
        score = _worst_window(
            part, wanted.shape[1:3], signal, _energy(actual - wanted), _energy(rounded - wanted), allowed
        )
        return replace(score, too_faint=decibels(signal.sum(), stream_noise.sum()) < _FAINTEST_DB)


def _as_map(x: Tensor) -> Tensor:
    """One map of [1, rows, columns, channels] with all of a tensor's values. A batch's maps lie one below another."""
    columns = x.shape[-2] if x.ndim in (4, 5) else 1
    return x.reshape(1, -1, columns, x.shape[-1])


def _worst_channel(part: Part, wanted: Tensor, rounded: Tensor, actual: Tensor) -> Score:
    """Calibrated rounding is known exactly. A channel may be as far from that as rounding is from no rounding."""

    def by_channel(y: Tensor) -> Array:
        return _energy(y.movedim(part.channel_axis or 0, 0).flatten(1))

    signal, error, rounding = map(by_channel, (wanted, actual - rounded, rounded - wanted))
    # A channel of few values may round well by chance, so each gets at least the mean.
    allowed = np.maximum(rounding, rounding.mean()) + _FP16_NOISE * signal + np.finfo(np.float32).tiny
    worst = int(np.argmax(error / allowed))
    level = max(signal[worst], allowed[worst])
    return Score(part.name, "", f"channel {worst}", decibels(level, error[worst]), decibels(level, allowed[worst]))


def _energy(x: Tensor) -> Array:
    """Each token's sum of squares."""
    values = x.numpy()
    return np.einsum("...i,...i", values, values).astype(np.float64).ravel()


def _worst_window(part: Part, grid: Size, signal: Array, error: Array, rounding: Array, allowed: Array) -> Score:
    """The arrays have each token's energy: of the update, the error, rounding's error, and the error always allowed."""
    windows = part.checked_windows(tuple(grid))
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
    return Score(part.name, part.step, place, decibels(level, error[worst]), max(0.0, decibels(level, allowed[worst])))


def _judged(scores: list[Score]) -> StageResult:
    failed = [score for score in scores if score.sqnr < score.limit]
    shown = failed[0] if failed else min(scores, key=lambda score: (score.too_faint, score.sqnr - score.limit))
    faulty = tuple(dict.fromkeys(score.name for score in failed))
    detail = f"{shown}, {'below' if failed else 'limit'} {shown.limit:.1f}"
    if faulty[1:]:
        detail += f"; also {some_of(faulty[1:])}"
    worst: dict[str, float] = {}
    for score in scores:
        worst[score.name] = min(score.sqnr, worst.get(score.name, score.sqnr))
    return StageResult(
        "", "failed" if failed else "passed", detail, shown.sqnr, shown.limit, outputs=worst, faulty=faulty
    )
