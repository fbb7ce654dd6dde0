"""The pass that puts symmetric Q/DQ on both inputs of traced layers. Their bias and their result stay in floats."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from swin_deploy.calibration.traced_layers import TracedLayer
from swin_deploy.exporters.builder import Graph


def add_qdq(model: ir.Model, layers: Iterable[TracedLayer], scales: Mapping[str, float]) -> None:
    """Quantise these layers of the model in place. `scales` has the scale of each one's input."""
    _rewire(model.graph, layers, scales, switched=False)
    # Nodes that only the gate reads have to stay, so no pass for unused nodes can do this.
    for name, value in list(model.graph.initializers.items()):
        if not value.uses() and not value.is_graph_output():
            del model.graph.initializers[name]


def add_switched_qdq(model: ir.Model, layers: Iterable[TracedLayer], scales: Mapping[str, float]) -> None:
    """As `add_qdq`, for trials: a layer is quantised only while the graph's new input `switch_name(layer)` is true."""
    _rewire(model.graph, layers, scales, switched=True)


def switch_name(layer: str) -> str:
    return f"int8/{layer}"


def _rewire(graph: ir.Graph, layers: Iterable[TracedLayer], scales: Mapping[str, float], switched: bool) -> None:
    g = Graph("int8", graph.opset_imports[""], taken=set(ir.convenience.create_value_mapping(graph)))
    # Layers that read one tensor share its Q/DQ. `layers` is in the graph's order, so the first of them writes it.
    rounded: dict[tuple[str, float], str] = {}
    for layer in layers:
        x, weight = (g.adopt(value) for value in layer.node.inputs[:2] if value)
        scale = scales[layer.name]
        if (x, scale) not in rounded:
            zero = np.array(0, np.int8)
            rounded[x, scale] = g.op("DequantizeLinear", g.op("QuantizeLinear", x, scale, zero), scale, zero)
        operands = [rounded[x, scale], _dequantised_weights(g, layer)]
        if switched:
            switch = ir.val(switch_name(layer.name), ir.DataType.BOOL, ir.Shape([]))
            graph.inputs.append(switch)
            operands = [g.op("Where", g.adopt(switch), *pair) for pair in zip(operands, (x, weight), strict=True)]
        graph.insert_before(layer.node, g.take_nodes_from(0))
        for slot, operand in enumerate(operands):
            layer.node.replace_input_with(slot, g.value(operand))
    for initializer in g.initializers():
        graph.register_initializer(initializer)


def _dequantised_weights(g: Graph, layer: TracedLayer) -> str:
    integers, steps = layer.integer_weights()
    stored = (g.parameter(f"{layer.name}.int8", integers), g.parameter(f"{layer.name}.scale", steps.ravel()))
    return g.op("DequantizeLinear", *stored, np.zeros(layer.outputs, np.int8), axis=layer.axis)
