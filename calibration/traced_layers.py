"""Finding the convolutions and linear layers of a trace that INT8 may suit. They are found by operator."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from swin_deploy.bundle.precision_plan import PlannedPart
from swin_deploy.bundle.signature import INPUT_NAME
from swin_deploy.exporters import metadata
from swin_deploy.support.arrays import Array

_KINDS = {"Conv": "convolution", "MatMul": "linear", "Gemm": "linear"}
# A narrower layer reads or writes colours, boxes or a few scores. So does each group of a depthwise convolution.
_LEAST_CHANNELS = 16
# The operators that read coordinates, with the input that holds them.
_COORDINATE_INPUTS = {"GridSample": 1, "RoiAlign": 1, "NonMaxSuppression": 0}
_READS_NO_VALUES = {"Shape", "Size"}


@dataclass(frozen=True)
class TracedLayer:
    """A traced node that multiplies a computed tensor by constant weights.

    input, result: the names of those tensors in the graph.
    axis: that of the weights which counts the output channels.
    """

    name: str
    kind: str
    node: ir.Node
    input: str
    result: str
    weight: Array
    axis: int

    @property
    def outputs(self) -> int:
        return self.weight.shape[self.axis]

    @property
    def inputs(self) -> int:
        return self.weight.shape[1 - self.axis]

    def integer_weights(self) -> tuple[Array, Array]:
        """The int8 weights, and a scale for each output channel that is shaped to multiply them.

        Each scale is an FP16 number above zero, as it has to be at opset 19.
        """
        others = tuple(axis for axis in range(self.weight.ndim) if axis != self.axis)
        peaks = np.abs(self.weight).max(axis=others, keepdims=True)
        steps = np.nextafter((peaks / 127).astype(np.float16), np.float16(np.inf)).astype(np.float32)
        return np.rint(self.weight / steps).astype(np.int8), steps

    def planned_in_int8(self) -> PlannedPart:
        return PlannedPart(self.name, self.kind, "int8", {self.name: "int8"}, (self.result,), self.input, in_trace=True)


def find_traced_layers(graph: ir.Graph) -> dict[str, TracedLayer]:
    """Those of the main graph, but for narrow ones, those that give coordinates and those that the image never reaches.

    The last would be calibrated on one example of another input, such as a prompt.
    """
    from_image = _computed_from_image(graph)
    coordinates = _coordinates(graph)
    layers = [
        layer
        for layer in _weighted_nodes(graph)
        if min(layer.inputs, layer.outputs) >= _LEAST_CHANNELS
        and layer.node.inputs[0] in from_image
        and layer.node.outputs[0] not in coordinates
    ]
    uses = Counter(layer.name for layer in layers)  # A calibration cache knows a layer only by its name.
    return {layer.name: layer for layer in layers if uses[layer.name] == 1}


def _weighted_nodes(graph: ir.Graph) -> Iterator[TracedLayer]:
    for node in graph:
        if node.op_type not in _KINDS or metadata.origin_of(node) != "traced":
            continue
        x, weight = node.inputs[:2]
        if x is None or weight is None or weight.const_value is None or weight.const_value.dtype != ir.DataType.FLOAT:
            continue
        if any(bias and bias.const_value is None for bias in node.inputs[2:]):
            continue
        is_convolution = node.op_type == "Conv"
        if len(weight.const_value.shape) != (4 if is_convolution else 2) or node.attributes.get_int("transA"):
            continue
        axis = 0 if is_convolution or node.attributes.get_int("transB") else 1
        name = str(node.name).removeprefix("traced/")
        result = str(node.outputs[0].name)
        yield TracedLayer(name, _KINDS[node.op_type], node, str(x.name), result, weight.const_value.numpy(), axis)


def _computed_from_image(graph: ir.Graph) -> set[ir.Value | None]:
    values: set[ir.Value | None] = {value for value in graph.inputs if value.name == INPUT_NAME}
    for node in graph:
        if node.op_type not in _READS_NO_VALUES and not values.isdisjoint(node.inputs):
            values.update(node.outputs)
    return values


def _coordinates(graph: ir.Graph) -> set[ir.Value | None]:
    """The tensors that become coordinates with no further layer on the way."""
    values: set[ir.Value | None] = set()
    for node in reversed(graph):
        if node.op_type in _COORDINATE_INPUTS:
            values.add(node.inputs[_COORDINATE_INPUTS[node.op_type]])
        elif node.op_type not in {*_KINDS, *_READS_NO_VALUES} and not values.isdisjoint(node.outputs):
            values.update(node.inputs)
    return values
