"""A convolution or a linear layer of a trace that stays one node, as TensorRT's INT8 needs only Q/DQ."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from swin_deploy.bundle.signature import INPUT_NAME
from swin_deploy.exporters import metadata
from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.layers import FloatLinears
from swin_deploy.making.parts import placeholders
from swin_deploy.making.parts.base import Inputs, OneLayer, Part, Rounding
from swin_deploy.making.parts.from_graph.editor import attribute, operand
from swin_deploy.making.parts.kinds import deformable_convolution
from swin_deploy.making.swin.weights import Linear
from swin_deploy.support.arrays import Array

# A narrower layer reads or writes colours, boxes or a few scores. So does each group of a depthwise convolution.
_LEAST_CHANNELS = 16
# The operators that read coordinates, with the input that holds them.
_COORDINATE_INPUTS = {"GridSample": 1, "RoiAlign": 1, "NonMaxSuppression": 0, deformable_convolution.OPERATOR: 1}
_READS_NO_VALUES = {"Shape", "Size"}


@dataclass(frozen=True, eq=False, kw_only=True)
class NodeLayer(OneLayer):
    """A traced node that multiplies `x` by constant weights. Its tensors keep the trace's layout.

    axis: that of the weights which counts the output channels.
    """

    kind = "linear"
    channel_axis = -1

    node: ir.Node
    weight: Array
    bias: Array | None
    axis: int

    @property
    def layer(self) -> Linear:
        return Linear(self.name, np.moveaxis(self.weight, self.axis, 0).reshape(self.weight.shape[self.axis], -1))

    def kernel(self, inputs: Inputs) -> None:
        return None

    def write(self, g: Graph, inputs: Inputs, linears: FloatLinears) -> str:
        operands = linears.operands(g, inputs["x"], self.name, self.weight, self.axis)
        if self.bias is not None:
            operands.append(g.parameter(f"{self.name}.bias", self.bias))
        y = g.op(self.node.op_type, *operands, **{name: attribute(self.node, name) for name in self.node.attributes})
        metadata.set_origin(g.nodes[-1], "traced")
        return y

    def compute(self, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        y = attribute(self.node, "alpha", 1.0) * rounding.linear(inputs["x"], self.layer)
        return y if self.bias is None else y + attribute(self.node, "beta", 1.0) * torch.tensor(self.bias)


@dataclass(frozen=True, eq=False, kw_only=True)
class NodeConvolution(NodeLayer):
    kind = "convolution"
    channel_axis = 1

    def compute(self, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        top, left, bottom, right = attribute(self.node, "pads", [0] * 4)
        planes = torch.nn.functional.pad(rounding.factor(inputs["x"], self.name), (left, right, top, bottom))
        return torch.nn.functional.conv2d(
            planes,
            rounding.weight(self.layer).reshape(self.weight.shape),
            None if self.bias is None else torch.tensor(self.bias),
            stride=attribute(self.node, "strides", 1),
            dilation=attribute(self.node, "dilations", 1),
            groups=attribute(self.node, "group", 1),
        )


_KINDS = {"Conv": NodeConvolution, "MatMul": NodeLayer, "Gemm": NodeLayer}


def find_node_layers(graph: ir.Graph) -> dict[str, Part]:
    """Put a placeholder in the main graph for each layer that INT8 may suit.

    That leaves out narrow ones, those that give coordinates, and those that the image never reaches. The last would be
    calibrated on one example of another input, such as a prompt.
    """
    from_image = _computed_from_image(graph)
    coordinates = _coordinates(graph)
    suited = (node for node in graph if node.op_type in _KINDS and node.inputs[0] in from_image)
    layers = [layer for node in suited if node.outputs[0] not in coordinates and (layer := _layer_of(node))]
    uses = Counter(layer.name for layer in layers)  # A calibration cache knows a layer only by its name.
    layers = [layer for layer in layers if uses[layer.name] == 1]
    for layer in layers:
        old = layer.node
        new = placeholders.placeholder(layer.name, {"x": operand(old, 0)})
        ir.convenience.replace_nodes_and_values(graph, old, [old], [new], old.outputs, new.outputs)
    return {layer.name: layer for layer in layers}


def _layer_of(node: ir.Node) -> NodeLayer | None:
    tensors = [value.const_value for value in node.inputs[1:] if value]
    arrays = [np.array(tensor.numpy()) for tensor in tensors if tensor is not None]
    if len(arrays) < len(tensors) or arrays[0].dtype != np.float32 or metadata.origin_of(node) != "traced":
        return None
    weight = arrays[0]
    is_convolution = node.op_type == "Conv"
    if weight.ndim != (4 if is_convolution else 2) or min(weight.shape[:2]) < _LEAST_CHANNELS:
        return None
    if attribute(node, "transA") or attribute(node, "auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return None
    axis = 0 if is_convolution or attribute(node, "transB") else 1
    name = str(node.name).removeprefix("traced/")
    return _KINDS[node.op_type](name=name, node=node, weight=weight, bias=arrays[1] if arrays[1:] else None, axis=axis)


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
        elif node.op_type not in {*_KINDS, *_READS_NO_VALUES, placeholders.OPERATOR} and not values.isdisjoint(
            node.outputs
        ):
            values.update(node.inputs)
    return values
