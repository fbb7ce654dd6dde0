"""Looking inside a graph as it runs."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import TensorProto, helper

from swin_deploy.images.feed import Feed
from swin_deploy.runners.onnxruntime import open_session
from swin_deploy.values.spec import INPUT_NAME


def with_outputs(model: onnx.ModelProto, names: Iterable[str], peaks: bool = False) -> bytes:
    """The model with more outputs: each tensor as float32, or only its largest magnitude."""
    graph = model.graph
    nodes, outputs = len(graph.node), len(graph.output)
    for name in names:
        steps = [("Cast", {"to": TensorProto.FLOAT})] + [("Abs", {}), ("ReduceMax", {"keepdims": 0})] * peaks
        value = name
        for position, (kind, attributes) in enumerate(steps, 1):
            result = f"probe/{name}" if position == len(steps) else f"probe/{name}/{kind}"
            graph.node.append(helper.make_node(kind, [value], [result], **attributes))
            value = result
        graph.output.append(helper.make_tensor_value_info(value, TensorProto.FLOAT, None))
    probed = model.SerializeToString()
    del graph.node[nodes:], graph.output[outputs:]
    return probed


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
