"""Which tensors of a graph depend on the inputs' values, and which have a shape that does."""

from __future__ import annotations

import onnx_ir as ir

# The shape of these operators' results follows the values of all their inputs.
_COUNTING = {"NonZero", "NonMaxSuppression", "Unique", "Compress", "Range", "ConstantOfShape", "If", "Loop"}
# That of these follows the values of every input but the first.
_SHAPED_BY_INPUTS = {
    "Slice",
    "Reshape",
    "Expand",
    "Tile",
    "TopK",
    "Pad",
    "Resize",
    "Split",
    "SplitToSequence",
    "OneHot",
}


class Dependence:
    """One pass over a graph whose shapes have been inferred.

    on_values: the tensors whose values depend on those of an input, and not only on its shape.
    ragged: the tensors whose shape does, such as a list of detections.
    """

    def __init__(self, graph: ir.Graph) -> None:
        self.on_values: set[ir.Value | None] = set(graph.inputs)
        self.ragged: set[ir.Value | None] = set()
        for node in graph:
            inputs = read_by(node)
            if self._values_follow(node, inputs):
                self.on_values.update(node.outputs)
            if self._shape_follows(node, inputs):
                ragged = [value for value in node.outputs if value.shape is None or not value.shape.is_static()]
                self.ragged.update(ragged)
                self.on_values.update(ragged)

    def _values_follow(self, node: ir.Node, inputs: list[ir.Value]) -> bool:
        if node.op_type in ("Shape", "Size"):
            return inputs[0] in self.ragged
        return not self.on_values.isdisjoint(inputs) and not _reads_a_known_length(node)

    def _shape_follows(self, node: ir.Node, inputs: list[ir.Value]) -> bool:
        if node.op_type in ("Shape", "Size"):
            return False
        if node.op_type in _COUNTING and not self.on_values.isdisjoint(inputs):
            return True
        if node.op_type in _SHAPED_BY_INPUTS and not self.on_values.isdisjoint(inputs[1:]):
            return True
        return not self.ragged.isdisjoint(inputs)


def read_by(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, and those of the nodes in its subgraphs."""
    nodes = ir.traversal.RecursiveGraphIterator([node])  # type: ignore[arg-type]
    return [value for inner in nodes for value in inner.inputs if value]


def ancestors(values: list[ir.Value]) -> set[ir.Value]:
    """These values, and all that they are computed from."""
    found = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value not in found:
            found.add(value)
            if node := value.producer():
                pending += read_by(node)
    return found


def _reads_a_known_length(node: ir.Node) -> bool:
    """Whether this is `x.shape[axis]`, for an axis that inference has proved fixed."""
    if node.op_type != "Gather" or not (node.inputs[0] and node.inputs[1]):
        return False
    source = node.inputs[0].producer()
    axis = ir.convenience.get_const_tensor(node.inputs[1])
    if not source or source.op_type != "Shape" or source.attributes or axis is None or axis.size != 1:
        return False
    shape = source.inputs[0].shape if source.inputs[0] else None
    return shape is not None and isinstance(shape[int(axis.numpy().item())], int)
