"""Give fused FP32 nodes FP16 weights. That makes each the operator whose kernel computes in int16."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedFunctionsPass

from swin_deploy.exporters.builder import KEEP_FP32
from swin_deploy.kernels.contract import DOMAIN, FLOAT, HALF, OPERATORS, WIDENED

# Images that were not measured may give larger values, so stay this far below the largest FP16 number.
HEADROOM = 4
HIGHEST = float(np.finfo(np.float16).max) / HEADROOM
# A tensor whose peak is below this has most of its values among the subnormals.
_LOWEST = 2.0**-11
_HALF, _FULL = ir.DataType.FLOAT16, ir.DataType.FLOAT


def survives(peak: float) -> bool:
    """Whether FP16 suits a tensor with this largest magnitude."""
    return peak == 0 or _LOWEST <= peak <= HIGHEST


def cast(source: ir.Value, result: ir.Value, element: ir.DataType) -> ir.Node:
    result.dtype, result.shape = element, source.shape
    return ir.node("Cast", [source], {"to": element}, outputs=[result], name=result.name)


def halve_fused(model: ir.Model, suits: Callable[[ir.Node], bool] = lambda node: True, widened: bool = False) -> None:
    """Convert each node that suits, unless a weight would not survive.

    Its standard operators compute in FP16, or if `widened` in float32. Its input and output stay float32.
    """
    graph = model.graph
    for node in [node for node in graph if node.domain == DOMAIN and FLOAT in node.op_type and suits(node)]:
        variant, kind = node.op_type.split(FLOAT)
        elements = list(OPERATORS[HALF + kind].tensors.values())
        weights = {slot: v for slot, v in enumerate(node.inputs) if elements[slot] == "h" and v}
        arrays = {slot: v.const_value.numpy() for slot, v in weights.items() if v.const_value}
        if not all(survives(float(np.abs(array).max())) for array in arrays.values()):
            continue
        function, node.op_type = model.functions[node.op_identifier()], WIDENED * widened + variant + HALF + kind
        if node.op_identifier() not in model.functions:
            body = ir.serde.deserialize_function(ir.serde.serialize_function(function))
            body.name = node.op_type
            _retype(body, node, elements, _FULL if widened else _HALF)
            model.functions[node.op_identifier()] = body
        for slot, value in weights.items():
            if (name := f"{value.name}/fp16") not in graph.initializers:
                graph.register_initializer(ir.val(name, const_value=ir.tensor(arrays[slot].astype("f2"), name=name)))
            node.replace_input_with(slot, graph.initializers[name])
            if not value.uses():
                del graph.initializers[str(value.name)]
    RemoveUnusedFunctionsPass()(model)


def _retype(body: ir.Function, call: ir.Node, elements: list[str], element: ir.DataType) -> None:
    """What derives from the tokens is computed as `element`. The rest keeps its type, so that any runtime folds it."""
    types = {v: {"f": _FULL, "h": _HALF}.get(letter) for v, letter in zip(body.inputs, elements, strict=True)}
    derived, copies = {body.inputs[0]}, dict[ir.Value, ir.Value]()
    for node in list(body):
        if node.op_type == "Constant":
            tensor = call.attributes[str(node.attributes["value"].ref_attr_name)].as_tensor()
            types[node.outputs[0]] = _FULL if tensor.dtype == _FULL else None
            continue
        if not derived.isdisjoint(node.inputs):
            derived.update(node.outputs)
            wanted = _FULL if str(node.name).startswith(f"{KEEP_FP32}/") else element
            for slot, value in enumerate(node.inputs):
                if value and types[value] not in (None, wanted):
                    if value not in copies:
                        copies[value] = ir.val(f"{value.name}/{wanted.name.lower()}")
                        types[copies[value]] = wanted
                        body.insert_before(node, cast(value, copies[value], wanted))
                    node.replace_input_with(slot, copies[value])
        first = node.inputs[0]
        types[node.outputs[0]] = types[first] if first else None
    if types[result := body.outputs[0]] == _HALF:
        body.outputs[0], result.name = ir.val(result.name), f"{result.name}/float16"
        body.append(cast(result, body.outputs[0], _FULL))
    for value in types.keys() | set(body.outputs):
        value.type = None  # IR version 8 has no place for the types inside a function.
