"""Running a graph that has placeholders, with given tensors in their places."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx
import onnx_ir as ir
from onnx.helper import make_empty_tensor_value_info, make_node, make_tensor_value_info

from swin_deploy.exporters.graph_file import GraphFile
from swin_deploy.serving.runners.onnxruntime import open_session
from swin_deploy.support.arrays import Array, Arrays


class Recorder:
    """Shows some tensors of a graph, or only their shapes. Each placeholder's result becomes an input."""

    def __init__(self, model: ir.Model, names: Sequence[str], only_shapes: bool = False) -> None:
        self._file = GraphFile(model)
        copy = self._file.load_model()
        graph = copy.graph
        needed = set(names)
        for index in reversed(range(len(graph.node))):
            node = graph.node[index]
            if node.domain and node.output[0] in needed:
                graph.input.append(make_tensor_value_info(node.output[0], onnx.TensorProto.FLOAT, None))
            if node.domain or needed.isdisjoint(node.output):  # ONNX Runtime would run a node that nothing needs.
                del graph.node[index]
            else:
                needed.update(_names_read(node))
        graph.ClearField("value_info")
        graph.ClearField("output")
        for name in names:
            graph.node.append(make_node("Shape" if only_shapes else "Identity", [name], [f"recorded/{name}"]))
            graph.output.append(make_empty_tensor_value_info(f"recorded/{name}"))
        self._session = open_session(self._file.edited(copy.SerializeToString()), optimise=False, keeps_memory=False)
        self.inputs = {each.name for each in self._session.get_inputs()}

    def run(self, feeds: Arrays) -> list[Array]:
        return self._session.run(None, {name: feeds[name] for name in self.inputs})


def _names_read(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _names_read(inner)
