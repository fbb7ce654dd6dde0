"""GroupNorm, which PyTorch's exporter writes as an InstanceNormalization between two reshapes, and InstanceNorm."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir
import torch
from torch import Tensor

from swin_deploy.exporters.builder import KEEP_FP32, Graph
from swin_deploy.exporters.fused import Kernel
from swin_deploy.exporters.layers import FloatLinears
from swin_deploy.exporters.moments import mean_by_axes, standardised
from swin_deploy.making.parts.base import Inputs, Part, Rounding
from swin_deploy.making.parts.from_graph.editor import Editor, Operand, attribute, name_of, operand
from swin_deploy.support.arrays import Array


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupNorm(Part):
    kind = "group norm"
    takes_residual = takes_slope = True

    groups: int
    weight: Array
    bias: Array
    eps: float

    def kernel(self, inputs: Inputs) -> Kernel:
        return Kernel("GroupNorm", self.eps, settings=self.settings(inputs) | {"groups": self.groups})

    def write_means(self, g: Graph, values: str) -> str:
        """From [images, rows, columns, channels], the mean of each channel's group, as [images, 1, 1, channels]."""
        channels = len(self.weight)
        of_channels = g.op("Reshape", mean_by_axes(g, values, 2, 1), [0, self.groups, -1], tag=KEEP_FP32)
        of_groups = mean_by_axes(g, of_channels, 2)
        repeated = g.op("Expand", of_groups, [channels // self.groups], tag=KEEP_FP32)
        return g.op("Reshape", repeated, [0, 1, 1, channels], tag=KEEP_FP32)

    def write(self, g: Graph, inputs: Inputs, linears: FloatLinears) -> str:
        x = g.op("Reshape", inputs["x"], [0, 0, -1, len(self.weight)])
        y = standardised(g, x, partial(self.write_means, g), self.eps)
        with g.geometry():
            shape = g.op("Shape", inputs["x"])
        y = g.op("Mul", g.op("Reshape", y, shape), g.parameter(f"{self.name}.norm.weight", self.weight))
        return self.write_ending(g, g.op("Add", y, g.parameter(f"{self.name}.norm.bias", self.bias)), inputs)

    def compute(self, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        planes = inputs["x"].movedim(-1, 1).contiguous()
        y = torch.group_norm(planes, self.groups, torch.from_numpy(self.weight), torch.from_numpy(self.bias), self.eps)
        return self.compute_ending(y.movedim(1, -1), inputs)


def unflatten_group_norms(editor: Editor) -> None:
    """With no weights, a GroupNorm's last Reshape is merged with a flattening that follows. This parts them again."""
    for norm in editor.nodes("InstanceNormalization"):
        grouping = operand(norm, 0).producer()
        flattening = editor.sole_reader(norm.outputs[0], "Reshape")
        if not (grouping and grouping.op_type == "Reshape" and flattening):
            continue
        planes = operand(grouping, 0)
        shape = editor.shape(planes)
        if len(shape) in (4, 5) and editor.shape(flattening.outputs[0]) == (*shape[:2], math.prod(shape[2:])):
            target: Operand = list(shape) if editor.one_shape else editor.add("Shape", planes)
            normed = editor.add("Reshape", norm.outputs[0], target, shape=shape)
            flat = editor.add("Reshape", normed, [0, 0, -1], shape=editor.shape(flattening.outputs[0]))
            editor.replace(flattening.outputs[0], flat)


def match_group_norm(editor: Editor, reshape: ir.Node) -> tuple[GroupNorm, ir.Value] | None:
    """The part that starts at this Reshape of planes, and the planes that it gives."""
    shape = editor.shape(reshape.inputs[0])
    grouped = editor.shape(reshape.outputs[0])
    norm = editor.sole_reader(reshape.outputs[0], "InstanceNormalization")
    back = norm and editor.sole_reader(norm.outputs[0], "Reshape")
    if not (norm and back) or len(grouped) != 3 or grouped[0] != shape[0] or shape[1] % grouped[1]:
        return None
    factors, offsets = (editor.float_constant(value) for value in norm.inputs[1:])
    if editor.shape(back.outputs[0]) != shape or factors is None or offsets is None:
        return None
    members = shape[1] // grouped[1]
    weight = factors.repeat(members)
    bias = offsets.repeat(members)
    result = back.outputs[0]
    while reader := editor.sole_reader(result, "Mul", "Add"):
        vector = editor.float_constant(next(value for value in reader.inputs if value is not result))
        per_channel = (shape[1], *(1 for _ in shape[2:]))
        if vector is None or vector.shape not in (per_channel, (1, *per_channel)):
            break
        if reader.op_type == "Mul":
            weight = weight * vector.ravel()
            bias = bias * vector.ravel()
        else:
            bias = bias + vector.ravel()
        result = reader.outputs[0]
    eps = attribute(norm, "epsilon", 1e-5)
    return GroupNorm(name=name_of(norm), groups=grouped[1], weight=weight, bias=bias, eps=eps), result


def match_instance_norm(editor: Editor, node: ir.Node) -> GroupNorm | None:
    """Each channel is a group."""
    weight, bias = (editor.float_constant(value) for value in node.inputs[1:])
    if weight is None or bias is None:
        return None
    eps = attribute(node, "epsilon", 1e-5)
    return GroupNorm(name=name_of(node), groups=len(weight), weight=weight.copy(), bias=bias.copy(), eps=eps)
