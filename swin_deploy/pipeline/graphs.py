"""Following a recipe: from the static Swin to the FP32 graph and to the one that ships."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property, partial

import onnx

from swin_deploy.calibration.cache import Calibration
from swin_deploy.calibration.qdq import QdqLayers
from swin_deploy.exporters.bias_column import BiasColumnLayers
from swin_deploy.exporters.fp16 import to_fp16
from swin_deploy.exporters.fused import FusedFloatLayers, FusedLayers
from swin_deploy.exporters.layers import FloatLayers
from swin_deploy.images.feed import Feed
from swin_deploy.parity.probes import measure_peaks
from swin_deploy.pipeline.request import Request
from swin_deploy.pipeline.widening import Step, widen
from swin_deploy.static.model import StaticSwin
from swin_deploy.support.progress import log, step
from swin_deploy.values.recipes import Layers, Pass
from swin_deploy.values.sizes import size_text
from swin_deploy.values.spec import Arrays


@dataclass(frozen=True)
class Job:
    """What the layers and passes of a recipe work from.

    `write` makes the graph, given the layers for a static Swin. `feed` has the gate's images.
    """

    write: Callable[[Callable[[StaticSwin], FloatLayers]], onnx.ModelProto]
    calibrate: Callable[[], Calibration]
    feed: Feed
    request: Request
    examples: Arrays | None = None

    @cached_property
    def calibration(self) -> Calibration:
        return self.calibrate()


@dataclass(frozen=True)
class Graphs:
    """The final graph, and the FP32 graph that it came from if that is another."""

    final: onnx.ModelProto
    fp32: bytes | None = None
    kept_in_fp32: tuple[str, ...] = ()
    calibration: Calibration | None = None
    kept_in_16_bits: tuple[str, ...] = ()


def write_graphs(job: Job) -> Graphs:
    recipe, signature = job.request.recipe, job.feed.signature

    def graph(layers: Layers) -> onnx.ModelProto:
        return job.write(partial(_LAYERS[layers], job))

    with step(f"Writing the FP32 graph at {signature.sizes or size_text(signature.size)}"):
        graphs = Graphs(graph(recipe.float_layers))
    if not recipe.exact:
        graphs = replace(graphs, fp32=graphs.final.SerializeToString())
    if recipe.calibrated:
        graphs = replace(graphs, calibration=job.calibration)
    if recipe.layers:
        with step(f"Writing the {recipe.precision.upper()} graph"):
            graphs = replace(graphs, final=graph(recipe.layers))
    for name in recipe.passes:
        graphs = _PASSES[name](job, graphs)
    return graphs


def _bias_column(job: Job, static: StaticSwin) -> FloatLayers:
    kind = BiasColumnLayers if job.feed.signature.batch.fixed and not static.sizes else FloatLayers
    return kind(static, job.request.lowering)


def _halve(job: Job, graphs: Graphs) -> Graphs:
    feeds = [job.feed]
    if job.feed.root:  # The stage of blocks runs synthetic images in any case.
        feeds.append(Feed.of(None, job.feed.signature, job.feed.preprocessing).subset([0, 1]))
    if folder := job.request.calibration.calibration_data:
        feeds.append(Feed.of(folder, job.feed.signature, job.feed.preprocessing))
    with step("Converting to FP16 where the measured ranges allow"):
        model, unsafe = to_fp16(graphs.final, measure_peaks(graphs.final, onnx.TensorProto.FLOAT, feeds, job.examples))
    if unsafe:
        log.info("  %d tensors stay in FP32, starting with %s", len(unsafe), unsafe[0])
    return replace(graphs, final=model, kept_in_fp32=tuple(unsafe))


def _fused(job: Job, static: StaticSwin, wide: Collection[Step] = ()) -> FloatLayers:
    return FusedLayers(static, job.feed.signature.batch.max == 1, wide)


def _widen(job: Job, graphs: Graphs) -> Graphs:
    def write(wide: set[Step]) -> onnx.ModelProto:
        with step(f"The attention is too sharp for INT8 alone. Writing {len(wide)} steps in 16 bits"):
            return job.write(partial(_fused, job, wide=wide))

    assert graphs.fp32
    model, wide = widen(graphs.final, graphs.fp32, write, job.feed, job.examples, job.request.min_sqnr)
    return replace(graphs, final=model, kept_in_16_bits=tuple(map(" ".join, wide)))


_LAYERS: dict[Layers, Callable[[Job, StaticSwin], FloatLayers]] = {
    "float": lambda job, static: FloatLayers(static, job.request.lowering),
    "bias-column": _bias_column,
    "fused-float": lambda job, static: FusedFloatLayers(static),
    "fused": _fused,
    "qdq": lambda job, static: QdqLayers(static, job.request.lowering, job.calibration),
}
_PASSES: dict[Pass, Callable[[Job, Graphs], Graphs]] = {"fp16": _halve, "widen": _widen}
