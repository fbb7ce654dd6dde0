"""Running a graph that has placeholders, with given tensors in their places."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx
from onnx.helper import make_empty_tensor_value_info, make_node, make_tensor_value_info

from swin_deploy.exporters.graph_file import GraphFile
from swin_deploy.exporters.probes import piece_of
from swin_deploy.serving.runners.onnxruntime import open_session
from swin_deploy.support.arrays import Array


class Recorder:
    """Shows some tensors of a graph, or only their shapes. Each placeholder's result becomes an input."""

    def __init__(self, file: GraphFile, names: Sequence[str], only_shapes: bool = False) -> None:
        self._file = file  # Its weights must outlast the session.
        model = file.load_model()
        results = {name for node in model.graph.node if node.domain for name in node.output}
        copy, given = piece_of(model, names, results)
        graph = copy.graph
        graph.input.extend(make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in given)
        graph.ClearField("value_info")
        for name in names:
            graph.node.append(make_node("Shape" if only_shapes else "Identity", [name], [f"recorded/{name}"]))
            graph.output.append(make_empty_tensor_value_info(f"recorded/{name}"))
        self._session = open_session(self._file.edited(copy.SerializeToString()), optimise=False, keeps_memory=False)
        self.inputs = {each.name for each in self._session.get_inputs()}

    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        return self._session.run(None, {name: feeds[name] for name in self.inputs})
