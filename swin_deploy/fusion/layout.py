"""Keeping channels last from one part to the next.

One walk in the graph's order puts each convolution, resize and GroupNorm between two transposes. The second is then
moved past whatever follows, until it meets the next part's first and both vanish.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from swin_deploy.fusion.convolution import Convolution, add_convolution
from swin_deploy.fusion.editor import Editor, Operand, attribute, inputs_of, name_of, operand
from swin_deploy.fusion.group_norm import match_group_norm
from swin_deploy.fusion.linear import add_linear
from swin_deploy.fusion.resize import ResizeMap, ResizePlanes, sampling_of, sides_of
from swin_deploy.kernels.contract import PANEL

_TO_PLANES = [0, 3, 1, 2]
_TO_MAP = [0, 2, 3, 1]
_SWAP = [0, 2, 1]
_LONGEST_FILTER = 16
_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Relu", "LeakyRelu", "PRelu", "Sigmoid", "Tanh", "Erf", "Clip", "Elu"}


def keep_channels_last(editor: Editor) -> None:
    for node in editor.nodes(*_STEPS):
        _STEPS[node.op_type](editor, node)


def transposed(editor: Editor, x: ir.Value, order: list[int]) -> ir.Value:
    """A transpose of a transpose is one, or none."""
    if (before := x.producer()) and before.op_type == "Transpose" and "perm" in before.attributes:
        first = attribute(before, "perm")
        return transposed(editor, operand(before, 0), [first[axis] for axis in order])
    if order == sorted(order):
        return x
    return editor.add("Transpose", x, perm=order, shape=tuple(editor.shape(x)[axis] for axis in order))


def as_map(editor: Editor, planes: ir.Value) -> ir.Value:
    """Planes with their channels last. That is free if `_is_free` says so."""
    tokens = _tokens_behind(editor, planes)
    if tokens is None:
        return transposed(editor, planes, _TO_MAP)
    images, channels, *sides = editor.shape(planes)
    reshape = planes.producer()
    assert reshape
    target: Operand = [images, *sides, channels]
    if not editor.one_shape:
        target = editor.add("Concat", editor.add("Gather", operand(reshape, 1), [0, 2, 3]), [channels], axis=0)
    return editor.add("Reshape", tokens, target, shape=(images, *sides, channels))


def _source(value: ir.Value | None, order: list[int]) -> ir.Value | None:
    """What this value is that transpose of."""
    node = value.producer() if value else None
    return node.inputs[0] if node and node.op_type == "Transpose" and attribute(node, "perm") == order else None


def _tokens_behind(editor: Editor, planes: ir.Value) -> ir.Value | None:
    """The [images, tokens, channels] that were transposed and reshaped into these planes."""
    node = planes.producer()
    if not node or node.op_type != "Reshape" or editor.shape(node.inputs[0])[:2] != editor.shape(planes)[:2]:
        return None
    return _source(node.inputs[0], _SWAP)


def _is_free(editor: Editor, planes: ir.Value | None) -> bool:
    if planes is None or len(editor.shape(planes)) != 4:
        return False
    return _source(planes, _TO_PLANES) is not None or _tokens_behind(editor, planes) is not None


def _hand_back(editor: Editor, planes: ir.Value, result: ir.Value) -> None:
    editor.replace(planes, transposed(editor, result, _TO_PLANES))


def _convolution(editor: Editor, node: ir.Node) -> None:
    weight = editor.float_constant(node.inputs[1])
    has_bias = len(node.inputs) > 2 and node.inputs[2] is not None
    bias = editor.float_constant(node.inputs[2]) if has_bias else None
    if weight is None or (has_bias and bias is None) or len(editor.shape(node.inputs[0])) != 4:
        return
    strides, pads, sides = (
        set(each) for each in (attribute(node, "strides", [1]), attribute(node, "pads", [0]), weight.shape[2:])
    )
    is_plain = attribute(node, "group", 1) == 1 and set(attribute(node, "dilations", [1])) == {1}
    is_even = len(strides) == len(pads) == len(sides) == 1 and attribute(node, "auto_pad", "NOTSET") == "NOTSET"
    if not (is_plain and is_even and max(*strides, *pads, *sides) <= _LONGEST_FILTER and np.isfinite(weight).all()):
        return
    (stride,), (pad,), (side,) = strides, pads, sides
    x = as_map(editor, operand(node, 0))
    if (side, stride, pad) == (1, 1, 0):
        result = add_linear(editor, name_of(node), x, weight[..., 0, 0], bias)
    else:
        result = add_convolution(editor, name_of(node), x, weight.transpose(_TO_MAP), bias, stride, pad)
    _hand_back(editor, node.outputs[0], result)


def _resize(editor: Editor, node: ir.Node) -> None:
    sampling = sampling_of(editor, node)
    if sampling is None:
        return
    x = operand(node, 0)
    (result,) = node.outputs
    shape = editor.shape(result)
    is_returned = all(reader.op_type == "Identity" for reader in result.consumers())
    sides = sides_of(editor, node)
    if _is_free(editor, x) and not is_returned:
        part = ResizeMap(name=f"{name_of(node)}.resize", sampling=sampling)
        inputs = {"x": as_map(editor, x), "sides": sides}
        _hand_back(editor, result, editor.add_part(part, inputs, (shape[0], *shape[2:], shape[1])))
    else:
        of_planes = ResizePlanes(name=f"{name_of(node)}.resize", sampling=sampling)
        editor.replace(result, editor.add_part(of_planes, {"x": x, "sides": sides}, shape))
    for reader in editor.nodes("Shape"):  # `sides_of` may have added one.
        _shape(editor, reader)


def _reshape(editor: Editor, node: ir.Node) -> None:
    """A GroupNorm starts with one, and so does the flattening of planes into tokens."""
    planes = operand(node, 0)
    if not _is_free(editor, planes):
        return
    images, channels, rows, columns = editor.shape(planes)
    if found := match_group_norm(editor, node):
        part, result = found
        x = as_map(editor, planes)
        _hand_back(editor, result, editor.add_part(part, {"x": x}, editor.shape(x)))
    elif editor.shape(node.outputs[0]) == (images, channels, rows * columns) and (editor.one_shape or rows > 1):
        shape = (images, rows * columns, channels)
        tokens = editor.add("Reshape", as_map(editor, planes), [0, -1, channels], shape=shape)
        editor.replace(node.outputs[0], transposed(editor, tokens, _SWAP))


def _transpose(editor: Editor, node: ir.Node) -> None:
    before = operand(node, 0).producer()
    is_second = before and before.op_type == "Transpose" and "perm" in before.attributes and "perm" in node.attributes
    if is_second and editor.shape(node.inputs[0]):
        editor.replace(node.outputs[0], transposed(editor, operand(node, 0), attribute(node, "perm")))


def _shape(editor: Editor, node: ir.Node) -> None:
    """Reading a shape must not keep a transpose alive."""
    before = operand(node, 0).producer()
    if before and before.op_type == "Transpose" and "perm" in before.attributes and not node.attributes:
        editor.replace(
            node.outputs[0], editor.add("Gather", editor.add("Shape", operand(before, 0)), attribute(before, "perm"))
        )


def _elementwise(editor: Editor, node: ir.Node) -> None:
    constants = [editor.float_constant(value) for value in node.inputs]
    computed = [value for value, constant in zip(node.inputs, constants, strict=True) if constant is None]
    shape = editor.shape(node.outputs[0])
    if len(shape) != 4 or not computed or not all(_is_free(editor, value) for value in computed):
        return
    operands: list[Operand] = []
    for index, constant in enumerate(constants):
        if constant is None:
            operands.append(as_map(editor, operand(node, index)))
        elif constant.ndim:
            operands.append(constant.reshape((1,) * (4 - constant.ndim) + constant.shape).transpose(_TO_MAP))
        else:
            operands.append(constant)
    attributes = {name: each.value for name, each in node.attributes.items()}
    if node.op_type == "Concat":
        attributes["axis"] = _TO_MAP.index(attributes["axis"] % 4)
    result = editor.add(node.op_type, *operands, shape=(shape[0], *shape[2:], shape[1]), **attributes)
    _hand_back(editor, node.outputs[0], result)


def _pixel_shuffle(editor: Editor, node: ir.Node) -> None:
    """The convolution before it writes each output straight to its place."""
    x = _source(node.inputs[0], _TO_PLANES)
    producer = x.producer() if x else None
    part = editor.part_of(producer)
    if not (x and producer and isinstance(part, Convolution) and editor.sole_reader(x)):
        return
    side = attribute(node, "blocksize")
    if part.shuffle > 1 or len(part.weight) // side % PANEL or not editor.sole_reader(operand(node, 0)):
        return
    order = np.arange(len(part.weight))
    if attribute(node, "mode", "DCR") == "CRD":
        order = order.reshape(-1, side * side).T.ravel()
    part = replace(part, weight=part.weight[order], bias=None if part.bias is None else part.bias[order], shuffle=side)
    images, channels, *sides = editor.shape(node.outputs[0])
    _hand_back(editor, node.outputs[0], editor.add_part(part, inputs_of(producer), (images, *sides, channels)))


_STEPS: dict[str, Callable[[Editor, ir.Node], None]] = {
    **dict.fromkeys((*_ELEMENTWISE, "Concat"), _elementwise),
    "Conv": _convolution,
    "DepthToSpace": _pixel_shuffle,
    "Reshape": _reshape,
    "Resize": _resize,
    "Shape": _shape,
    "Transpose": _transpose,
}
