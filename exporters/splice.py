"""Putting our nodes in the places of a trace's placeholders."""

from __future__ import annotations

from collections.abc import Callable

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from swin_deploy.cuts.cut import Cut
from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.graph import IR_VERSIONS, check_fits_one_file, declare, normalised
from swin_deploy.exporters.indices import Partition
from swin_deploy.exporters.layers import FloatLayers
from swin_deploy.exporters.ranged import SCOPE, Ranged, guarded
from swin_deploy.exporters.trace import PLACEHOLDER, Trace
from swin_deploy.static.model import StaticSwin
from swin_deploy.values.spec import INPUT_NAME, Preprocessing


def value_names(cut: Cut) -> tuple[str, ...]:
    """What the part's input and the result of each of its steps are called in the graph."""
    return tuple(f"{cut.name}/{step}" for step in ("input", *["attention"] * (cut.kind == "block"), "output"))


def splice(
    trace: Trace, cuts: dict[str, Cut], layers_for: Callable[[StaticSwin], FloatLayers], settings: Preprocessing
) -> onnx.ModelProto:
    model, signature = ir.from_proto(trace.model), trace.signature
    graph, g = model.graph, Graph(opset=trace.opset)
    functions: dict[str, ir.Function] = {}
    geometries: dict[ir.Value, Ranged] = {}
    _prepare_image(g, graph, trace, settings)
    for node in [node for node in graph if node.domain == PLACEHOLDER]:
        cut, (x, grid), (old,) = cuts[node.attributes["cut"].as_string()], node.inputs, node.outputs
        assert x
        assert grid
        layers = layers_for(cut.pinned(signature.sizes))
        layers.functions, ((block,),) = functions, layers.model.stages
        if isinstance(layers.windows, Ranged) and cut.kind != "stem":
            layers.windows, g.scope = geometries.setdefault(grid, layers.windows), SCOPE
            partition = Partition(0, block.windows, cut.stops) if cut.kind == "block" else None
            layers.windows.locate(g, g.adopt(grid), cut.name, partition)
        g.scope, names = cut.name, value_names(cut)
        y = g.rename(g.op("Identity", g.adopt(x)), names[0])
        if cut.kind == "block":
            y = layers.mlp(g, g.rename(layers.attention(g, y, block), names[1]), block)
        elif cut.kind == "merge":
            y = layers.merge(g, y, cut.name, cut.grid, block.stage.width)
        elif signature.sizes:
            y = layers.embed(g, y)
        else:
            y = layers.windows.stem(g, y, layers.model, lambda image, layers=layers: layers.embed(g, image))  # type: ignore[misc]
        g.rename(y, names[-1])
        for value in map(g.value, names[1:]):
            value.dtype, value.shape = ir.DataType.FLOAT, old.shape
        ir.convenience.replace_all_uses_with(old, g.value(names[-1]))
        graph.remove(node, safe=True)
    graph.extend(g.nodes)
    for name, array in g.parameters.items():
        g.value(name).const_value = ir.tensor(array, name=name)
        graph.register_initializer(g.value(name))
    graph.sort()
    RemoveUnusedNodesPass()(model)
    check_fits_one_file(sum(value.const_value.nbytes for value in graph.initializers.values() if value.const_value))
    graph.opset_imports.clear()
    graph.opset_imports.update({"": trace.opset} | {function.domain: 1 for function in functions.values()})
    return ir.to_proto(
        ir.Model(
            graph, ir_version=IR_VERSIONS[trace.opset], producer_name="swin-deploy", functions=list(functions.values())
        )
    )


def _prepare_image(g: Graph, graph: ir.Graph, trace: Trace, settings: Preprocessing) -> None:
    """Normalise bytes, and refuse a size outside the range, before the traced nodes see the image."""
    old, signature, g.scope = graph.inputs[0], trace.signature, SCOPE
    x = normalised(g, signature, settings)
    if signature.sizes:
        size = guarded(g, g.op("Shape", x, start=2), signature.sizes)
        x = g.op("Reshape", x, g.op("Concat", [0, 0], g.op("Gather", size, [0, 1]), axis=0))
    if x != INPUT_NAME:
        g.value(x).dtype, g.value(x).shape = ir.DataType.FLOAT, old.shape
        ir.convenience.replace_all_uses_with(old, g.value(x))
        graph.inputs[0] = g.value(INPUT_NAME)
        declare(graph.inputs[0], signature, INPUT_NAME)


def without_outputs(model: onnx.ModelProto, names: tuple[str, ...]) -> onnx.ModelProto:
    """The values stay, for the gate to probe."""
    for output in [output for output in model.graph.output if output.name in names]:
        model.graph.output.remove(output)
    return model
