"""Letting each part take over the nodes around it: an activation, a second layer, a residual and a LayerNorm."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from swin_deploy.making.parts.base import NO_ACTIVATION, Activation, Part
from swin_deploy.making.parts.finding.gelus import gelu_of
from swin_deploy.making.parts.from_graph.editor import Editor, attribute, operand
from swin_deploy.making.parts.kinds.layer_norm import norm_of
from swin_deploy.making.parts.kinds.linear import FeedForward, LinearPart
from swin_deploy.making.parts.kinds.window_attention import MeasuredAttention
from swin_deploy.making.parts.placeholders import inputs_of


def absorb_neighbours(editor: Editor) -> None:
    """The order is that in which a kernel applies them. An activation may also follow the residual."""
    for step in (_activation, _second_layer, _residual, _activation, _norm_after, _norm_before):
        for node, part in editor.parts():
            step(editor, node, part)


def absorb_reshaped_residuals(editor: Editor) -> None:
    for node, part in editor.parts():
        _reshaped_residual(editor, node, part)


def _extend(editor: Editor, result: ir.Value, part: Part, inputs: dict[str, ir.Value]) -> None:
    editor.replace(result, editor.add_part(part, inputs, editor.shape(result)))


def _activation(editor: Editor, node: ir.Node, part: Part) -> None:
    if not part.takes_slope or part.activation != NO_ACTIVATION:
        return
    if reader := editor.sole_reader(node.outputs[0], "Relu", "LeakyRelu"):
        slope = 0.0 if reader.op_type == "Relu" else attribute(reader, "alpha", 0.01)
        _extend(editor, reader.outputs[0], replace(part, activation=Activation(slope)), inputs_of(node))
    elif isinstance(part, LinearPart) and (result := gelu_of(editor, node.outputs[0])):
        _extend(editor, result, replace(part, activation=Activation(gelu=True)), inputs_of(node))


def _second_layer(editor: Editor, node: ir.Node, part: Part) -> None:
    reader = editor.sole_reader(node.outputs[0])
    second = editor.part_of(reader)
    if type(part) is not LinearPart or type(second) is not LinearPart or not reader:
        return
    if part.activation == NO_ACTIVATION or second.activation != NO_ACTIVATION:
        return
    layers = {"weight": part.weight, "bias": part.bias, "second_weight": second.weight, "second_bias": second.bias}
    both = FeedForward(name=part.name, work=part.work + second.work, activation=part.activation, **layers)  # type: ignore[arg-type]
    _extend(editor, reader.outputs[0], both, inputs_of(node))


def _residual(editor: Editor, node: ir.Node, part: Part) -> None:
    if found := _sum_after(editor, node, part, node.outputs[0]):
        total, other = found
        _extend(editor, total, part, inputs_of(node) | {"residual": other})


def _reshaped_residual(editor: Editor, node: ir.Node, part: Part) -> None:
    """As when a convolution's map is flattened into tokens, and then added to others."""
    reshape = editor.sole_reader(node.outputs[0], "Reshape")
    ends_in_a_norm = isinstance(part, LinearPart) and part.norm_after
    if not (reshape and editor.one_shape) or ends_in_a_norm:
        return
    if found := _sum_after(editor, node, part, reshape.outputs[0]):
        total, other = found
        shape = editor.shape(node.outputs[0])
        residual = editor.add("Reshape", other, list(shape), shape=shape)
        y = editor.add_part(part, inputs_of(node) | {"residual": residual}, shape)
        editor.replace(total, editor.add("Reshape", y, list(editor.shape(total)), shape=editor.shape(total)))


def _sum_after(editor: Editor, node: ir.Node, part: Part, result: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    """The sum that the part can take over, and what is added to its result."""
    ends_linearly = part.activation == NO_ACTIVATION or isinstance(part, FeedForward)
    adding = editor.sole_reader(result, "Add")
    if not (adding and part.takes_residual and ends_linearly) or "residual" in inputs_of(node):
        return None
    other = operand(adding, 1 if adding.inputs[0] is result else 0)
    if not editor.one_size and 1 in editor.shape(result)[1:-1]:  # At another size, that axis may be broadcast.
        return None
    # A constant may have the example's shape and still be broadcast over a larger batch.
    if editor.shape(other) == editor.shape(result) and (editor.one_shape or editor.constant(other) is None):
        return adding.outputs[0], other
    return None


def _norm_after(editor: Editor, node: ir.Node, part: Part) -> None:
    reader = editor.sole_reader(node.outputs[0], "LayerNormalization")
    if isinstance(part, LinearPart) and reader and (norm := norm_of(editor, reader)):
        _extend(editor, reader.outputs[0], replace(part, norm=norm, norm_after=True), inputs_of(node))


def _norm_before(editor: Editor, node: ir.Node, part: Part) -> None:
    inputs = inputs_of(node)
    before = inputs["x"].producer()
    if not isinstance(part, (LinearPart, MeasuredAttention)) or part.norm:
        return
    if not before or before.op_type != "LayerNormalization":
        return
    if editor.sole_reader(inputs["x"]) and (norm := norm_of(editor, before)):
        _extend(editor, node.outputs[0], replace(part, norm=norm), inputs | {"x": operand(before, 0)})
