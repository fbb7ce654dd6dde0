"""Keeping channels last from one part to the next.

One walk in the graph's order puts each convolution, resize and norm between two transposes. The second is then
moved past whatever follows, until it meets the next part's first and both vanish. Planes have their
channels first, and a map has them last. Either may be a volume.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from swin_deploy.kernels.contract import PANEL
from swin_deploy.making.parts.base import NO_ACTIVATION
from swin_deploy.making.parts.from_graph.editor import Editor, Operand, attribute, name_of, operand
from swin_deploy.making.parts.kinds import deformable_convolution
from swin_deploy.making.parts.kinds.convolution import Convolution, add_convolution
from swin_deploy.making.parts.kinds.deformable_convolution import DeformableConvolution
from swin_deploy.making.parts.kinds.group_norm import match_group_norm, match_instance_norm
from swin_deploy.making.parts.kinds.linear import LinearPart, add_linear
from swin_deploy.making.parts.kinds.resize import ResizeMap, ResizePlanes, sampling_of, sides_of
from swin_deploy.making.parts.layers import to_map, to_planes
from swin_deploy.making.parts.placeholders import inputs_of
from swin_deploy.support.arrays import Array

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
    rank = len(editor.shape(planes))
    if tokens is None:
        return transposed(editor, planes, to_map(rank))
    images, channels, *sides = editor.shape(planes)
    reshape = planes.producer()
    assert reshape
    target: Operand = [images, *sides, channels]
    if not editor.one_shape:
        target = editor.add("Concat", editor.add("Gather", operand(reshape, 1), to_map(rank)[:-1]), [channels], axis=0)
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
    rank = len(editor.shape(planes))
    if planes is None or rank not in (4, 5):
        return False
    return _source(planes, to_planes(rank)) is not None or _tokens_behind(editor, planes) is not None


def _hand_back(editor: Editor, planes: ir.Value, result: ir.Value) -> None:
    editor.replace(planes, transposed(editor, result, to_planes(len(editor.shape(result)))))


def _constant_layer(editor: Editor, node: ir.Node) -> tuple[Array, Array | None] | None:
    """The weight and any bias of a convolution of planes that has one group and no dilation."""
    weight = editor.float_constant(node.inputs[1])
    has_bias = len(node.inputs) > 2 and node.inputs[2] is not None
    bias = editor.float_constant(node.inputs[2]) if has_bias else None
    if weight is None or (has_bias and bias is None) or len(editor.shape(node.inputs[0])) not in (4, 5):
        return None
    is_plain = attribute(node, "group", 1) == 1 and set(attribute(node, "dilations", [1])) == {1}
    return (weight, bias) if is_plain and _pads(node, weight) and np.isfinite(weight).all() else None


def _pads(node: ir.Node, weight: Array) -> list[int] | None:
    """At the start of each axis, and then at its end. None if they depend on the size."""
    sides = weight.shape[2:]
    rule = attribute(node, "auto_pad", "NOTSET")
    if rule in ("NOTSET", "VALID"):
        return attribute(node, "pads", [0] * 2 * len(sides))
    is_centred = set(attribute(node, "strides", [1])) == {1} and all(side % 2 for side in sides)
    return [side // 2 for side in sides] * 2 if is_centred else None


def _convolution(editor: Editor, node: ir.Node) -> None:
    if not (layer := _constant_layer(editor, node)):
        return
    weight, bias = layer
    sides = weight.shape[2:]
    strides = tuple(attribute(node, "strides", [1] * len(sides)))
    pads, end_pads = np.reshape(_pads(node, weight) or [], (2, -1)).tolist()
    is_even = pads == end_pads and all(each[-1] == each[-2] for each in (sides, strides, pads))
    if not is_even or max(*strides, *pads, *sides) > _LONGEST_FILTER:
        return
    x = as_map(editor, operand(node, 0))
    if {*sides, *strides} == {1} and not any(pads):
        result = add_linear(editor, name_of(node), x, weight.reshape(weight.shape[:2]), bias)
    else:
        stored = weight.transpose(0, -2, -1, *range(2, len(sides)), 1)
        result = add_convolution(editor, name_of(node), x, stored, bias, strides, tuple(pads))
    _hand_back(editor, node.outputs[0], result)


def _transposed_convolution(editor: Editor, node: ir.Node) -> None:
    """Where its filter is as long as its stride, it is a convolution of one pixel and a pixel shuffle."""
    if not (layer := _constant_layer(editor, node)):
        return
    weight, bias = layer
    inputs, outputs, side, *_ = weight.shape
    sides = list(weight.shape[2:])
    is_padded = any(attribute(node, "pads", [])) or any(attribute(node, "output_padding", []))
    tiles = sides == attribute(node, "strides") and set(sides) == {side} and "output_shape" not in node.attributes
    if is_padded or not tiles or not 1 < side <= _LONGEST_FILTER or outputs * side % PANEL:
        return
    ones = (1,) * len(sides)
    stored = weight.transpose(*range(2, weight.ndim), 1, 0).reshape(-1, *ones, inputs)
    biases = None if bias is None else np.tile(bias, math.prod(sides))
    x = as_map(editor, operand(node, 0))
    result = add_convolution(editor, name_of(node), x, stored, biases, ones, (0,) * len(sides), side)
    _hand_back(editor, node.outputs[0], result)


def _deformable_convolution(editor: Editor, node: ir.Node) -> None:
    part, planes = deformable_convolution.from_placeholder(node)
    if not all(map(editor.shape, planes.values())):
        return
    inputs = {role: as_map(editor, value) for role, value in planes.items()}
    shape = (*editor.shape(inputs["offsets"])[:3], len(part.weight))
    part = replace(part, work=math.prod(shape) * part.weight[0].size)
    _hand_back(editor, node.outputs[0], editor.add_part(part, inputs, shape))


def _instance_norm(editor: Editor, node: ir.Node) -> None:
    if _is_free(editor, node.inputs[0]) and (part := match_instance_norm(editor, node)):
        x = as_map(editor, operand(node, 0))
        _hand_back(editor, node.outputs[0], editor.add_part(part, {"x": x}, editor.shape(x)))


def _batch_norm(editor: Editor, node: ir.Node) -> None:
    """PyTorch's exporter has folded those behind a plain convolution."""
    vectors = [array for array in map(editor.float_constant, node.inputs[1:]) if array is not None]
    if len(vectors) != 4 or len(node.outputs) != 1 or not _is_free(editor, node.inputs[0]):
        return
    weight, bias, mean, variance = (vector.astype(np.float64) for vector in vectors)
    factor = weight / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
    offset = bias - mean * factor
    is_only_reader = editor.sole_reader(operand(node, 0)) is not None
    x = as_map(editor, operand(node, 0))
    shape = editor.shape(x)
    producer = x.producer()
    part = editor.part_of(producer)
    folds = isinstance(part, (Convolution, DeformableConvolution, LinearPart)) and part.activation == NO_ACTIVATION
    if folds and producer and is_only_reader and editor.sole_reader(x):
        assert isinstance(part, (Convolution, DeformableConvolution, LinearPart))
        factor, offset = (np.resize(vector, len(part.weight)) for vector in (factor, offset))
        scaled = (part.weight.T * factor).T.astype(np.float32, order="C")
        shifted = offset if part.bias is None else offset + part.bias * factor
        result = editor.add_part(
            replace(part, weight=scaled, bias=shifted.astype(np.float32)), inputs_of(producer), shape
        )
    else:
        result = editor.add("Mul", x, factor.astype(np.float32), shape=shape)
        result = editor.add("Add", result, offset.astype(np.float32), shape=shape)
    _hand_back(editor, node.outputs[0], result)


def _average(editor: Editor, node: ir.Node) -> None:
    if not _is_free(editor, node.inputs[0]):
        return
    x = as_map(editor, operand(node, 0))
    images, *sides, channels = editor.shape(x)
    axes = list(range(1, len(sides) + 1))
    shape = (images, *(1 for _ in sides), channels)
    if editor.graph.opset_imports[""] < 18:  # The axes became an input then.
        result = editor.add("ReduceMean", x, axes=axes, shape=shape)
    else:
        result = editor.add("ReduceMean", x, axes, shape=shape)
    if attribute(node, "keepdims", 1):
        _hand_back(editor, node.outputs[0], result)
    else:
        editor.replace(node.outputs[0], editor.add("Flatten", result, shape=(images, channels)))


def _mean(editor: Editor, node: ir.Node) -> None:
    """One over all the sides, as `x.mean((2, 3))` is, is a global average pool."""
    rank = len(editor.shape(node.inputs[0]))
    axes = editor.constant(node.inputs[1]) if node.inputs[1:] else attribute(node, "axes")
    if rank and axes is not None and sorted(axis % rank for axis in axes) == list(range(2, rank)):
        editor.rewrite(8, partial(_average, editor, node))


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
    images, channels, *sides = editor.shape(planes)
    if found := match_group_norm(editor, node):
        part, result = found
        x = as_map(editor, planes)
        _hand_back(editor, result, editor.add_part(part, {"x": x}, editor.shape(x)))
    elif editor.shape(node.outputs[0]) == (images, channels, math.prod(sides)) and (editor.one_shape or sides[0] > 1):
        shape = (images, math.prod(sides), channels)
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
    computed = [value for value in node.inputs if editor.float_constant(value) is None]
    rank = len(editor.shape(node.outputs[0]))
    if not computed or not all(len(editor.shape(value)) == rank for value in computed):
        return
    free = sum(math.prod(editor.shape(value)) for value in computed if _is_free(editor, value))
    others = sum(math.prod(editor.shape(value)) for value in computed if not _is_free(editor, value))
    if not others:
        _move_to_maps(editor, node)
    elif 2 * others <= free:  # As for the raw image in a Concat, or a gate for each channel.
        editor.rewrite(8, partial(_move_to_maps, editor, node))


def _move_to_maps(editor: Editor, node: ir.Node) -> None:
    constants = [editor.float_constant(value) for value in node.inputs]
    shape = editor.shape(node.outputs[0])
    rank = len(shape)
    operands: list[Operand] = []
    for index, constant in enumerate(constants):
        if constant is None:
            operands.append(as_map(editor, operand(node, index)))
        elif constant.ndim:
            operands.append(constant.reshape((1,) * (rank - constant.ndim) + constant.shape).transpose(to_map(rank)))
        else:
            operands.append(constant)
    attributes = {name: each.value for name, each in node.attributes.items()}
    if node.op_type == "Concat":
        attributes["axis"] = to_map(rank).index(attributes["axis"] % rank)
    result = editor.add(node.op_type, *operands, shape=(shape[0], *shape[2:], shape[1]), **attributes)
    _hand_back(editor, node.outputs[0], result)


def _pixel_shuffle(editor: Editor, node: ir.Node) -> None:
    """The convolution before it writes each output straight to its place."""
    x = _source(node.inputs[0], to_planes(4))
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
    "BatchNormalization": _batch_norm,
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    deformable_convolution.OPERATOR: _deformable_convolution,
    "GlobalAveragePool": _average,
    "InstanceNormalization": _instance_norm,
    "DepthToSpace": _pixel_shuffle,
    "ReduceMean": _mean,
    "Reshape": _reshape,
    "Resize": _resize,
    "Shape": _shape,
    "Transpose": _transpose,
}
