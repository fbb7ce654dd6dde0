"""Following a recipe: from a model to its precision plan, its FP32 graph and the graph that ships."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir

from swin_deploy.bundle.precision_plan import LayerPlan, PlannedPart, narrowest
from swin_deploy.bundle.recipes import Recipe
from swin_deploy.bundle.sizes import size_text
from swin_deploy.bundle.store import Bundle
from swin_deploy.calibration.cache import Calibration
from swin_deploy.calibration.calibrate import calibrate_model
from swin_deploy.calibration.peaks import Peaks, measure_peaks
from swin_deploy.calibration.qdq import QdqLinears
from swin_deploy.calibration.search import cheap_layers, choose_wide_parts
from swin_deploy.calibration.simulate import Simulation
from swin_deploy.calibration.tuning_images import ImageSets
from swin_deploy.exporters import metadata
from swin_deploy.exporters.bias_column import BiasColumnLinears
from swin_deploy.exporters.fp16 import convert_to_fp16, out_of_range, touches
from swin_deploy.exporters.fp16_attention import prepare_attentions
from swin_deploy.exporters.fp16_fused import convert_fused_nodes, weights_survive
from swin_deploy.exporters.graph_file import GraphFile
from swin_deploy.exporters.integer import IntegerLinears
from swin_deploy.exporters.layers import FloatLinears
from swin_deploy.images.feed import Feed
from swin_deploy.kernels.contract import DOMAIN
from swin_deploy.making.model.assembly import write_graph
from swin_deploy.making.model.model import Model, result_names
from swin_deploy.making.parts.kinds.node_layer import NodeLayer
from swin_deploy.making.parts.writing import Style
from swin_deploy.making.pipeline.request import Request
from swin_deploy.making.pipeline.tuning import wide_enough, with_node_scales
from swin_deploy.support.progress import log, step


@dataclass(frozen=True)
class Graphs:
    """The graph that ships, with its plan.

    fp32: the FP32 graph that it came from, if that is another.
    kept_in_fp32: in an FP16 graph, the tensors whose range needs float32.
    kept_in_16_bits: in an INT8 graph for CPUs, the parts that the search kept out of INT8.
    """

    final: ir.Model
    layers: LayerPlan
    fp32: GraphFile | None = None
    kept_in_fp32: tuple[str, ...] = ()
    kept_in_16_bits: tuple[str, ...] = ()
    calibration: Calibration | None = None


def tunes_on_images(model: Model, recipe: Recipe) -> bool:
    """Whether any images are run to find the precision plan."""
    return recipe.half or bool(recipe.int8 and (model.found_parts or model.decoding or _magnifies_errors(model)))


def _magnifies_errors(model: Model) -> bool:
    return any(part.magnifies_errors for part in model.parts)


def write_graphs(model: Model, request: Request, images: ImageSets) -> Graphs:
    recipe = request.recipe
    signature = model.signature
    linears = BiasColumnLinears() if recipe.bias_column and signature.one_shape else FloatLinears()
    style = Style(linears, fused=recipe.fused and not recipe.int8, lowering=request.lowering)
    with step(f"Writing the FP32 graph at {signature.sizes or size_text(signature.size)}"):
        graphs = Graphs(write_graph(model, style), {name: "fp32" for part in model.parts for name in part.layer_names})
    if recipe.exact:
        return graphs
    graphs = replace(graphs, fp32=GraphFile(graphs.final))
    if recipe.calibrated:
        graphs = _with_calibrated_int8(graphs, model, request, images)
    elif recipe.int8:
        graphs = _with_dynamic_int8(graphs, model, request, images)
    if recipe.half:
        graphs = _with_fp16(graphs, model, recipe, images)
    return graphs


def planned_parts(model: Model, layers: LayerPlan) -> tuple[PlannedPart, ...]:
    """The plan as the manifest stores it. A traced node is listed only if it is quantised."""
    planned = []
    for submodule in model.submodules:
        own = {layer.name: layers[layer.name] for layer in submodule.layers}
        results = result_names(submodule, model.surroundings)
        input_name, _ = model.surroundings.value_names(submodule)
        planned.append(PlannedPart(submodule.name, submodule.kind, narrowest(own), own, results, input_name))
    frame = model.surroundings.frame
    for name, part in frame.parts.items():
        own = {layer: layers[layer] for layer in part.layer_names}
        if not isinstance(part, NodeLayer) or narrowest(own) == "int8":
            planned.append(PlannedPart(name, part.kind, narrowest(own), own, (frame.result(name),), in_trace=True))
    return tuple(planned)


def _with_calibrated_int8(graphs: Graphs, model: Model, request: Request, images: ImageSets) -> Graphs:
    extend = partial(with_node_scales, model, request, images.synthetic)
    calibration = calibrate_model(model, request.calibration, images.given or images.synthetic.subset([]), extend)
    used = {name: scale for name, scale in calibration.traced_scales.items() if name in graphs.layers}
    if unused := len(calibration.traced_scales) - len(used):
        log.warning("%d layers of the calibration cache are not in this graph.", unused)
    calibration = replace(calibration, traced_scales=used)
    scales = calibration.int8_layers
    with step("Writing the INT8 graph"):
        final = write_graph(model, Style(QdqLinears(scales), lowering=request.lowering))
    layers: LayerPlan = {name: "int8" if name in scales else "fp32" for name in graphs.layers}
    return replace(graphs, final=final, layers=layers, calibration=calibration)


def _with_dynamic_int8(graphs: Graphs, model: Model, request: Request, images: ImageSets) -> Graphs:
    wide: frozenset[str] = frozenset()
    if _magnifies_errors(model):
        with step(f"The attention is sharp, so choosing the parts to keep in 16 bits on {images.tuning.description}"):
            wide = frozenset(
                choose_wide_parts(Simulation(model.submodules, model.surroundings), images.tuning, request.min_sqnr)
            )
    with step("Writing the INT8 graph"):
        return _with_int8_but_for(wide | cheap_layers(model.found_parts), graphs, model)


def within_limits(
    graphs: Graphs, model: Model, request: Request, images: Feed, bundle_of: Callable[[Graphs], Bundle]
) -> Graphs:
    """A whole model's INT8 graph for CPUs, with as many more layers in 16 bits as its limits need."""
    if request.recipe.int8 != "dynamic" or not (model.found_parts or model.decoding):
        return graphs
    at_first = frozenset(name for name, arithmetic in graphs.layers.items() if arithmetic != "int8")

    def graphs_of(wide: frozenset[str]) -> Graphs:
        return graphs if wide == at_first else _with_int8_but_for(wide, graphs, model)

    def trial(wide: frozenset[str]) -> tuple[Bundle, GraphFile]:
        tried = graphs_of(wide)
        return bundle_of(tried), GraphFile(tried.final)

    return graphs_of(wide_enough(model, request, images, at_first, trial))


def _with_int8_but_for(wide: frozenset[str], graphs: Graphs, model: Model) -> Graphs:
    """The INT8 graph for CPUs, in which these layers have 16 bits."""
    final = write_graph(model, Style(IntegerLinears(), float_layers=wide, fused=True))
    layers: LayerPlan = {name: "fp32" if name in wide else "int8" for name in graphs.layers}
    for node in filter(weights_survive, final.graph):
        layers.update(dict.fromkeys(metadata.layers_of(node), "fp16"))
    convert_fused_nodes(final, layers, compute_in_fp32=True)
    of_swin = (part for submodule in model.submodules for part in submodule.parts)
    kept = [f"{part.name} {part.step or part.of.kind}" for part in of_swin if not wide.isdisjoint(part.layer_names)]
    return replace(graphs, final=final, layers=layers, kept_in_16_bits=tuple(kept))


def _with_fp16(graphs: Graphs, model: Model, recipe: Recipe, images: ImageSets) -> Graphs:
    # The gate runs synthetic images even where there are real ones, so their ranges count too.
    feeds = [images.given, images.synthetic.spread(2)] if images.given else [images.synthetic]
    with step("Converting to FP16 where the measured ranges allow"):
        peaks = measure_peaks(ir.to_proto(graphs.final), ir.DataType.FLOAT, feeds, model.examples)
        if recipe.has_engine:
            peaks = replace(peaks, values=prepare_attentions(graphs.final, peaks.values))
        layers, kept = convert_where_safe(graphs.final, graphs.layers, peaks)
    if kept:
        log.info("  %d tensors stay in FP32, starting with %s", len(kept), kept[0])
    return replace(graphs, layers=layers, kept_in_fp32=tuple(kept))


def convert_where_safe(graph: ir.Model, layers: LayerPlan, peaks: Peaks) -> tuple[LayerPlan, list[str]]:
    """Convert a graph to FP16 in place. Returns the new plan, and the tensors that stay in FP32 for their range."""
    unsafe = out_of_range(graph, peaks.values)
    unsafe_nodes = {peaks.owners.get(name) for name in unsafe}
    narrowed: LayerPlan = {name: "fp16" if arithmetic == "fp32" else arithmetic for name, arithmetic in layers.items()}
    for node in graph.graph:
        if touches(node, unsafe) or node.name in unsafe_nodes or (node.domain == DOMAIN and not weights_survive(node)):
            narrowed.update({name: layers[name] for name in metadata.layers_of(node)})
    convert_fused_nodes(graph, narrowed, compute_in_fp32=False)
    convert_to_fp16(graph, peaks.values.keys(), unsafe)
    return narrowed, sorted(unsafe)
