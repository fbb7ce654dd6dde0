"""Writing a bare Swin's graph step by step, as protobuf: `emit(FloatLayers(pin(...), lowering), signature)`."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
import onnx_ir as ir

from swin_deploy.calibration.cache import Calibration
from swin_deploy.calibration.peaks import Peaks
from swin_deploy.calibration.peaks import measure_peaks as measure_graph_peaks
from swin_deploy.calibration.qdq import QdqLinears
from swin_deploy.exporters import metadata
from swin_deploy.exporters.bias_column import BiasColumnLinears
from swin_deploy.exporters.fp16_fused import weights_survive
from swin_deploy.exporters.integer import IntegerLinears
from swin_deploy.exporters.layers import FloatLinears
from swin_deploy.exporters.probes import probed
from swin_deploy.exporters.writer import Style
from swin_deploy.images.feed import Feed
from swin_deploy.kernels import DOMAIN
from swin_deploy.loaders.checkpoint_parts import checkpoint_parts
from swin_deploy.loaders.checkpoint_surroundings import CheckpointSurroundings, checkpoint_signature
from swin_deploy.model.assembly import assemble
from swin_deploy.parts.base import Part
from swin_deploy.parts.kinds import block
from swin_deploy.pipeline.graphs import convert_where_safe
from swin_deploy.static.geometry import Windows
from swin_deploy.static.model import checked_windows
from swin_deploy.static.position import position_tokens
from swin_deploy.static.size_range import check_range
from swin_deploy.values.options import Batch, InputType, Outputs
from swin_deploy.values.plan import LayerPlan
from swin_deploy.values.recipes import Lowering
from swin_deploy.values.signature import Signature
from swin_deploy.values.sizes import SizeRange
from swin_deploy.values.spec import Arrays, Size, Spec, Stage, block_name

_FOLDED_AWAY = (".table", ".cpb1.weight", ".cpb1.bias", ".cpb2.weight")


@dataclass(frozen=True)
class Block:
    """One block of a `StaticSwin`."""

    name: str
    stage: Stage
    windows: Windows


@dataclass(frozen=True)
class StaticSwin:
    """A checkpoint at one size: its blocks by stage, and its weights with the position bias and the scales folded in.

    `unfolded` are the checkpoint's own tensors.
    """

    spec: Spec
    size: Size
    stages: tuple[tuple[Block, ...], ...]
    weights: Arrays = field(repr=False)
    sizes: SizeRange | None = None
    unfolded: Arrays = field(default_factory=dict, repr=False)


def pin(spec: Spec, weights: Arrays, size: Size) -> StaticSwin:
    plans = checked_windows(spec, weights, size)
    stages = tuple(
        tuple(Block(block_name(i, j), stage, plan[j % 2]) for j in range(stage.depth))
        for i, (stage, plan) in enumerate(zip(spec.stages, plans, strict=True))
    )
    folded = {name: array for name, array in weights.items() if not name.endswith(_FOLDED_AWAY)}
    for part in checkpoint_parts(spec, weights, size):
        if isinstance(part, block.Block):
            folded |= {f"{part.name}.{key}": array for key, array in part.folded_weights().items()}
    if spec.neck == "batch":
        folded["neck.weight"] = weights["neck.weight"] / np.sqrt(weights["neck.var"] + np.float32(spec.neck_eps))
    if "position" in weights:
        folded["position"] = position_tokens(weights["position"], plans[0][0].grid)
    return StaticSwin(spec, size, stages, folded, unfolded=weights)


def pin_range(spec: Spec, weights: Arrays, sizes: SizeRange) -> StaticSwin:
    check_range(spec, weights, sizes)
    return replace(pin(spec, weights, sizes.opt), sizes=sizes)


class FloatLayers:
    """A `StaticSwin` and the style to write it in: standard float operators."""

    linears: type[FloatLinears] = FloatLinears

    def __init__(self, model: StaticSwin, lowering: Lowering) -> None:
        self.model = model
        self.spec = model.spec
        self.weights = model.weights
        self.style = Style(self.linears(), lowering=lowering)


class BiasColumnLayers(FloatLayers):
    """Floats, with the QKV bias inside the matrix."""

    linears = BiasColumnLinears


class IntegerLayers(FloatLayers):
    """INT8 with dynamic scales, in standard operators."""

    linears = IntegerLinears


class FusedLayers(IntegerLayers):
    """INT8 in fused nodes, but for the `wide` steps. The signature now says whether there is a single image."""

    def __init__(self, model: StaticSwin, single_image: bool, wide: Collection[tuple[str, str]] = ()) -> None:
        super().__init__(model, "gather")
        steps = ((part.name, step) for part in _parts(model) for step in part.steps)
        layers = (layer.name for name, step in steps if (name, step.name) in wide for layer in step.layers)
        self.style = replace(self.style, float_layers=frozenset(layers), fused=True)


class QdqLayers(FloatLayers):
    """INT8 with calibrated scales, in Q/DQ nodes."""

    def __init__(self, model: StaticSwin, lowering: Lowering, calibration: Calibration) -> None:
        super().__init__(model, lowering)
        self.style = replace(self.style, linears=QdqLinears(calibration.int8_layers))


def signature_of(model: StaticSwin, batch: Batch, outputs: Outputs, input_type: InputType) -> Signature:
    return checkpoint_signature(model.spec, model.sizes or model.size, batch, outputs, input_type)


def emit(layers: FloatLayers, signature: Signature, opset: int = 17) -> onnx.ModelProto:
    parts = _parts(layers.model)
    surroundings = CheckpointSurroundings(layers.spec, _unfolded(layers.model), parts, signature, opset)
    return ir.to_proto(assemble(parts, surroundings, signature, layers.style))


def with_outputs(model: onnx.ModelProto, names: Iterable[str], peaks: bool = False, free: bool = True) -> bytes:
    return probed(model, names, any_batch=free, peaks=peaks)


def measure_peaks(
    model: onnx.ModelProto, element: int, feeds: Iterable[Feed], examples: Arrays | None = None
) -> dict[str, float]:
    return measure_graph_peaks(model, element, list(feeds), examples or {}).values


def to_fp16(model: onnx.ModelProto, peaks: dict[str, float]) -> tuple[onnx.ModelProto, list[str]]:
    """The FP16 graph, and the tensors that were kept in FP32 for their range."""
    graph = ir.from_proto(model)
    fused = []
    for node in graph.graph:
        if node.domain == DOMAIN:
            fused.append(str(node.name))
        if weights_survive(node):  # A saved graph no longer says which layers a node has, so the node stands for them.
            metadata.set_layers(node, [str(node.name)])
    owners = {name: node for name, node in itertools.product(peaks, fused) if name.startswith(f"{node}/")}
    layers: LayerPlan = {name: "fp32" for node in graph.graph for name in metadata.layers_of(node)}
    _, kept = convert_where_safe(graph, layers, Peaks(peaks, owners))
    return ir.to_proto(graph), kept


def _unfolded(model: StaticSwin) -> Arrays:
    """The checkpoint's tensors, with those that the caller has replaced in `weights` and that folding leaves alone."""
    original = pin(model.spec, model.unfolded, model.size).weights
    unchanged_by_folding = (name for name, array in model.unfolded.items() if original.get(name) is array)
    return model.unfolded | {name: model.weights[name] for name in unchanged_by_folding}


@dataclass(frozen=True, eq=False)
class _FoldedBlock(block.Block):
    """A block whose folded weights are given."""

    folded: Arrays = field(repr=False)

    def folded_weights(self) -> Arrays:
        return self.folded


def _parts(model: StaticSwin) -> list[Part]:
    windows = {each.name: each.windows for blocks in model.stages for each in blocks}
    parts = []
    for part in checkpoint_parts(model.spec, _unfolded(model), model.sizes or model.size):
        if isinstance(part, block.Block) and not model.sizes:
            folded = {key: model.weights[f"{part.name}.{key}"] for key in part.folded_weights()}
            rules = replace(part.rules, windows=windows[part.name].rules)
            part = _FoldedBlock(part.name, part.weights, part.grid, rules, folded)
        parts.append(part)
    return parts
