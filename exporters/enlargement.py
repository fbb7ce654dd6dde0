"""Finding the resize that ends a segmenter's graph, so that a runner can take the scores from before it."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from swin_deploy.bundle.decoding import Enlargement, Sampling
from swin_deploy.exporters import metadata
from swin_deploy.exporters.builder import Graph
from swin_deploy.kernels.contract import DOMAIN

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
# In the order in which the kernels number them: the mode and the coordinates of ONNX's Resize for each.
_SAMPLINGS: dict[tuple[str, str], Sampling] = {
    ("nearest", "asymmetric"): "nearest",
    ("linear", "half_pixel"): "linear",
    ("linear", "align_corners"): "corners",
}


def find_enlargement(model: ir.Model, output: str, switched: bool) -> Enlargement | None:
    """If `switched`, the graph gets a constant that a runner can set to false, to leave the resize next to no work.

    ONNX Runtime runs every node, whichever outputs are fetched.
    """
    graph = model.graph
    chain = _back_to_resize(next(value for value in graph.outputs if value.name == output))
    resize = chain[-1].producer()
    if not resize or not (sampling := _sampling(resize)):
        return None
    scores = resize.inputs[0]
    element = chain[-1].dtype or ir.DataType.FLOAT
    if not scores or not scores.producer() or scores.is_graph_output() or element not in _FLOATS:
        return None
    switch = None
    if switched:
        switch = _add_switch(graph, resize, f"{output}/is_enlarged")
        for value in chain[1:]:
            value.shape = None
    return Enlargement(str(scores.name), element.numpy().name, sampling, switch)


def _back_to_resize(output: ir.Value) -> list[ir.Value]:
    """The output, and each value before it that is handed on unchanged and that nothing else reads."""
    chain = [output]
    while (node := chain[-1].producer()) and _hands_on(node) and (source := node.inputs[0]):
        readers = [reader for reader in source.consumers() if not _is_guard(reader, "Shape")]
        if readers != [node] or source.is_graph_output():
            break
        chain.append(source)
    return chain


def _hands_on(node: ir.Node) -> bool:
    if node.op_type == "Cast":
        return node.attributes.get_int("to") in _FLOATS
    return node.op_type == "Identity" or _is_guard(node, "Reshape")


def _is_guard(node: ir.Node, operator: str) -> bool:
    """A guard on the trace's sizes reshapes an output to its own shape."""
    return node.op_type == operator and metadata.origin_of(node) == "geometry"


def _sampling(node: ir.Node) -> Sampling | None:
    attributes = node.attributes
    if node.domain == DOMAIN and node.op_type.endswith("ResizePlanes"):
        return list(_SAMPLINGS.values())[attributes["sampling"].as_int()]
    if node.op_type != "Resize" or attributes.get_int("antialias") or "axes" in attributes:
        return None
    if len(node.inputs) == 3:  # With factors that are not whole, the sampling follows them and not the rounded size.
        factors = ir.convenience.get_const_tensor(node.inputs[2]) if node.inputs[2] else None
        if factors is None or (factors.numpy() % 1).any():
            return None
    mode = attributes.get_string("mode", "nearest")
    if mode == "nearest" and attributes.get_string("nearest_mode") != "floor":
        return None
    return _SAMPLINGS.get((mode, attributes.get_string("coordinate_transformation_mode", "half_pixel")))


def _add_switch(graph: ir.Graph, resize: ir.Node, name: str) -> str:
    """While it is false, the result's rows and columns, or else their factors, are 1. Any runtime folds it away."""
    g = Graph("enlargement", graph.opset_imports[""], taken=set(ir.convenience.create_value_mapping(graph)))
    slot = len(resize.inputs) - 1
    setting = resize.inputs[slot]
    assert setting
    element = np.int32 if resize.domain == DOMAIN else np.float32 if slot == 2 else np.int64
    with g.geometry():
        is_kept = g.parameter(name, np.array(True))
        if resize.domain != DOMAIN:  # It has a setting for the images and the classes too.
            is_kept = g.op("Or", is_kept, np.array([True, True, False, False]))
        chosen = g.op("Where", is_kept, g.adopt(setting), np.array(1, element))
    resize.replace_input_with(slot, g.value(chosen))
    graph.insert_before(resize, g.nodes)
    for initializer in g.initializers():
        graph.register_initializer(initializer)
    return name
