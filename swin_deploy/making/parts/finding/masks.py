"""Exact rewrites of the work that models spend on attention masks. They need a graph of one shape."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from swin_deploy.making.parts.from_graph.editor import Editor, Operand, Shape, attribute, operand

_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Sigmoid", "Cast", "Where", "Not", "And", "Or"),
    *("Less", "Greater", "Equal", "LessOrEqual", "GreaterOrEqual"),
}
# Their second input lists the axes that they act on.
_ALONG_AXES = {"ReduceSum", "Unsqueeze"}
# The key under which a copy for each head knows its source.
_COPY_OF = "copy of"
# A smaller mask takes no time.
_FEWEST_VALUES = 2**12
_LARGEST_EXACT_COUNT = 2**24


@dataclass(frozen=True)
class _Repeated:
    """A tensor that has each item of `source`, along the first axis, this many times in a row."""

    source: ir.Value
    times: int


def drop_empty_choices(editor: Editor) -> None:
    """A padding mask is a constant of False where nothing is padded."""
    for node in editor.nodes("Where"):
        condition = editor.constant(node.inputs[0])
        shape = editor.shape(node.outputs[0])
        is_empty = condition is not None and not condition.any()
        keeps_shape = editor.one_shape and shape and editor.shape(node.inputs[2]) == shape
        if is_empty and keeps_shape and not node.outputs[0].is_graph_output():
            editor.replace(node.outputs[0], operand(node, 2))


def compute_before_repeating(editor: Editor) -> None:
    """Where a mask is copied for each head and then worked on, work on it once and copy the result."""
    if not editor.one_shape:
        return
    repeated: dict[ir.Value | None, _Repeated] = {}
    for node in editor.nodes():
        if len(node.outputs) == 1 and _shape(node.outputs[0]) and not node.outputs[0].is_graph_output():
            found = _copied_for_heads(editor, node) or _done_once(editor, node, repeated)
            if found:
                repeated[node.outputs[0]] = found
                items, *rest = _shape(node.outputs[0])
                found.source.type = node.outputs[0].type
                found.source.shape = ir.Shape([items // found.times, *rest])
    # The last go first, so that what only they read is gone by its turn.
    for value, found in reversed(repeated.items()):
        if value and value.uses():
            copy = _copied(editor, value, found)
            copy.meta[_COPY_OF] = found.source
            editor.replace(value, copy)


def show_scores_once(editor: Editor) -> None:
    """The graph names each selection's scores for the gate, and ONNX Runtime computes them even if nothing reads them.

    So of scores that were copied for each head, name only one copy.
    """
    for named in editor.graph.outputs:
        naming = named.producer()
        if named.name not in editor.selections or not naming:
            continue
        copy = operand(naming, 0)
        if (source := copy.meta.get(_COPY_OF)) and source.uses() and editor.sole_reader(copy):
            named.shape = source.shape
            editor.replace(copy, source)


def count_in_floats(editor: Editor) -> None:
    """ONNX Runtime sums floats many times as fast as int64, and they hold a count of a mask's values exactly."""
    for node in editor.nodes("ReduceSum"):
        cast = operand(node, 0).producer()
        if not cast or cast.op_type != "Cast" or attribute(cast, "to") != ir.DataType.INT64:
            continue
        mask = operand(cast, 0)
        if mask.dtype != ir.DataType.BOOL or not _FEWEST_VALUES <= math.prod(_shape(mask)) <= _LARGEST_EXACT_COUNT:
            continue
        attributes = {name: each.value for name, each in node.attributes.items()}
        count = editor.add("ReduceSum", editor.add("Cast", mask, to=ir.DataType.FLOAT), *node.inputs[1:], **attributes)
        editor.replace(node.outputs[0], editor.add("Cast", count, to=ir.DataType.INT64))


def choose_between_numbers(editor: Editor) -> None:
    """A mask is often filled into a constant of zeros. One zero does the same, and is five times as fast."""
    for node in editor.nodes("Where"):
        shape = _shape(node.outputs[0])
        if math.prod(shape) < _FEWEST_VALUES or _shape(node.inputs[0]) != shape:
            continue
        condition, *choices = node.inputs
        numbers = [_as_number(editor, choice) for choice in choices]
        if any(number is not choice for number, choice in zip(numbers, choices, strict=True)):
            editor.replace(node.outputs[0], editor.add("Where", condition, *numbers, shape=shape))


def _as_number(editor: Editor, value: ir.Value | None) -> Operand | None:
    """The one number that fills a constant, or else the value as it is."""
    array = editor.float_constant(value)
    return np.array(array.flat[0]) if array is not None and array.size > 1 and (array == array.flat[0]).all() else value


def _shape(value: ir.Value | None) -> Shape:
    """Of a tensor of any type. It is empty if it is not known."""
    return value.shape.numpy() if value and value.shape is not None and value.shape.is_static() else ()


def _copied_for_heads(editor: Editor, node: ir.Node) -> _Repeated | None:
    """[images, 1, ...] copied to [images, heads, ...], and then reshaped to [images * heads, ...]."""
    copying = operand(node, 0).producer() if node.op_type == "Reshape" else None
    if not copying or copying.op_type not in ("Tile", "Expand"):
        return None
    before, after, merged = _shape(copying.inputs[0]), _shape(copying.outputs[0]), _shape(node.outputs[0])
    if len(after) < 2 or before != (after[0], 1, *after[2:]) or merged[0] != math.prod(after[:2]):
        return None
    return _Repeated(editor.add("Reshape", copying.inputs[0], [after[0], *merged[1:]]), after[1])


def _done_once(editor: Editor, node: ir.Node, repeated: dict[ir.Value | None, _Repeated]) -> _Repeated | None:
    """The node on the sources of its inputs, if it treats each item of the first axis by itself."""
    times = {repeated[value].times for value in node.inputs if value in repeated}
    shape = _shape(node.outputs[0])
    operands: list[Operand | None] = []
    if len(times) != 1:
        return None
    if node.op_type in _ELEMENTWISE:
        operands = [_one_copy(editor, value, shape, repeated) for value in node.inputs]
    elif node.op_type in _ALONG_AXES and len(node.inputs) == 2 and node.inputs[0] in repeated:
        axes = editor.constant(node.inputs[1])
        rank = max(len(shape), len(_shape(node.inputs[0])))
        if axes is not None and axes.size and (axes % rank).all():
            operands = [repeated[node.inputs[0]].source, node.inputs[1]]
    if not operands or any(each is None for each in operands):
        return None
    attributes = {name: each.value for name, each in node.attributes.items()}
    return _Repeated(editor.add(node.op_type, *operands, **attributes), times.pop())


def _one_copy(
    editor: Editor, value: ir.Value | None, result: Shape, repeated: dict[ir.Value | None, _Repeated]
) -> Operand | None:
    if value in repeated:
        own = _shape(value)
        return repeated[value].source if len(own) == len(result) and own[0] == result[0] else None
    constant = editor.constant(value)
    if constant is None:
        return None
    if constant.ndim < len(result):
        return value
    return constant[:1] if np.array_equal(constant, np.broadcast_to(constant[:1], constant.shape)) else None


def _copied(editor: Editor, value: ir.Value, found: _Repeated) -> ir.Value:
    shape = _shape(value)
    float_shape = editor.shape(value) or None
    images = shape[0] // found.times
    if images == 1:
        if float_shape:
            editor.declare(found.source, (1, *shape[1:]))
        return editor.add("Expand", found.source, list(shape), shape=float_shape)
    by_head = editor.add("Expand", editor.add("Unsqueeze", found.source, [1]), [images, found.times, *shape[1:]])
    return editor.add("Reshape", by_head, list(shape), shape=float_shape)
