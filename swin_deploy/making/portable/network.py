"""The bundle's own graph, as one stretch of the portable file's."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from swin_deploy.bundle.signature import INPUT_NAME, Signature
from swin_deploy.bundle.store import MODEL, Bundle
from swin_deploy.exporters.builder import Graph
from swin_deploy.making.portable.numbers import Number, checked
from swin_deploy.support.arrays import Arrays

# How the name of a trace's guard starts, in every release.
_GUARD = "a size becomes a Python value"


def standard_model(bundle: Bundle) -> ir.Model:
    """The bundle's graph without local functions, which OpenVINO cannot read, and with its names out of our way."""
    model = ir.load(bundle.path / MODEL)
    InlinePass()(model)
    for node in list(model.graph.all_nodes()):
        if node.op_type == "Scan":
            _scan_to_loop(node)
    for graph in model.graphs():
        values = [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]
        for value in dict.fromkeys(values):
            value.name = f"model/{value.name}" if value.name else ""
    return model


def run_on(g: Graph, graph: ir.Graph, pixels: str, inputs: Arrays, signature: Signature) -> dict[str, str]:
    """Move the graph's nodes to `g`, and feed them one image. Returns that image's outputs by their names.

    `inputs` are the values of the model's other inputs.
    """
    rows = signature.least_rows
    # Runtimes plan and fuse more where they know a length.
    lengths = [length or 0 for length in signature.declared(INPUT_NAME)]
    batch = g.op("Reshape", g.op("Unsqueeze", pixels, [0]), [1, *lengths])
    feeds = {INPUT_NAME: g.op("Tile", batch, [rows, 1, 1, 1]) if rows > 1 else batch}
    for name, array in signature.repeated(inputs, rows).items():
        feeds[name] = g.constant(np.asarray(array, signature.inputs[name].dtype))

    outputs = {str(value.name).removeprefix("model/"): value for value in graph.outputs}
    graph.outputs.clear()
    for value in graph.inputs:
        ir.convenience.replace_all_uses_with(value, g.value(feeds[str(value.name).removeprefix("model/")]))
    graph.inputs.clear()
    nodes = list(graph)
    graph.remove(nodes)
    g.nodes.extend(nodes)
    for node in nodes:
        for value in node.outputs:
            value.shape = None  # It may hold the bundle's batch.
    guards = _guards(g, nodes)
    results = {}
    for name, value in outputs.items():
        result = g.op("Gather", g.adopt(value), np.array(0)) if signature.port(name).batched else g.adopt(value)
        for rule, holds in guards.items():
            result = checked(g, result, holds, f"for {name}, {rule}")
        results[name] = result
    return results


def _guards(g: Graph, nodes: list[ir.Node]) -> dict[str, Number]:
    """The conditions under which a trace holds, by their rules. See `whole/tracing/guards.py`.

    The bundle ties them only to its first output, which the task may not read.
    """
    conditions = {}
    for node in nodes:
        if node.op_type == "Reshape" and node.name and node.name.startswith(_GUARD) and (length := node.inputs[1]):
            conditions[node.name] = Number.of(g, g.op("Squeeze", g.adopt(length))).equals(1)
    return conditions


def _scan_to_loop(scan: ir.Node) -> None:
    """An INT8 graph runs each image in a Scan. OpenVINO lets only a Loop read the weights from outside its body."""
    body = scan.attributes["body"].as_graph()
    if len(scan.inputs) != 1 or len(scan.attributes) != 2:
        return
    (images,) = scan.inputs
    (image,) = body.inputs
    assert images
    assert scan.graph
    g = Graph(str(scan.outputs[0].name))
    turn = ir.val(f"{g.scope}/turn", ir.DataType.INT64, ir.Shape([]))
    goes_on, went_on = (ir.val(f"{g.scope}/{name}", ir.DataType.BOOL, ir.Shape([])) for name in ("in", "out"))
    own = g.op("Gather", g.adopt(images), g.adopt(turn))
    ir.convenience.replace_all_uses_with(image, g.value(own))
    body.insert_before(body[0], [*g.take_nodes_from(0), ir.node("Identity", [goes_on], outputs=[went_on])])
    body.inputs[:] = [turn, goes_on]
    body.outputs.insert(0, went_on)

    count = g.op("Squeeze", g.op("Shape", g.adopt(images), end=1))
    always = g.op("Constant", value=ir.Tensor(np.array(True)))
    loop = g.op("Loop", count, always, body=body)
    ir.convenience.replace_nodes_and_values(scan.graph, scan, [scan], g.nodes, scan.outputs, [g.value(loop)])
