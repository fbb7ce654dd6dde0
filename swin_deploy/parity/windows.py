"""The gate's stage of blocks for a bare Swin: every half block of a shipped path against the eager one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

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
from swin_deploy.parity.probes import add_probes, free_batch, serialised
from swin_deploy.parity.rounding import Rounding
from swin_deploy.parity.scoring import Score, allowances, block_stages, energy, score_step
from swin_deploy.runners.onnxruntime import OnnxRuntimeRunner
from swin_deploy.static.geometry import plan_windows
from swin_deploy.values.checkpoint import Checkpoint
from swin_deploy.values.measures import decibels
from swin_deploy.values.options import Batch
from swin_deploy.values.recipes import Route
from swin_deploy.values.results import StageResult
from swin_deploy.values.signature import Signature
from swin_deploy.values.sizes import size_text
from swin_deploy.values.spec import Arrays, Size, block_name


@dataclass
class _Trace:
    """What one path computed for the image, and how far it has been judged."""

    tensors: Arrays
    kernels: str | None
    stream: Tensor
    scores: list[Score]


def check_windows(bundle: Bundle, checkpoint: Checkpoint, scales: dict[str, LayerScales] | None) -> list[StageResult]:
    """`scales` are those of the calibrated layers, or None if the bundle stores none."""
    recipe = bundle.manifest.recipe
    rounding = Rounding(checkpoint.weights, checkpoint.spec, recipe, scales or {})
    return block_stages(recipe, scales is not None, partial(_score, bundle, checkpoint, rounding))


def block_sizes(signature: Signature) -> list[Size]:
    """The corners of a range that are larger than OPT cost most, and are left to the stage of outputs."""
    corners = signature.sizes.corners if signature.sizes else ()
    large = [size for size in corners if math.prod(size) > math.prod(signature.size)]
    return [size for size in signature.trials or [signature.size] if size not in large]


def _score(
    bundle: Bundle, checkpoint: Checkpoint, rounding: Rounding, routes: Sequence[Route]
) -> dict[Route, list[Score]]:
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
    sizes = block_sizes(signature)
    probed, scores = serialised(model), dict[Route, list[Score]]()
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
    exact, rounded = (PlainSwin(spec, checkpoint.weights, manifest.signature.kinds) for _ in range(2))
    rounding.prepare(rounded)
    steps, plans = exact.half_steps(), plan_windows(spec, size)
    shifted = {block_name(i, j) for i, stage in enumerate(spec.stages) for j in range(1, stage.depth, 2)}
    ends = {block_name(i, stage.depth - 1): i for i, stage in enumerate(spec.stages)}
    for (name, half, stage, step), (*_, rounded_step), value in zip(steps, rounded.half_steps(), values, strict=True):
        operator = node.op_type if (node := value.producer()) and node.domain == DOMAIN else ""
        for trace in traces:
            given, wanted = trace.stream, step(trace.stream)
            if linear := rounding.linear(trace.kernels if operator else None, operator):
                rounded.linear = linear
            trace.stream = torch.from_numpy(trace.tensors.pop(f"probe/{value.name}")).reshape(wanted.shape)
            maps = (given, wanted, rounded_step(given) if linear else wanted, trace.stream)
            trace.scores.append(score_step(name, half, plans[stage][name in shifted], manifest.recipe, *maps))
            if half == "MLP" and name in ends:
                for output, y in exact.stage_outputs(ends[name], trace.stream).items():
                    signal, error = (energy(t).sum() for t in (y, torch.from_numpy(trace.tensors[output]) - y))
                    if output == "logits":  # A lone logit may be near zero by chance, so take their usual size.
                        anything = torch.randn(16, 1, 1, wanted.shape[-1], generator=torch.Generator().manual_seed(0))
                        signal = max(signal, energy(exact.stage_outputs(ends[name], anything)[output]).mean())
                    limit = -10 * float(np.log10(sum(allowances(manifest.recipe))))
                    trace.scores.append(Score(output, "output", "all", decibels(signal, error), limit))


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
