"""Making inner tensors of a stored graph its inputs or outputs. A server has no onnx to edit the graph with.

Protobuf merges two messages that follow each other, so each function gives bytes to append to the graph's own.
"""

from __future__ import annotations

from collections.abc import Iterable

from swin_deploy.bundle.decoding import Enlargement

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
    return _field(_MODEL_GRAPH, b"".join(_field(_GRAPH_OUTPUT, _field(_VALUE_NAME, name.encode())) for name in names))


def small_scores(enlargement: Enlargement) -> bytes:
    """The scores become the last output, and the switch an input that may be left out."""
    graph = _field(_GRAPH_OUTPUT, _typed(enlargement.scores, enlargement.dtype))
    if enlargement.switch:
        graph += _field(_GRAPH_INPUT, _typed(enlargement.switch, "bool", is_scalar=True))
    return _field(_MODEL_GRAPH, graph)


def _typed(name: str, dtype: str, is_scalar: bool = False) -> bytes:
    tensor = bytes([_TENSOR_ELEMENT << 3, _ELEMENTS[dtype]])
    if is_scalar:
        tensor += _field(_TENSOR_SHAPE, b"")
    return _field(_VALUE_NAME, name.encode()) + _field(_VALUE_TYPE, _field(_TYPE_TENSOR, tensor))


def _field(number: int, content: bytes) -> bytes:
    encoded = bytearray([number << 3 | 2])
    length = len(content)
    while length > 127:
        encoded.append(length & 127 | 128)
        length >>= 7
    return bytes([*encoded, length]) + content
