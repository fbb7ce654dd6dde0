"""Give fused FP32 nodes FP16 weights. That makes each the operator whose kernel computes in int16."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedFunctionsPass

from swin_deploy.bundle.precision_plan import LayerPlan
from swin_deploy.exporters import metadata
from swin_deploy.kernels.contract import DOMAIN, FLOAT, HALF, OPERATORS, WIDENED

# Images that were not measured may give larger values, so stay this far below the largest FP16 number.
HEADROOM = 4
HIGHEST = float(np.finfo(np.float16).max) / HEADROOM
# A tensor whose peak is below this has most of its values among the subnormals.
_LOWEST = 2.0**-11
_HALF = ir.DataType.FLOAT16
_FULL = ir.DataType.FLOAT
# For each fused operator with FP32 weights: the variant in its name, and its twin with FP16 weights.
_TWINS = {
    variant + name: (variant, name.replace(FLOAT, HALF))
    for name, operator in OPERATORS.items()
    if name.startswith(FLOAT)
    for variant in operator.variants
}


def survives(peak: float) -> bool:
    """Whether FP16 suits a tensor with this largest magnitude."""
    return peak == 0 or _LOWEST <= peak <= HIGHEST


def cast(source: ir.Value, result: ir.Value, element: ir.DataType) -> ir.Node:
    result.dtype = element
    result.shape = source.shape
    return ir.node("Cast", [source], {"to": element}, outputs=[result], name=result.name)


def weights_survive(node: ir.Node) -> bool:
    """Whether this is a fused FP32 node, all of whose linear layers' weights FP16 can hold."""
    if node.domain != DOMAIN or node.op_type not in _TWINS:
        return False
    return all(survives(float(np.abs(_array(weight)).max())) for weight in _weights(node).values())


def convert_fused_nodes(model: ir.Model, plan: LayerPlan, compute_in_fp32: bool) -> None:
    """Convert each fused node whose layers the plan puts in FP16. Its input and output stay float32.

    Its standard operators then compute in FP16, or in float32 from the FP16 weights if `compute_in_fp32`.
    """
    for node in model.graph:
        if node.domain == DOMAIN and {plan[name] for name in metadata.layers_of(node)} == {"fp16"}:
            _convert(model, node, compute_in_fp32)
    RemoveUnusedFunctionsPass()(model)


def _weights(node: ir.Node) -> dict[int, ir.Value]:
    """The inputs that the node's twin takes in FP16, by their position."""
    _, twin = _TWINS[node.op_type]
    pairs = zip(node.inputs, OPERATORS[twin].tensors.values(), strict=True)
    return {slot: value for slot, (value, element) in enumerate(pairs) if value and element == "h"}


def _array(initializer: ir.Value) -> np.ndarray:
    assert initializer.const_value is not None
    return initializer.const_value.numpy()


def _convert(model: ir.Model, node: ir.Node, compute_in_fp32: bool) -> None:
    graph = model.graph
    variant, twin = _TWINS[node.op_type]
    weights = _weights(node)
    function = model.functions[node.op_identifier()]
    node.op_type = WIDENED + variant + twin if compute_in_fp32 else variant + twin
    if node.op_identifier() not in model.functions:
        body = ir.serde.deserialize_function(ir.serde.serialize_function(function))
        body.name = node.op_type
        _retype(body, node, list(OPERATORS[twin].tensors.values()), _FULL if compute_in_fp32 else _HALF)
        model.functions[node.op_identifier()] = body
    for slot, weight in weights.items():
        name = f"{weight.name}/fp16"
        if name not in graph.initializers:
            tensor = ir.tensor(_array(weight).astype(np.float16), name=name)
            graph.register_initializer(ir.val(name, const_value=tensor))
        node.replace_input_with(slot, graph.initializers[name])
        if not weight.uses():
            del graph.initializers[str(weight.name)]


def _retype(body: ir.Function, call: ir.Node, input_elements: list[str], element: ir.DataType) -> None:
    """What derives from the tokens is computed as `element`. The rest keeps its type, so that any runtime folds it."""
    # The type of each float value. That of any other is None.
    types = {
        value: {"f": _FULL, "h": _HALF}.get(letter) for value, letter in zip(body.inputs, input_elements, strict=True)
    }
    derived = {body.inputs[0]}
    copies: dict[ir.Value, ir.Value] = {}
    for node in list(body):
        if node.op_type == "Constant":
            tensor = call.attributes[str(node.attributes["value"].ref_attr_name)].as_tensor()
            types[node.outputs[0]] = _FULL if tensor.dtype == _FULL else None
            continue
        if not derived.isdisjoint(node.inputs):
            derived.update(node.outputs)
            wanted = _FULL if metadata.is_kept_in_fp32(node) else element
            for slot, value in enumerate(node.inputs):
                if not value or types[value] in (None, wanted):
                    continue
                if value not in copies:
                    copies[value] = ir.val(f"{value.name}/{wanted.name.lower()}")
                    types[copies[value]] = wanted
                    body.insert_before(node, cast(value, copies[value], wanted))
                node.replace_input_with(slot, copies[value])
        first = node.inputs[0]
        gives_integers = node.op_type in ("Shape", "Cast")
        types[node.outputs[0]] = types[first] if first and not gives_integers else None
    result = body.outputs[0]  # Any further result is computed in float32.
    if types[result] == _HALF:
        body.outputs[0] = ir.val(result.name)
        result.name = f"{result.name}/float16"
        body.append(cast(result, body.outputs[0], _FULL))
    for value in types.keys() | set(body.outputs):
        value.type = None  # IR version 8 has no place for the types inside a function.
