"""The gate's stage of blocks: every half block of a shipped path against the eager one, on the same input.

An error is measured in each window by itself, so a fault on the border weighs the same at any image size. INT8 noise
and a small fault can be equally loud, so no fixed limit tells them apart. The limit is instead what the path's own
rounding costs that window in the eager model.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.store import MODEL, Bundle
from swin_deploy.calibration.scales import LayerScales
from swin_deploy.eager.plain import PlainSwin
from swin_deploy.images.feed import Feed
from swin_deploy.kernels import DOMAIN
from swin_deploy.parity.gate import NO_KERNELS, title
from swin_deploy.parity.probes import add_probes, free_batch, serialised
from swin_deploy.parity.rounding import Rounding
from swin_deploy.runners.onnxruntime import OnnxRuntimeRunner
from swin_deploy.static.geometry import Windows, plan_windows
from swin_deploy.values.checkpoint import Checkpoint
from swin_deploy.values.measures import decibels
from swin_deploy.values.options import Batch
from swin_deploy.values.recipes import Route
from swin_deploy.values.results import StageResult
from swin_deploy.values.sizes import size_text
from swin_deploy.values.spec import Array, Arrays, Size, block_name

# A window may have this many times the squared error that rounding explains: 6 dB.
_MARGIN = 4.0
# The residual stream is itself rounded, a few times, which a small update cannot be blamed for.
_STREAM_ROUNDINGS = 2.0


@dataclass(frozen=True)
class _Score:
    """The window of one step that is furthest below its limit, or nearest to it."""

    name: str
    half: str
    place: str
    sqnr: float
    limit: float

    def __str__(self) -> str:
        return f"{f'{self.name} {self.half}'.strip()} has {self.sqnr:.1f} dB in {self.place}"


@dataclass
class _Trace:
    """What one path computed for the image, and how far it has been judged."""

    tensors: Arrays
    kernels: str | None
    stream: Tensor
    scores: list[_Score]


def check_windows(bundle: Bundle, checkpoint: Checkpoint, scales: dict[str, LayerScales] | None) -> list[StageResult]:
    """One stage for each path on the CPU. An engine does not show its blocks, so its graph stands for it.

    `scales` are those of the calibrated layers, or None if the bundle stores none.
    """
    recipe = bundle.manifest.recipe
    routes = [route for route in recipe.paths if route in ("graph", "kernels")]
    if recipe.calibrated and scales is None:
        reason, scores = "this bundle does not store its scales; export it again", {}
    else:
        reason, scores = NO_KERNELS, _score(bundle, checkpoint, Rounding(checkpoint, recipe, scales or {}), routes)
    return [
        replace(
            _judge(scores[route]) if route in scores else StageResult("", "not run", reason),
            name=f"{title(recipe, route)}, each block",
            check="blocks",
            path=route,
        )
        for route in routes
    ]


def _score(
    bundle: Bundle, checkpoint: Checkpoint, rounding: Rounding, routes: Sequence[Route]
) -> dict[Route, list[_Score]]:
    manifest, signature = bundle.manifest, bundle.manifest.signature
    model = ir.load(bundle.path / MODEL)
    steps = PlainSwin(checkpoint.spec, checkpoint.weights, False).half_steps()
    values = _step_values(model.graph, [(name, half) for name, half, _, _ in steps])
    add_probes(model, values)
    free_batch(model)
    # The image is synthetic even where there are real ones, since a blank border would hide a dropped mask.
    # It comes second in its batch, which is where a wrong stride between images would show.
    rows = min(signature.batch.max, 2)
    signature = replace(signature, batch=Batch(rows, rows, rows))
    # The corners of a range that are larger than OPT cost most, and are left to the stage of outputs.
    large = [
        size
        for size in (signature.sizes.corners if signature.sizes else ())
        if math.prod(size) > math.prod(signature.size)
    ]
    sizes = [size for size in signature.trials or [signature.size] if size not in large]
    probed, scores = serialised(model), dict[Route, list[_Score]]()
    with ExitStack() as stack:
        runners = {
            route: stack.enter_context(
                OnnxRuntimeRunner(bundle.taking(signature), model=probed, kernels=route == "kernels", spin=False)
            )
            for route in routes
        }
        runners = {route: runner for route, runner in runners.items() if route == "graph" or runner.kernels}
        del probed
        for size in sizes:
            images, traces = next(Feed.of(None, signature.at(size), manifest.preprocessing).batches("Blocks")), {}
            for route, runner in runners.items():
                tensors = {name: y[-1:].copy() for name, y in runner.run(images.graph_input).items()}
                traces[route] = _Trace(tensors, runner.kernels, torch.from_numpy(images.eager_input[-1:]), [])
                if size == sizes[-1]:
                    runner.close()
            _follow(list(traces.values()), values, manifest, checkpoint, rounding, size)
            at = f" at {size_text(size)}" if signature.sizes else ""
            for route, trace in traces.items():
                scores.setdefault(route, []).extend(replace(score, place=score.place + at) for score in trace.scores)
    return scores


@torch.inference_mode()
def _follow(
    traces: list[_Trace],
    values: list[ir.Value],
    manifest: Manifest,
    checkpoint: Checkpoint,
    rounding: Rounding,
    size: Size,
) -> None:
    """Score every step of what each path computed for one image."""
    spec = checkpoint.spec
    exact, rounded = (PlainSwin(spec, checkpoint.weights, "logits" in manifest.signature.outputs) for _ in range(2))
    rounding.prepare(rounded)
    steps, plans = exact.half_steps(), plan_windows(spec, size)
    shifted = {block_name(i, j) for i, stage in enumerate(spec.stages) for j in range(1, stage.depth, 2)}
    ends = {block_name(i, stage.depth - 1): i for i, stage in enumerate(spec.stages)}
    floor = 10 ** (-manifest.recipe.tolerance.window / 10)
    blur = (_STREAM_ROUNDINGS * float(np.finfo(np.float16 if manifest.half else np.float32).eps) / 2) ** 2
    for (name, half, stage, step), (*_, rounded_step), value in zip(steps, rounded.half_steps(), values, strict=True):
        producer = value.producer()
        for trace in traces:
            wanted = step(trace.stream)
            signal = _energy(wanted - trace.stream if half else wanted)
            innocent = 0 * signal
            linear = rounding.linear(trace.kernels if producer and producer.domain == DOMAIN else None)
            if linear:
                rounded.linear = linear
                innocent = _energy(rounded_step(trace.stream).sub_(wanted))
            trace.stream = torch.from_numpy(trace.tensors.pop(f"probe/{value.name}")).reshape(wanted.shape)
            allowed = floor * signal + blur * _energy(wanted)
            energies = (signal, _energy(trace.stream - wanted), innocent, allowed)
            trace.scores.append(_worst_window(name, half, plans[stage][name in shifted], *energies))
            if half == "MLP" and name in ends:
                for output, y in exact.stage_outputs(ends[name], trace.stream).items():
                    signal, error = (_energy(t).sum() for t in (y, torch.from_numpy(trace.tensors[output]) - y))
                    if output == "logits":  # A lone logit may be near zero by chance, so take their usual size.
                        anything = torch.randn(16, 1, 1, wanted.shape[-1], generator=torch.Generator().manual_seed(0))
                        signal = max(signal, _energy(exact.stage_outputs(ends[name], anything)[output]).mean())
                    limit = -10 * float(np.log10(floor + blur))
                    trace.scores.append(_Score(output, "output", "all", decibels(signal, error), limit))


def _step_values(graph: ir.Graph, steps: list[tuple[str, str]]) -> list[ir.Value]:
    """Each step's result. That of an attention has no name, and is the residual sum that reads the step before."""
    named = {value.name: value for node in graph for value in node.outputs}
    values: list[ir.Value] = []
    for name, half in steps:
        if half != "attention":
            values.append(named[name])
            continue
        readers = list(values[-1].consumers())
        readers += [node for cast in readers if cast.op_type == "Cast" for node in cast.outputs[0].consumers()]
        values.append(next(node for node in readers if node.op_type == "Add" or node.domain == DOMAIN).outputs[0])
    return values


def _energy(x: Tensor) -> Array:
    """Each token's sum of squares."""
    return np.square(torch.linalg.vector_norm(x, dim=-1).flatten().numpy(), dtype=np.float64)


def _worst_window(
    name: str, half: str, windows: Windows, signal: Array, error: Array, innocent: Array, allowed: Array
) -> _Score:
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
    return _Score(name, half, place, decibels(level, error[worst]), max(0.0, decibels(level, allowed[worst])))


def _judge(scores: list[_Score]) -> StageResult:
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
