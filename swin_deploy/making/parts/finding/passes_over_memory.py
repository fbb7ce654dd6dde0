"""Exact rewrites that each save a pass over a large tensor."""

from __future__ import annotations

import math

import onnx_ir as ir

from swin_deploy.making.parts.from_graph.editor import Editor, attribute, operand

# A factor is small if the product has this many times its values.
_LEAST_BROADCAST = 16


def drop_empty_slices(editor: Editor) -> None:
    """A roll by zero along one axis, as Video Swin has in time, is traced as a Concat of everything and nothing."""
    for node in editor.nodes("Concat"):
        filled = [value for value in node.inputs if value and not _is_empty_slice(editor, value)]
        is_whole = len(filled) == 1 < len(node.inputs) and editor.shape(filled[0])
        if is_whole and not node.outputs[0].is_graph_output():
            editor.replace(node.outputs[0], filled[0])


def _is_empty_slice(editor: Editor, value: ir.Value) -> bool:
    node = value.producer()
    if not node or node.op_type != "Slice" or not editor.shape(node.inputs[0]):
        return False
    starts, ends = (editor.constant(bound) for bound in node.inputs[1:3])
    return starts is not None and ends is not None and starts.tolist() == ends.tolist() == [0]


def scale_small_factors(editor: Editor) -> None:
    """Where a map is multiplied by a gate for each channel and then by a number, multiply the gate by the number."""
    for node in editor.nodes("Mul"):
        number = editor.float_constant(node.inputs[1])
        if number is None or number.ndim or node.outputs[0].is_graph_output():
            continue
        product = operand(node, 0)
        reshapes = []
        while (before := product.producer()) and before.op_type == "Reshape" and editor.sole_reader(product):
            reshapes.append(before)
            product = operand(before, 0)
        if not (before and before.op_type == "Mul" and editor.sole_reader(product)):
            continue
        x, gate = operand(before, 0), operand(before, 1)
        shape = editor.shape(gate)
        if shape and _LEAST_BROADCAST * math.prod(shape) <= math.prod(editor.shape(x)):
            small = editor.add("Mul", gate, number, shape=shape)
            y = editor.add("Mul", x, small, shape=editor.shape(product))
            for reshape in reversed(reshapes):
                y = editor.add(
                    "Reshape",
                    y,
                    operand(reshape, 1),
                    shape=editor.shape(reshape.outputs[0]),
                    allowzero=attribute(reshape, "allowzero", 0),
                )
            editor.replace(node.outputs[0], y)
