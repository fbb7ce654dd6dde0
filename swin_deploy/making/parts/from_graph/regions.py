"""Stretches of a traced graph with one way in, which we run by themselves to measure what they do.

That is surer than reading their nodes, as models write one step, such as a window partition, in many ways.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx.helper import make_empty_tensor_value_info, make_graph, make_model, make_opsetid, make_tensor_value_info

from swin_deploy.making.parts.from_graph.editor import Editor
from swin_deploy.serving.runners.onnxruntime import open_session
from swin_deploy.support.arrays import Array

_MOVES = {
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"),
    *("Transpose", "Slice", "Split", "Gather", "Concat", "Pad"),
}
# A float32 holds every whole number up to this.
MOST_ROWS = 2**24

Allowed = Callable[[ir.Node], bool]


class Walker:
    """Follows the data through a graph. The nodes that compute shapes and constants are not on its way."""

    def __init__(self, editor: Editor) -> None:
        self.editor = editor
        self._positions: dict[ir.Node | None, int] = {node: index for index, node in enumerate(editor.graph)}

    def data_inputs(self, node: ir.Node) -> list[ir.Value]:
        return [value for value in node.inputs if value and value in self.editor.on_values]

    def readers(self, value: ir.Value) -> list[ir.Node]:
        return [node for node in value.consumers() if node.op_type != "Shape"]

    def moves(self, node: ir.Node) -> bool:
        """Whether a node only copies values from place to place."""
        values = (*self.data_inputs(node), *node.outputs)
        return node.op_type in _MOVES and node in self._positions and all(map(self.editor.shape, values))

    def is_affine(self, node: ir.Node) -> bool:
        if node.op_type in ("Mul", "Div", "MatMul", "Gemm"):
            return self.data_inputs(node) == [node.inputs[0]] or (
                node.op_type == "Mul" and len(self.data_inputs(node)) == 1
            )
        return node.op_type in ("Add", "Sub") or self.moves(node)

    def sources(self, values: Sequence[ir.Value], allowed: Allowed) -> Iterator[ir.Value]:
        """Each tensor from which alone the allowed nodes compute all these values. The nearest comes first."""
        frontier = set(values)
        while frontier:
            if len(frontier) == 1:
                yield from frontier
            node = max((value.producer() for value in frontier), key=self.position)
            if node is None or not allowed(node):
                return
            frontier = frontier.difference(node.outputs).union(self.data_inputs(node))

    def results(self, value: ir.Value, allowed: Allowed) -> Iterator[ir.Value]:
        """Each tensor through which alone the rest of the graph sees this value. The nearest comes first."""
        done: set[ir.Node] = set()
        frontier = {value}
        while frontier:
            if len(frontier) == 1:
                yield from frontier
            node = min(
                (node for each in frontier for node in self.readers(each) if node not in done),
                key=self.position,
                default=None,
            )
            if node is None or not allowed(node) or not frontier.issuperset(self.data_inputs(node)):
                return
            done.add(node)
            frontier = {each for each in (*frontier, *node.outputs) if not done.issuperset(self.readers(each))}

    def position(self, node: ir.Node | None) -> int:
        return self._positions.get(node, -1)


class Region:
    """The nodes from `source` to `results`. `others` are the shapes and constants that they read besides."""

    def __init__(self, walker: Walker, source: ir.Value, results: Sequence[ir.Value]) -> None:
        self.source = source
        self._editor = walker.editor
        self._results = results
        nodes: set[ir.Node] = set()
        pending = list(results)
        while pending:
            value = pending.pop()
            if value is not source and (node := value.producer()) and node not in nodes:
                nodes.add(node)
                pending += walker.data_inputs(node)
        self.nodes = sorted(nodes, key=walker.position)
        read = (value for node in self.nodes for value in node.inputs if value)
        self.others = [value for value in dict.fromkeys(read) if value not in self._editor.on_values]

    @property
    def coefficients(self) -> list[ir.Value]:
        """The `others` that are multiplied with the data or added to it."""
        read = {value for node in self.nodes if node.op_type not in _MOVES for value in node.inputs}
        return [value for value in self.others if value in read]

    def as_function(self, known: Mapping[ir.Value, Array]) -> Callable[[Array], list[Array]]:
        """From any values of the source's size to the results. `known` has the `others`."""
        source = str(self.source.name)
        outputs = [f"result_{index}" for index in range(len(self._results))]
        nodes = [ir.to_proto(node) for node in self.nodes]
        for value, name in zip(self._results, outputs, strict=True):
            nodes.append(onnx.helper.make_node("Identity", [str(value.name)], [name]))
        graph = make_graph(
            nodes,
            "region",
            [make_tensor_value_info(source, onnx.TensorProto.FLOAT, None)],
            list(map(make_empty_tensor_value_info, outputs)),
            [onnx.numpy_helper.from_array(known[value], value.name) for value in self.others],
        )
        opsets = [make_opsetid("", self._editor.graph.opset_imports[""])]
        model = make_model(graph, opset_imports=opsets, ir_version=self._editor.model.ir_version)
        session = open_session(model.SerializeToString(), optimise=False)
        shape = self._editor.shape(self.source)
        return lambda x: session.run(None, {source: np.ascontiguousarray(x, np.float32).reshape(shape)})

    def rows_moved(self, known: Mapping[ir.Value, Array], width: int) -> Array | None:
        """For each row of `width` values in the one result, the source's row that it is a copy of, or -1 for zeros.

        None means that the region does anything else than that.
        """
        rows, rest = divmod(int(np.prod(self._editor.shape(self.source))), width)
        if rest or rows >= MOST_ROWS:
            return None
        run = self.as_function(known)
        (numbers,) = run(np.arange(1, rows + 1).repeat(width))
        (channels,) = run(np.tile(np.arange(1, width + 1), rows))
        if numbers.size % width:
            return None
        numbers = numbers.reshape(-1, width)
        wanted_channels = np.where(numbers == 0, 0, np.arange(1, width + 1, dtype=np.float32))
        if (numbers != numbers[:, :1]).any() or (channels.reshape(-1, width) != wanted_channels).any():
            return None
        return numbers[:, 0].astype(np.int64) - 1


def known_values(editor: Editor, values: Sequence[ir.Value]) -> dict[ir.Value, Array]:
    """Constants as they are, and other tensors as they were for the example inputs."""
    known = {value: array for value in values if (array := editor.constant(value)) is not None}
    computed = [value for value in values if value not in known]
    return known | dict(zip(computed, editor.record(computed) if computed else [], strict=True))
