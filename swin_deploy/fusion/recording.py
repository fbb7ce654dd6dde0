"""Running a graph that has placeholders, with given tensors in their places."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
import onnx_ir as ir
from onnx.helper import make_empty_tensor_value_info, make_node, make_tensor_value_info

from swin_deploy.runners.onnxruntime import open_session
from swin_deploy.values.spec import Array, Arrays


class Recorder:
    """Shows some tensors of a graph, or only their shapes. Each placeholder's result becomes an input."""

    def __init__(self, model: ir.Model, names: Sequence[str], only_shapes: bool = False) -> None:
        copy = ir.to_proto(model)
        graph = copy.graph
        for index in reversed(range(len(graph.node))):
            if graph.node[index].domain:
                graph.input.append(make_tensor_value_info(graph.node[index].output[0], onnx.TensorProto.FLOAT, None))
                del graph.node[index]
        graph.ClearField("value_info")
        graph.ClearField("output")
        for name in names:
            graph.node.append(make_node("Shape" if only_shapes else "Identity", [name], [f"recorded/{name}"]))
            graph.output.append(make_empty_tensor_value_info(f"recorded/{name}"))
        self._session = open_session(copy.SerializeToString(), ranged=True, optimise=False)

    def run(self, feeds: Arrays) -> list[Array]:
        return self._session.run(None, {each.name: feeds[each.name] for each in self._session.get_inputs()})
