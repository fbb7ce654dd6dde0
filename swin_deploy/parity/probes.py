"""Looking inside a graph as it runs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir

from swin_deploy.images.feed import Feed
from swin_deploy.runners.onnxruntime import open_session
from swin_deploy.values.spec import INPUT_NAME, Arrays


def add_probes(model: ir.Model, values: Iterable[ir.Value], peaks: bool = False) -> None:
    """Add an output `probe/NAME` for each value: the tensor as float32, or only its largest magnitude."""
    steps: list[tuple[str, dict[str, int]]] = [("Cast", {"to": ir.DataType.FLOAT})]
    steps += [("Abs", {}), ("ReduceMax", {"keepdims": 0})] * peaks
    for value in values:
        name = f"probe/{value.name}"
        for kind, attributes in steps:
            source, value = value, ir.val(f"{name}/{kind}", ir.DataType.FLOAT)
            model.graph.append(ir.node(kind, [source], attributes, outputs=[value], name=value.name))
        value.name = name
        model.graph.outputs.append(value)


def free_batch(model: ir.Model) -> None:
    """Let a graph take any batch. No node depends on the batch, so only the declared shapes change."""
    ends = {*model.graph.inputs, *model.graph.outputs}
    for value in (*model.graph.inputs, *(value for node in model.graph for value in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape(["batch", *value.shape[1:]]) if value in ends else None


def serialised(model: ir.Model) -> bytes:
    return ir.to_proto(model).SerializeToString()


def with_outputs(model: onnx.ModelProto, names: Iterable[str], peaks: bool = False, free: bool = True) -> bytes:
    """A copy with a probe on each of these tensors. A graph with traced nodes cannot be `free` of its batch."""
    probed = ir.from_proto(model)
    values = {value.name: value for node in probed.graph for value in node.outputs}
    add_probes(probed, (values[name] for name in names), peaks)
    if free:
        free_batch(probed)
    return serialised(probed)


def measure_peaks(
    model: onnx.ModelProto, element: int, feeds: Iterable[Feed], examples: Arrays | None = None
) -> dict[str, float]:
    """The largest magnitude, over all images, of each computed tensor of this element type.

    The name of one inside a fused node starts with that of the node.
    """
    model, folded = _inlined(model) if model.functions else (model, set())
    types = {value.name: value.type.tensor_type.elem_type for value in (*model.graph.value_info, *model.graph.output)}
    names = [name for node in model.graph.node for name in node.output if types.get(name) == element]
    names = [name for name in names if name not in folded]
    feeds = list(feeds)
    signature = feeds[0].signature
    session = open_session(
        with_outputs(model, names, peaks=True, free=not signature.whole), ranged=True, optimise=False
    )
    peaks = np.zeros(len(names))
    for feed in feeds:
        for inputs in single_inputs(feed, examples, "Measuring ranges"):
            peaks = np.maximum(peaks, session.run([f"probe/{name}" for name in names], inputs))
    return dict(zip(names, peaks.tolist(), strict=True))


def single_inputs(feed: Feed, examples: Arrays | None, title: str) -> Iterator[Arrays]:
    """A graph's inputs for each image: a batch of one, or for a whole model its smallest batch."""
    signature = feed.signature
    for images in feed.batches(title, [1]) if signature.whole else feed.singles(title):
        x = signature.filled(images.graph_input) if signature.whole else images.graph_input
        yield {INPUT_NAME: x, **signature.repeated(examples or {}, len(x))}


def _inlined(model: onnx.ModelProto) -> tuple[onnx.ModelProto, set[str]]:
    """The graph as a stock session runs it, and the tensors inside fused nodes that do not depend on the image."""
    owners = {name: node for node in model.graph.node for name in node.output}
    flat, renamed, owner = onnx.inliner.inline_local_functions(model), dict[str, str](), ""
    for node in reversed(flat.graph.node):  # A function's result is its last node's.
        if node.output[0] in owners:
            owner = owners[node.output[0]].name
        else:
            renamed |= {name: f"{owner}/{name}" for name in node.output}
    derived = {value.name for value in flat.graph.input} | owners.keys()
    for node in flat.graph.node:
        for names in (node.input, node.output):
            names[:] = [renamed.get(name, name) for name in names]
        if not derived.isdisjoint(node.input):
            derived.update(node.output)
    return onnx.shape_inference.infer_shapes(flat), set(renamed.values()) - derived
