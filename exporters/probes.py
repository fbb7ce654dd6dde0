"""Editing a graph so that it shows its inner tensors as it runs."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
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
    add_probes(copy.graph, names, any_batch, peaks)
    return copy.SerializeToString()


def add_probes(graph: onnx.GraphProto, names: Iterable[str], any_batch: bool, peaks: bool = False) -> None:
    """As `probed`, in place."""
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


def piece_of(model: onnx.ModelProto, names: Iterable[str], known: Container[str]) -> tuple[onnx.ModelProto, list[str]]:
    """A copy with only what leads to these tensors, and with no outputs yet.

    It lacks the nodes that make the `known` tensors, so also returns which of those it must be given.
    """
    graph = model.graph
    needed = set(names)
    nodes = []
    given = []
    for node in reversed(graph.node):
        results = [name for name in node.output if name and name in needed]
        if all(name in known for name in results):
            given += results
        else:
            nodes.append(node)
            needed.update(_names_read(node))
    piece = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions)
    piece.graph.name = graph.name
    piece.graph.input.extend(graph.input)
    piece.graph.node.extend(reversed(nodes))
    piece.graph.initializer.extend(tensor for tensor in graph.initializer if tensor.name in needed)
    piece.graph.value_info.extend(value for value in graph.value_info if value.name in needed)
    return piece, given


def _names_read(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _names_read(inner)


def _free_batch(graph: onnx.GraphProto) -> None:
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    for value in graph.value_info:
        value.type.tensor_type.ClearField("shape")
