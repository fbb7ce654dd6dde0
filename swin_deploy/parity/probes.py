"""Looking inside a graph as it runs."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx
import onnx_ir as ir

from swin_deploy.images.feed import Feed
from swin_deploy.runners.onnxruntime import open_session
from swin_deploy.values.spec import INPUT_NAME


def with_outputs(model: onnx.ModelProto, names: Iterable[str], peaks: bool = False) -> bytes:
    """The model with more outputs: each tensor as float32, or only its largest magnitude."""
    probed = ir.from_proto(model)
    graph = probed.graph
    values = {value.name: value for node in graph for value in node.outputs}
    steps: list[tuple[str, dict[str, int]]] = [("Cast", {"to": ir.DataType.FLOAT})]
    steps += [("Abs", {}), ("ReduceMax", {"keepdims": 0})] * peaks
    for name in names:
        value = values[name]
        for kind, attributes in steps:
            source, value = value, ir.val(f"probe/{name}/{kind}", ir.DataType.FLOAT)
            graph.append(ir.node(kind, [source], attributes, outputs=[value], name=value.name))
        value.name = f"probe/{name}"
        graph.outputs.append(value)
    return ir.to_proto(probed).SerializeToString()


def measure_peaks(model: onnx.ModelProto, element: int, feeds: Iterable[Feed]) -> dict[str, float]:
    """The largest magnitude, over all images, of each computed tensor of this element type."""
    types = {value.name: value.type.tensor_type.elem_type for value in (*model.graph.value_info, *model.graph.output)}
    names = [name for node in model.graph.node for name in node.output if types[name] == element]
    session = open_session(with_outputs(model, names, peaks=True))
    peaks = np.zeros(len(names))
    for feed in feeds:
        for batch in feed.batches("Measuring ranges", sizes=[1]):
            inputs = {INPUT_NAME: feed.signature.filled(batch.graph_input)}
            peaks = np.maximum(peaks, session.run([f"probe/{name}" for name in names], inputs))
    return dict(zip(names, peaks.tolist(), strict=True))
