"""Convert a graph to FP16, node by node, except where the measured values would not survive.

A CPU runs FP16 graphs in float32 and so hides overflow; the decision therefore rests on peaks measured in
the FP32 graph. Inputs and outputs stay float32.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from swin_deploy.exporters import metadata
from swin_deploy.exporters.fp16_fused import HIGHEST, cast, survives
from swin_deploy.kernels.contract import DOMAIN
from swin_deploy.support.arrays import Array

# A traced model also computes coordinates and sizes in floats. So only its products become FP16, and these
# other operators where all that they read already is.
_PRODUCTS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
_FOLLOWERS = {
    *("Add", "Sub", "Mul", "Div", "Relu", "LeakyRelu", "Erf", "Tanh", "Softmax", "BatchNormalization"),
    *("LayerNormalization", "Resize", "MaxPool", "Reshape", "Transpose", "Concat", "Slice", "Split", "DepthToSpace"),
}
_HALF = ir.DataType.FLOAT16
_FULL = ir.DataType.FLOAT


def out_of_range(model: ir.Model, peaks: dict[str, float]) -> set[str]:
    """The tensors that FP16 cannot hold: computed ones by their measured peaks, and constants by their values."""
    computed = {name for name, peak in peaks.items() if not survives(peak)}
    constants = _float_constants(model.graph)
    return computed | {str(value.name) for value, array in constants.items() if np.abs(array).max(initial=0) > HIGHEST}


def touches(node: ir.Node, tensors: Collection[str]) -> bool:
    """Whether the node reads or writes any of these tensors."""
    return any(value.name in tensors for value in (*node.inputs, *node.outputs) if value)


def convert_to_fp16(model: ir.Model, floats: Collection[str], kept_in_fp32: Collection[str]) -> None:
    """Convert the standard operators of the main graph. `floats` names the float tensors that its nodes compute."""
    _Converter(model.graph, floats, kept_in_fp32).run()


def _float_constants(graph: ir.Graph) -> dict[ir.Value, Array]:
    tensors = {value: value.const_value for value in graph.initializers.values()}
    return {value: tensor.numpy() for value, tensor in tensors.items() if tensor is not None and tensor.dtype == _FULL}


def _is_softmax(value: ir.Value | None) -> bool:
    """Whether it is a softmax's result, perhaps with the rows that had no key set to zero."""
    node = value.producer() if value else None
    if node and node.op_type == "Where":
        return any(map(_is_softmax, node.inputs[1:]))
    return node is not None and node.op_type == "Softmax"


class _Converter:
    """One pass over a graph that gives each node a float type, and adds a Cast wherever two types meet."""

    def __init__(self, graph: ir.Graph, floats: Collection[str], kept_in_fp32: Collection[str]) -> None:
        self._graph = graph
        self._floats = floats
        self._kept_in_fp32 = kept_in_fp32
        self._constants = _float_constants(graph)
        # These take and give float32. Around FP16 operators, ONNX Runtime drops each pair of casts that meet.
        self._fused = {node for node in graph if node.domain == DOMAIN or node.op_type == "If"}
        self._read_by_subgraphs = {
            value for node in graph.all_nodes() if node.graph is not graph for value in node.inputs
        }
        self._always_fp32 = {"Cast", "Shape"}
        if graph.opset_imports[""] < 19:  # That is the first opset whose Q/DQ takes FP16.
            self._always_fp32 |= {"QuantizeLinear", "DequantizeLinear"}
        # Each float tensor, in the types that it exists in so far. The first is the one that it is computed in.
        self._copies: dict[ir.Value, dict[ir.DataType, ir.Value]] = {value: {} for value in self._constants}
        self._copies |= {value: {_FULL: value} for value in graph.inputs if value.dtype == _FULL}

    def run(self) -> None:
        for node in list(self._graph):
            element = _FULL if self._stays_in_fp32(node) else _HALF
            for slot, value in enumerate(node.inputs):
                if value in self._copies:
                    is_resize_setting = node.op_type == "Resize" and slot > 0
                    node.replace_input_with(slot, self._as_type(value, _FULL if is_resize_setting else element, node))
            for output in node.outputs:
                if output.name in self._floats:
                    self._set_type(node, output, element)
        for value in self._constants.keys() - self._read_by_subgraphs:
            del self._graph.initializers[str(value.name)]

    def _stays_in_fp32(self, node: ir.Node) -> bool:
        if node.op_type in self._always_fp32 or metadata.is_kept_in_fp32(node) or touches(node, self._kept_in_fp32):
            return True
        if node in self._fused or not self._fused.isdisjoint(node.successors()):
            return True
        if not self._read_by_subgraphs.isdisjoint(node.outputs):
            return True
        return metadata.origin_of(node) == "traced" and not self._traced_node_suits_fp16(node)

    def _traced_node_suits_fp16(self, node: ir.Node) -> bool:
        computed = [value for value in node.inputs if value and value in self._copies and value not in self._constants]
        if node.op_type in _PRODUCTS:
            # TensorRT fails to build an attention with a cast after its softmax.
            return not any(_is_softmax(value) for value in computed if _HALF not in self._copies[value])
        types = {next(iter(self._copies[value])) for value in computed}
        return metadata.allows_fp16(node) or (node.op_type in _FOLLOWERS and types == {_HALF})

    def _as_type(self, value: ir.Value, element: ir.DataType, reader: ir.Node) -> ir.Value:
        copies = self._copies[value]
        if element not in copies:
            copy = copies[element] = ir.val(f"{value.name}/{'fp16' if element == _HALF else 'float'}")
            if value in self._constants:
                copy.const_value = ir.tensor(self._constants[value].astype(element.numpy()), name=copy.name)
                self._graph.register_initializer(copy)
            else:
                self._graph.insert_before(reader, cast(value, copy, element))
        return copies[element]

    def _set_type(self, node: ir.Node, output: ir.Value, element: ir.DataType) -> None:
        self._copies[output] = {element: output}
        if output.is_graph_output() and element == _HALF:
            published = self._copies[output][_FULL] = ir.val(output.name, _FULL, output.shape)
            self._graph.outputs[self._graph.outputs.index(output)] = published
            output.name = f"{output.name}/fp16"
            self._graph.insert_after(node, cast(output, published, _FULL))
        output.dtype = element
