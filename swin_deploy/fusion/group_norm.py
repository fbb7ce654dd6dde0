"""GroupNorm, which PyTorch's exporter writes as an InstanceNormalization between two reshapes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.fused import Kernel
from swin_deploy.fusion.base import Inputs, Rounding, TracedPart, Unpack, write_channels_last, write_planes
from swin_deploy.fusion.editor import Editor, attribute, name_of
from swin_deploy.values.spec import Array


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupNorm(TracedPart):
    kind = "group norm"
    takes_slope = True

    groups: int
    weight: Array
    bias: Array
    eps: float

    def kernel(self, inputs: Inputs) -> Kernel:
        return Kernel("GroupNorm", self.eps, settings={"groups": self.groups, "slope": float(self.activation.slope)})

    def write(self, g: Graph, inputs: Inputs, unpack: Unpack) -> str:
        planes = write_planes(g, inputs["x"])
        neutral = (np.ones(self.groups, np.float32), np.zeros(self.groups, np.float32))
        grouped = g.op("Reshape", planes, [0, self.groups, -1])
        normalised = g.op("InstanceNormalization", grouped, *neutral, epsilon=g.epsilon(self.eps))
        with g.geometry():
            shape = g.op("Shape", planes)
        y = write_channels_last(g, g.op("Reshape", normalised, shape))
        y = g.op("Mul", y, g.parameter(f"{self.name}.norm.weight", self.weight))
        return self.activation.write(g, g.op("Add", y, g.parameter(f"{self.name}.norm.bias", self.bias)))

    def compute(self, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        planes = inputs["x"].permute(0, 3, 1, 2).contiguous()
        y = torch.group_norm(planes, self.groups, torch.from_numpy(self.weight), torch.from_numpy(self.bias), self.eps)
        return self.activation.compute(y.permute(0, 2, 3, 1))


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
        if vector is None or vector.shape not in ((shape[1], 1, 1), (1, shape[1], 1, 1)):
            break
        if reader.op_type == "Mul":
            weight = weight * vector.ravel()
            bias = bias * vector.ravel()
        else:
            bias = bias + vector.ravel()
        result = reader.outputs[0]
    eps = attribute(norm, "epsilon", 1e-5)
    return GroupNorm(name=name_of(norm), groups=grouped[1], weight=weight, bias=bias, eps=eps), result
