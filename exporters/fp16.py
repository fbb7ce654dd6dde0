"""Convert a graph to FP16, node by node, except where the measured values would not survive.

A CPU runs FP16 graphs in float32 and so hides overflow; the decision therefore rests on peaks measured in
the FP32 graph. Inputs and outputs stay float32.
"""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir

from swin_deploy.exporters.fp16_fused import HEADROOM as HEADROOM
from swin_deploy.exporters.fp16_fused import HIGHEST, cast, halve_fused, survives
from swin_deploy.exporters.layers import KEEP_FP32
from swin_deploy.kernels.contract import DOMAIN
from swin_deploy.values.network import TRACED

# A traced model also computes coordinates and sizes in floats. So only its products become FP16, and these
# operators where all that they read already is.
_PRODUCTS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
_FOLLOWERS = {
    *("Add", "Sub", "Mul", "Div", "Relu", "LeakyRelu", "Erf", "Tanh", "Softmax", "BatchNormalization"),
    *("LayerNormalization", "Resize", "MaxPool", "Reshape", "Transpose", "Concat", "Slice", "Split", "DepthToSpace"),
}
_HALF, _FULL = ir.DataType.FLOAT16, ir.DataType.FLOAT


def to_fp16(model: onnx.ModelProto, peaks: dict[str, float]) -> tuple[onnx.ModelProto, list[str]]:
    """Return the FP16 graph, and the tensors that were kept in FP32 for their range.

    `peaks` has the largest magnitude of each float tensor that a node computes, inside fused nodes too.
    """
    result = ir.from_proto(model)
    graph = result.graph
    constants = {
        value: value.const_value.numpy()
        for value in graph.initializers.values()
        if value.const_value is not None and value.const_value.dtype == _FULL
    }
    unsafe = {name for name, peak in peaks.items() if not survives(peak)}
    unsafe |= {str(value.name) for value, array in constants.items() if np.abs(array).max(initial=0) > HIGHEST}

    def all_safe(node: ir.Node) -> bool:
        outside = {value.name for value in (*node.inputs, *node.outputs) if value}
        return not any(name in outside or name.startswith(f"{node.name}/") for name in unsafe)

    halve_fused(result, all_safe)
    # A fused node takes and gives float32. Around FP16 operators, ONNX Runtime drops each pair of casts that meet.
    fused = {node for node in graph if node.domain == DOMAIN or node.op_type == "If"}
    constants = {value: array for value, array in constants.items() if value.is_initializer()}
    # Opset 19 is the first whose Q/DQ takes FP16.
    pinned = {"Cast", "Shape"} | ({"QuantizeLinear", "DequantizeLinear"} if graph.opset_imports[""] < 19 else set())
    # Each float tensor, in the element types that it exists in so far.
    copies: dict[ir.Value, dict[ir.DataType, ir.Value]] = {value: {} for value in constants}
    copies |= {value: {_FULL: value} for value in graph.inputs if value.dtype == _FULL}

    def as_type(value: ir.Value, element: ir.DataType, reader: ir.Node) -> ir.Value:
        if element not in copies[value]:
            copy = copies[value][element] = ir.val(f"{value.name}/{'fp16' if element == _HALF else 'float'}")
            if value in constants:
                copy.const_value = ir.tensor(constants[value].astype(element.numpy()), name=copy.name)
                graph.register_initializer(copy)
            else:
                graph.insert_before(reader, cast(value, copy, element))
        return copies[value][element]

    captured = {value for node in graph.all_nodes() if node.graph is not graph for value in node.inputs}
    for node in list(graph):
        names = {value.name for value in (*node.inputs, *node.outputs) if value}
        full = node.op_type in pinned or f"/{KEEP_FP32}/" in str(node.name) or bool(unsafe & names)
        full = full or node in fused or not fused.isdisjoint(node.successors())
        if str(node.name).startswith(TRACED) and node.op_type not in _PRODUCTS:
            computed = [value for value in node.inputs if value in copies and value not in constants]
            follows = computed and all(next(iter(copies[value])) == _HALF for value in computed)
            full = full or not (follows and node.op_type in _FOLLOWERS)
        elif str(node.name).startswith(TRACED):  # TensorRT fails to build an attention with a cast after its softmax.
            sources = (value.producer() for value in node.inputs if value in copies and _HALF not in copies[value])
            full = full or any(source and source.op_type == "Softmax" for source in sources)
        element = _FULL if full or captured.intersection(node.outputs) else _HALF
        for slot, value in enumerate(node.inputs):
            if value in copies:
                node.replace_input_with(
                    slot, as_type(value, _FULL if node.op_type == "Resize" and slot else element, node)
                )
        for output in (output for output in node.outputs if output.name in peaks):
            copies[output] = {element: output}
            if not output.is_graph_output():
                output.dtype = element
            elif element == _HALF:
                published = copies[output][_FULL] = ir.val(output.name, _FULL, output.shape)
                graph.outputs[graph.outputs.index(output)] = published
                output.name, output.dtype = f"{output.name}/fp16", _HALF
                graph.insert_after(node, cast(output, published, _FULL))
    for value in constants.keys() - captured:
        del graph.initializers[str(value.name)]
    return ir.to_proto(result), sorted(unsafe)
