"""Making inner tensors of a stored graph its inputs or outputs. A server has no onnx to edit the graph with.

Protobuf merges two messages that follow each other, so each function gives bytes to append to the graph's own.
"""

from __future__ import annotations

from collections.abc import Iterable

from swin_deploy.bundle.decoding import Enlargement
from swin_deploy.bundle.wire import number_field, sized_field

# The numbers of some fields and element types in onnx.proto.
_MODEL_GRAPH = 7
_GRAPH_INPUT = 11
_GRAPH_OUTPUT = 12
_VALUE_NAME = 1
_VALUE_TYPE = 2
_TYPE_TENSOR = 1
_TENSOR_ELEMENT = 1
_TENSOR_SHAPE = 2
_ELEMENTS = {"float32": 1, "bool": 9, "float16": 10}


def further_outputs(names: Iterable[str]) -> bytes:
    """These tensors become outputs, under their own names."""
    outputs = (sized_field(_GRAPH_OUTPUT, sized_field(_VALUE_NAME, name.encode())) for name in names)
    return sized_field(_MODEL_GRAPH, b"".join(outputs))


def small_scores(enlargement: Enlargement) -> bytes:
    """The scores become the last output, and the switch an input that may be left out."""
    graph = sized_field(_GRAPH_OUTPUT, _typed(enlargement.scores, enlargement.dtype))
    if enlargement.switch:
        graph += sized_field(_GRAPH_INPUT, _typed(enlargement.switch, "bool", is_scalar=True))
    return sized_field(_MODEL_GRAPH, graph)


def _typed(name: str, dtype: str, is_scalar: bool = False) -> bytes:
    tensor = number_field(_TENSOR_ELEMENT, _ELEMENTS[dtype])
    if is_scalar:
        tensor += sized_field(_TENSOR_SHAPE, b"")
    return sized_field(_VALUE_NAME, name.encode()) + sized_field(_VALUE_TYPE, sized_field(_TYPE_TENSOR, tensor))
