"""Putting each part's nodes in the place of its placeholder."""

from __future__ import annotations

from collections.abc import Iterable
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
from swin_deploy.exporters.writer import Style, Writer
from swin_deploy.kernels.contract import DOMAIN
from swin_deploy.making.model.model import Model, Surroundings, result_names
from swin_deploy.making.model.placeholders import placeholders
from swin_deploy.making.parts.base import Part
from swin_deploy.making.parts.from_graph.deformable_convolution import expand_placeholders
from swin_deploy.making.parts.from_graph.writing import write_traced_parts


def write_graph(model: Model, style: Style) -> ir.Model:
    """The model's graph in one style, simplified, and with every tensor's shape."""
    graph = assemble(model.parts, model.surroundings, model.signature, style)
    return with_shapes(graph) if model.surroundings.traced else simplify(graph)


def assemble(parts: Iterable[Part], surroundings: Surroundings, signature: Signature, style: Style) -> ir.Model:
    graph = surroundings.graph().graph
    expand_placeholders(graph)
    split_long_norms(graph)
    opset = graph.opset_imports[""]
    geometry: Geometry[Any] = DynamicGeometry(style.fused) if signature.sizes else FixedGeometry(style.lowering)
    g = Graph(opset=opset, taken=set(ir.convenience.create_value_mapping(graph)))
    writer = Writer(g, geometry, style, single_image=_parts_take_one_image(graph))
    by_name = {part.name: part for part in parts}
    # For a range of sizes: the grid that each placeholder's second output stands for.
    grids: dict[ir.Value | None, Grid] = {}

    for name, node in placeholders(graph).items():
        part = by_name[name]
        g.scope = name
        grid: Grid = part.grid
        if signature.sizes:
            grid = grids.get(node.inputs[1]) or GridValue(_adopted(g, node.inputs[1]))
        results, grid_after = part.write(writer, _adopted(g, node.inputs[0]), grid)
        _take_over(g, node.outputs[0], results, result_names(part, surroundings))
        if len(node.outputs) > 1:
            stand_in = g.value(geometry.as_value(g, grid_after))
            ir.convenience.replace_all_uses_with(node.outputs[1], stand_in)
            grids[stand_in] = grid_after
        graph.insert_before(node, g.take_nodes_from(0))
        graph.remove(node, safe=True)
    if fusion := surroundings.fusion:
        write_traced_parts(graph, fusion.parts, writer)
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


def _parts_take_one_image(graph: ir.Graph) -> bool:
    """A model may hand its Swin several crops of one image, so the signature's batch does not settle this."""
    shapes = (node.outputs[0].shape or graph.inputs[0].shape for node in placeholders(graph).values())
    return all(shape is not None and shape[0] == 1 for shape in shapes)


def _adopted(g: Graph, value: ir.Value | None) -> str:
    assert value is not None
    return g.adopt(value)


def _take_over(g: Graph, placeholder_result: ir.Value, results: list[str], names: tuple[str, ...]) -> None:
    """Name each step's result, and hand the last to whatever read the placeholder."""
    for result, name in zip(results, names, strict=True):
        value = g.value(g.rename(result, name))
        value.dtype = ir.DataType.FLOAT
        value.shape = placeholder_result.shape
    ir.convenience.replace_all_uses_with(placeholder_result, value)
