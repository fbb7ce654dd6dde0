"""Putting each part's nodes in the place of its placeholder."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from swin_deploy.bundle.signature import Signature
from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.geometry import Geometry, Grid, GridValue
from swin_deploy.exporters.geometry.dynamic import DynamicGeometry
from swin_deploy.exporters.geometry.fixed import FixedGeometry
from swin_deploy.exporters.graph import IR_VERSIONS, check_fits_one_file
from swin_deploy.exporters.moments import split_long_norms
from swin_deploy.exporters.simplify import simplify, with_shapes
from swin_deploy.kernels.contract import DOMAIN
from swin_deploy.making.model.model import Frame, Model, Surroundings, result_names
from swin_deploy.making.parts.base import Inputs
from swin_deploy.making.parts.from_module.submodule import Submodule
from swin_deploy.making.parts.kinds.deformable_convolution import expand_placeholders
from swin_deploy.making.parts.placeholders import NAME, inputs_of, placeholders
from swin_deploy.making.parts.writing import Style, Writer


def write_graph(model: Model, style: Style) -> ir.Model:
    """The model's graph in one style, simplified, and with every tensor's shape."""
    graph = assemble(model.submodules, model.surroundings, model.signature, style)
    return with_shapes(graph) if model.surroundings.traced else simplify(graph)


def assemble(
    submodules: Iterable[Submodule], surroundings: Surroundings, signature: Signature, style: Style
) -> ir.Model:
    frame = surroundings.frame
    graph = frame.model.clone().graph
    expand_placeholders(graph)
    split_long_norms(graph)
    opset = graph.opset_imports[""]
    geometry: Geometry[Any] = DynamicGeometry(style.fused) if signature.sizes else FixedGeometry(style.lowering)
    g = Graph(opset=opset, taken=set(ir.convenience.create_value_mapping(graph)))
    by_name = {submodule.name: submodule for submodule in submodules}
    writer = Writer(g, geometry, style, single_image=_take_one_image(graph, by_name))
    # For a range of sizes: the grid that each placeholder's second output stands for.
    grids: dict[ir.Value | None, Grid] = {}
    for name, node in placeholders(graph).items():
        if node.graph is not graph:  # The node of the part before it has given its result.
            continue
        g.scope = name
        values = inputs_of(node)
        inputs = {role: g.adopt(value) for role, value in values.items()}
        if name in frame.parts:
            _write_found_part(writer, frame, node, inputs)
        else:
            grid: Grid = by_name[name].grid
            if signature.sizes:
                grid = grids.get(values["grid"]) or GridValue(inputs["grid"])
            results, grid = by_name[name].write(writer, inputs["x"], grid)
            _take_over(g, node.outputs[0], results, result_names(by_name[name], surroundings))
            if len(node.outputs) > 1:
                stand_in = g.value(geometry.as_value(g, grid))
                ir.convenience.replace_all_uses_with(node.outputs[1], stand_in)
                grids[stand_in] = grid
        graph.insert_before(node, g.take_nodes_from(0))
        graph.remove(node, safe=True)
    graph.inputs.extend(style.linears.graph_inputs)
    geometry.finish(g)
    graph.extend(g.nodes)
    for initializer in g.initializers():
        graph.register_initializer(initializer)
    graph.sort()

    functions = list(writer.functions.defined.values())
    graph.opset_imports.clear()
    graph.opset_imports[""] = opset
    if functions:
        graph.opset_imports[DOMAIN] = 1
    model = ir.Model(graph, ir_version=IR_VERSIONS[opset], producer_name="swin-deploy", functions=functions)
    RemoveUnusedNodesPass()(model)
    # The surroundings may have further outputs, to keep values that the gate probes. Their nodes stay.
    del graph.outputs[len(signature.outputs) :]
    check_fits_one_file(sum(value.const_value.nbytes for value in graph.initializers.values() if value.const_value))
    return model


def _write_found_part(writer: Writer, frame: Frame, node: ir.Node, inputs: Inputs) -> None:
    """If its fused node can compute a part that follows it too, that one's placeholder is removed."""
    g = writer.graph
    name = node.attributes[NAME].as_string()
    part = frame.parts[name]
    for reader in node.outputs[0].consumers():
        follower = frame.parts.get(reader.attributes.get_string(NAME, ""))
        if follower and (results := writer.write_with(part, inputs, follower)):
            _take_over(g, node.outputs[0], results[:1], (frame.result(name),))
            _take_over(g, reader.outputs[0], results[1:], (frame.result(follower.name),))
            assert reader.graph is not None
            reader.graph.remove(reader, safe=True)
            return
    _take_over(g, node.outputs[0], [writer.write(part, inputs)], (frame.result(name),))


def _take_one_image(graph: ir.Graph, submodules: Container[str]) -> bool:
    """A model may hand its Swin several crops of one image, so the signature's batch does not settle this."""
    nodes = (node for name, node in placeholders(graph).items() if name in submodules)
    shapes = (node.outputs[0].shape or graph.inputs[0].shape for node in nodes)
    return all(shape is not None and shape[0] == 1 for shape in shapes)


def _take_over(g: Graph, placeholder_result: ir.Value, results: list[str], names: tuple[str, ...]) -> None:
    """Name each part's result, and hand the last to whatever read the placeholder."""
    for result, name in zip(results, names, strict=True):
        value = g.value(g.rename(result, name))
        value.dtype = ir.DataType.FLOAT
        value.shape = placeholder_result.shape
    ir.convenience.replace_all_uses_with(placeholder_result, value)
