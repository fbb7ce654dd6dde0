"""Convert a graph to FP16, node by node, except where the measured values would not survive.

A CPU runs FP16 graphs in float32 and so hides overflow; the decision therefore rests on peaks measured in
the FP32 graph. Inputs and outputs stay float32.
"""

from __future__ import annotations

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from swin_deploy.exporters.layers import KEEP_FP32

# Images that were not measured may give larger values, so stay this far below the largest FP16 number.
HEADROOM = 4
_HIGHEST = float(np.finfo(np.float16).max) / HEADROOM
# A tensor whose peak is below this has most of its values among the subnormals.
_LOWEST = 2.0**-11
_HALF, _FULL = TensorProto.FLOAT16, TensorProto.FLOAT


def to_fp16(model: onnx.ModelProto, peaks: dict[str, float]) -> tuple[onnx.ModelProto, list[str]]:
    """Return the FP16 graph, and the tensors that were kept in FP32 for their range.

    `peaks` has the largest magnitude of each float tensor that a node computes.
    """
    source = model.graph
    constants = {tensor.name: tensor for tensor in source.initializer if tensor.data_type == _FULL}
    unsafe = {name for name, peak in peaks.items() if not (peak == 0 or _LOWEST <= peak <= _HIGHEST)}
    unsafe |= {name for name, t in constants.items() if np.abs(numpy_helper.to_array(t)).max() > _HIGHEST}
    outputs = {value.name for value in source.output}
    # Opset 19 is the first whose Q/DQ takes FP16.
    opset = next(entry.version for entry in model.opset_import if not entry.domain)
    pinned = {"Cast"} | ({"QuantizeLinear", "DequantizeLinear"} if opset < 19 else set())

    result = onnx.ModelProto(ir_version=model.ir_version, producer_name=model.producer_name)
    result.opset_import.extend(model.opset_import)
    graph = result.graph
    graph.name = source.name
    graph.input.extend(source.input)
    graph.output.extend(source.output)
    graph.initializer.extend(tensor for tensor in source.initializer if tensor.name not in constants)
    # The name under which each float tensor exists, by element type.
    copies: dict[str, dict[int, str]] = {name: {} for name in constants}
    copies |= {v.name: {_FULL: v.name} for v in source.input if v.type.tensor_type.elem_type == _FULL}

    def as_type(name: str, element: int, cast_name: str | None = None) -> str:
        if name not in copies:
            return name
        if element not in copies[name]:
            copy = cast_name or f"{name}/{'fp16' if element == _HALF else 'float'}"
            if name in constants:
                array = numpy_helper.to_array(constants[name]).astype(helper.tensor_dtype_to_np_dtype(element))
                graph.initializer.append(numpy_helper.from_array(array, copy))
            else:
                graph.node.append(helper.make_node("Cast", list(copies[name].values()), [copy], copy, to=element))
            copies[name][element] = copy
        return copies[name][element]

    for node in source.node:
        full = node.op_type in pinned or f"/{KEEP_FP32}/" in node.name or unsafe & {*node.input, *node.output}
        element = _FULL if full else _HALF
        inputs = [as_type(name, element) for name in node.input]
        (name,) = node.output
        written = f"{name}/fp16" if name in outputs and element == _HALF else name
        graph.node.append(node)
        graph.node[-1].input[:], graph.node[-1].output[:] = inputs, [written]
        if name in peaks:
            copies[name] = {element: written}
        if name in outputs:
            as_type(name, _FULL, name)
    return result, sorted(unsafe)
