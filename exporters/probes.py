"""Editing a graph so that it shows its inner tensors as it runs."""

from __future__ import annotations

from collections.abc import Iterable
from copy import deepcopy

import onnx
import onnx_ir as ir
from onnx.helper import make_node, make_tensor_value_info


def probe_name(name: str) -> str:
    return f"probe/{name}"


def probed(model: ir.Model | onnx.ModelProto, names: Iterable[str], any_batch: bool, peaks: bool = False) -> bytes:
    """A serialised copy with one more output for each of these tensors: as float32, or only its largest magnitude.

    `any_batch` lets the copy take every batch size, which is sound only if no node depends on it.
    """
    # The copy goes straight to a runtime, and editing it as protobuf is several times as fast.
    copy = ir.to_proto(model) if isinstance(model, ir.Model) else deepcopy(model)
    graph = copy.graph
    if any_batch:
        _free_batch(graph)
    places = {name: index + 1 for index, node in enumerate(graph.node) for name in node.output}
    added = []
    for name in names:
        probe = probe_name(name)
        as_float = f"{probe}/float" if peaks else probe
        nodes = [make_node("Cast", [name], [as_float], to=onnx.TensorProto.FLOAT)]
        if peaks:
            nodes.append(make_node("Abs", [as_float], [f"{probe}/abs"]))
            nodes.append(make_node("ReduceMax", [f"{probe}/abs"], [probe], keepdims=0))
        added.append((places.get(name, 0), nodes))
        graph.output.append(make_tensor_value_info(probe, onnx.TensorProto.FLOAT, None))
    # Each probe follows its tensor's node, so that the tensor can be freed as early as without it.
    for place, nodes in sorted(added, key=lambda entry: -entry[0]):
        for node in reversed(nodes):
            graph.node.insert(place, node)
    return copy.SerializeToString()


def _free_batch(graph: onnx.GraphProto) -> None:
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    for value in graph.value_info:
        value.type.tensor_type.ClearField("shape")
