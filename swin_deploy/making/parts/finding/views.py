"""Exact rewrites that clear away reshapes and transposes, so that parts meet the nodes that they can take over."""

from __future__ import annotations

import onnx_ir as ir

from swin_deploy.making.parts.finding.layout import transposed
from swin_deploy.making.parts.from_graph.editor import MOST_AXES, Editor, Shape, attribute, operand
from swin_deploy.making.parts.kinds.linear import LinearPart
from swin_deploy.making.parts.placeholders import inputs_of


def cancel_transposes(editor: Editor) -> None:
    """Two transposes with only a constant added or multiplied between them become one."""
    for node in editor.nodes("Add", "Mul"):
        first = operand(node, 0).producer()
        second = editor.sole_reader(node.outputs[0], "Transpose")
        constant = editor.float_constant(node.inputs[1])
        if not (first and first.op_type == "Transpose" and second) or constant is None:
            continue
        x, order = first.outputs[0], attribute(second, "perm")
        if order and "perm" in first.attributes and len(editor.shape(x)) == len(order):
            moved = constant.reshape((1,) * (len(order) - constant.ndim) + constant.shape).transpose(order)
            result = editor.add(
                node.op_type, transposed(editor, x, order), moved, shape=editor.shape(second.outputs[0])
            )
            editor.replace(second.outputs[0], result)


def reshape_in_place_of_transposes(editor: Editor) -> None:
    """A transpose that moves only axes of one item copies nothing but the shape. It needs a graph of one shape."""
    if not editor.one_shape:
        return
    for node in editor.nodes("Transpose", "Reshape"):
        x, shape = operand(node, 0), editor.shape(node.outputs[0])
        if not (shape and editor.shape(x) and _is_view(editor, node)):
            continue
        if node.op_type == "Transpose" or _viewed(editor, x) is not x:
            editor.replace(node.outputs[0], _reshaped(editor, x, shape))


def move_reshapes_from_linear_layers(editor: Editor) -> None:
    """A linear layer and a LayerNorm see only the last axis, so a reshape beside one may go before both."""
    if not editor.one_shape:
        return
    for node, part in editor.parts():
        if not isinstance(part, LinearPart) or part.norm:
            continue
        inputs = inputs_of(node)
        x, shape = inputs["x"], editor.shape(node.outputs[0])
        norm = _viewed(editor, x).producer()
        after = editor.sole_reader(node.outputs[0], "Reshape")
        if norm and _is_only_normed_for(editor, norm, x):
            attributes = {name: each.value for name, each in norm.attributes.items()} | {"axis": -1}
            rows = _reshaped(editor, operand(norm, 0), editor.shape(x))
            editor.replace(x, editor.add(norm.op_type, rows, *norm.inputs[1:], shape=editor.shape(x), **attributes))
        elif after and "residual" not in inputs and _is_added_and_normed(editor, after.outputs[0], shape[-1]):
            result = editor.shape(after.outputs[0])
            rows = _reshaped(editor, x, (*result[:-1], editor.shape(x)[-1]))
            editor.replace(after.outputs[0], editor.add_part(part, {"x": rows}, result))


def _is_only_normed_for(editor: Editor, norm: ir.Node, x: ir.Value) -> bool:
    """Whether a node is a LayerNorm of the last axis, which only x is a reshape of."""
    shape = editor.shape(norm.outputs[0])
    if norm.op_type != "LayerNormalization" or len(norm.outputs) != 1 or shape[-1:] != editor.shape(x)[-1:]:
        return False
    is_by_row = attribute(norm, "axis", -1) in (-1, len(shape) - 1)
    has_vectors = all(editor.shape(value) == shape[-1:] for value in norm.inputs[1:])
    is_only_for_x = editor.sole_reader(norm.outputs[0]) is x.producer() and editor.sole_reader(x) is not None
    return is_by_row and has_vectors and is_only_for_x


def _is_added_and_normed(editor: Editor, y: ir.Value, width: int) -> bool:
    adding = editor.sole_reader(y, "Add")
    is_normed = adding is not None and editor.sole_reader(adding.outputs[0], "LayerNormalization") is not None
    return is_normed and editor.shape(y)[-1:] == (width,) and len(editor.shape(y)) <= MOST_AXES


def _is_view(editor: Editor, node: ir.Node) -> bool:
    if node.op_type != "Transpose":
        return node.op_type == "Reshape"
    shape = editor.shape(node.inputs[0])
    moved = [axis for axis in attribute(node, "perm", reversed(range(len(shape)))) if shape[axis] > 1]
    return moved == sorted(moved)


def _viewed(editor: Editor, x: ir.Value) -> ir.Value:
    """The tensor that x is a reshape of, or else x."""
    node = x.producer()
    return operand(node, 0) if node and node.op_type == "Reshape" and editor.shape(node.inputs[0]) else x


def _reshaped(editor: Editor, x: ir.Value, shape: Shape) -> ir.Value:
    source = _viewed(editor, x)
    return source if editor.shape(source) == shape else editor.add("Reshape", source, list(shape), shape=shape)
