"""Editing a graph so that it shows its inner tensors as it runs."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from swin_deploy.exporters import metadata
from swin_deploy.moved import forwarded

__getattr__ = forwarded(__name__, with_outputs="compat.graphs", measure_peaks="compat.graphs")


def probe_name(name: str) -> str:
    return f"probe/{name}"


def probed(model: ir.Model, names: Iterable[str], any_batch: bool, peaks: bool = False) -> bytes:
    """A serialised copy with one more output for each of these tensors: as float32, or only its largest magnitude.

    `any_batch` lets the copy take every batch size, which is sound only if no node depends on it.
    """
    model = model.clone()
    values = {value.name: value for node in model.graph for value in node.outputs}
    steps: list[tuple[str, dict[str, int]]] = [("Cast", {"to": ir.DataType.FLOAT})]
    if peaks:
        steps += [("Abs", {}), ("ReduceMax", {"keepdims": 0})]
    for name in names:
        value = values[name]
        for kind, attributes in steps:
            result = ir.val(f"{probe_name(name)}/{kind}", ir.DataType.FLOAT)
            model.graph.append(ir.node(kind, [value], attributes, outputs=[result], name=result.name))
            value = result
        value.name = probe_name(name)
        model.graph.outputs.append(value)
    if any_batch:
        _free_batch(model.graph)
    metadata.strip(model)
    return ir.to_proto(model).SerializeToString()


def _free_batch(graph: ir.Graph) -> None:
    ends = {*graph.inputs, *graph.outputs}
    for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape(["batch", *value.shape[1:]]) if value in ends else None
