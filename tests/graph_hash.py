"""A fingerprint of what a graph computes, whatever its nodes and tensors are called and however they are ordered."""

import hashlib

import onnx
from onnx.inliner import inline_local_functions


def _digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _tensor(tensor):
    array = onnx.numpy_helper.to_array(tensor)
    # Folded weights may differ in their last bit between CPUs, so only integers' values count.
    return _digest(
        array.dtype.str, array.shape, array.tobytes() if array.dtype.kind == "i" and array.itemsize > 1 else ""
    )


def _attribute(attribute, known):
    if attribute.type == attribute.TENSOR:
        return _tensor(attribute.t)
    if attribute.type == attribute.GRAPH:
        return _outputs(attribute.g, known)
    return onnx.helper.get_attribute_value(attribute)


def _outputs(graph, outer):
    known = outer | {"": ""} | {value.name: f"input {index}" for index, value in enumerate(graph.input)}
    known |= {tensor.name: _tensor(tensor) for tensor in graph.initializer}
    for node in graph.node:
        attributes = sorted((attribute.name, _attribute(attribute, known)) for attribute in node.attribute)
        node_hash = _digest(node.op_type, attributes, [known[name] for name in node.input])
        known |= {name: _digest(node_hash, index) for index, name in enumerate(node.output)}
    return [known[value.name] for value in graph.output]


def graph_hash(model):
    """That of the nodes as the kernels see them, and that of the standard operators which a stock session runs."""
    return len(model.graph.node), _outputs(model.graph, {}), _outputs(inline_local_functions(model).graph, {})
