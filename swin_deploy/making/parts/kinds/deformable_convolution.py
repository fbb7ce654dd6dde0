"""torchvision's deformable convolution, which opset 17 lacks. A trace has a placeholder node for it.

Its standard operators sample and multiply one tap at a time, so they never hold the samples of the whole filter.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from swin_deploy.exporters.builder import KEEP_FP32, Graph
from swin_deploy.exporters.fused import Kernel
from swin_deploy.exporters.layers import FloatLinears
from swin_deploy.making.parts.base import Inputs, OneLayer, Rounding, bias_of
from swin_deploy.making.parts.from_graph.editor import attribute, name_of, operand
from swin_deploy.making.parts.layers import write_channels_last, write_planes
from swin_deploy.making.swin.weights import Linear
from swin_deploy.support.arrays import Array

# The placeholder's inputs are planes: the map, the offsets and perhaps the shares. Its attributes hold all the rest.
DOMAIN = "ai.swin_deploy.deformable"
OPERATOR = "DeformableConvolution"
_ROLES = ("x", "offsets", "shares")


@dataclass(frozen=True, eq=False, kw_only=True)
class DeformableConvolution(OneLayer):
    """`weight` is [outputs, taps, channels]. Each of `groups` equal shares of the channels has its own offsets.

    taps: [taps, row or column], where each reads for the first pixel of the result, before its offset.
    Its input `offsets` has the channels [group, tap, row or column], and `shares`, if there is one, [group, tap].
    """

    kind = "deformable convolution"
    takes_residual = takes_slope = True

    weight: Array
    bias: Array | None
    taps: Array
    strides: tuple[int, int]
    groups: int

    @property
    def layer(self) -> Linear:
        return Linear(f"{self.name}.layer", self.weight.reshape(len(self.weight), -1), self.bias)

    def kernel(self, inputs: Inputs) -> Kernel:
        down, across = self.strides
        own = {
            "outputs": len(self.weight),
            "weighs": int("shares" in inputs),
            "stride_down": down,
            "stride_across": across,
        }
        return Kernel(OPERATOR, 0.0, settings=self.settings(inputs) | own)

    def write(self, g: Graph, inputs: Inputs, linears: FloatLinears) -> str:
        planes = {role: write_planes(g, inputs[role]) for role in _ROLES if role in inputs}
        y = self.write_on_planes(g, planes, *linears.matrix(g, self.layer))
        return self.write_ending(g, write_channels_last(g, y), inputs)

    def write_on_planes(self, g: Graph, planes: Inputs, matrix: str, bias: str) -> str:
        """`matrix` is [taps * channels, outputs]."""
        outputs, count, channels = self.weight.shape
        filters = g.op("Transpose", g.op("Reshape", matrix, [count, channels, outputs, 1, 1]), perm=[0, 2, 1, 3, 4])
        with g.geometry():
            sides = g.op("Slice", g.op("Shape", planes["x"]), [2], [4])
            result_sides = g.op("Slice", g.op("Shape", planes["offsets"]), [2], [4])

        def reshaped(x: str, leading: list[int], last: str, tag: str = "") -> str:
            return g.op("Reshape", x, g.op("Concat", leading, last, axis=0), tag=tag)

        # Each group of channels is an image of its own while it is sampled.
        x = reshaped(planes["x"], [-1, channels // self.groups], sides)
        grids = self._grids(
            g, reshaped(planes["offsets"], [-1, count, 2], result_sides, KEEP_FP32), sides, result_sides
        )
        shares = reshaped(planes["shares"], [-1, count], result_sides) if "shares" in planes else None
        total = ""
        for tap in range(count):
            index = np.array(tap, np.int64)
            samples = g.op("GridSample", x, g.op("Gather", grids, index, tag=KEEP_FP32), tag=KEEP_FP32)
            if shares:
                samples = g.op("Mul", samples, g.op("Gather", shares, [tap], axis=1))
            if self.groups > 1:
                samples = reshaped(samples, [-1, channels], result_sides)
            term = g.op("Conv", samples, g.op("Gather", filters, index), *([] if total else [bias]))
            total = g.op("Add", total, term) if total else term
        return total

    def _grids(self, g: Graph, offsets: str, sides: str, result_sides: str) -> str:
        """[taps, images, rows, columns, x or y], on GridSample's scale of -1 to 1."""

        def exact(operator: str, *operands: str | float | list[int] | Array, **attributes: object) -> str:
            return g.op(operator, *operands, tag=KEEP_FP32, **attributes)  # type: ignore[arg-type]

        taps = g.op("Reshape", g.parameter(f"{self.name}.taps", self.taps), [-1, 1, 1, 1, 2], tag=KEEP_FP32)
        places = exact("Add", exact("Transpose", offsets, perm=[1, 0, 3, 4, 2]), taps)
        for axis, (stride, along) in enumerate(zip(self.strides, ([-1, 1, 1], [-1, 1]), strict=True)):
            with g.geometry():
                length = g.op("Gather", result_sides, np.array(axis, np.int64))
                steps = g.op("Range", np.array(0, np.int64), length, np.array(1, np.int64))
                steps = g.op("Mul", g.op("Reshape", steps, along), [stride, 0] if axis == 0 else [0, stride])
            places = exact("Add", places, exact("Cast", steps, to=ir.DataType.FLOAT))
        doubled = exact("Add", exact("Mul", places, 2.0), 1.0)
        scaled = exact("Sub", exact("Div", doubled, exact("Cast", sides, to=ir.DataType.FLOAT)), 1.0)
        return exact("Gather", scaled, [1, 0], axis=-1)

    def compute(self, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        outputs, count, channels = self.weight.shape
        images, rows, columns, _ = inputs["offsets"].shape
        planes = inputs["x"].permute(0, 3, 1, 2).reshape(images * self.groups, -1, *inputs["x"].shape[1:3])
        offsets = inputs["offsets"].unflatten(3, (self.groups, count, 2)).movedim(3, 1).flatten(0, 1)
        starts = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).reshape(rows, columns, 2)
        starts = starts * torch.tensor(self.strides)
        weights = rounding.weight(self.layer).reshape(self.weight.shape)
        bias = bias_of(self.layer)
        total = torch.zeros(outputs) if bias is None else bias
        for tap, place in enumerate(torch.from_numpy(self.taps)):
            grid = (2 * (offsets[:, :, :, tap] + place + starts) + 1) / torch.tensor(planes.shape[2:]) - 1
            samples = torch.nn.functional.grid_sample(planes, grid.flip(-1), align_corners=False)
            samples = samples.reshape(images, self.groups, -1, rows, columns).permute(0, 3, 4, 1, 2)
            if "shares" in inputs:
                samples = samples * inputs["shares"][..., tap::count, None]
            total = (
                total
                + rounding.factor(samples.reshape(images, rows, columns, channels), self.layer.name, by_token=False)
                @ weights[:, tap].T
            )
        return self.compute_ending(total, inputs)


def from_placeholder(node: ir.Node) -> tuple[DeformableConvolution, dict[str, ir.Value]]:
    """The part, and its inputs as planes."""
    weight, bias, taps = (node.attributes[name].as_tensor().numpy().copy() for name in ("weight", "bias", "taps"))
    down, across = attribute(node, "strides")
    part = DeformableConvolution(
        name=name_of(node),
        weight=weight,
        bias=bias,
        taps=taps,
        strides=(down, across),
        groups=attribute(node, "groups"),
    )
    return part, {role: operand(node, index) for index, role in enumerate(_ROLES[: len(node.inputs)])}


def expand_placeholders(graph: ir.Graph) -> None:
    """Put standard operators in the place of each placeholder that has not become a fused part."""
    nodes = [node for node in graph if node.domain == DOMAIN]
    if not nodes:
        return
    g = Graph(opset=graph.opset_imports[""], taken=set(ir.convenience.create_value_mapping(graph)))
    for number, node in enumerate(nodes):
        part, planes = from_placeholder(node)
        part = replace(part, name=f"{part.name}/deformable_{number}")
        g.scope = part.name
        assert part.bias is not None
        tensors = (g.parameter(f"{part.name}.weight", part.layer.weight.T), g.parameter(f"{part.name}.bias", part.bias))
        result = g.value(part.write_on_planes(g, {role: g.adopt(value) for role, value in planes.items()}, *tensors))
        result.type = node.outputs[0].type
        result.shape = node.outputs[0].shape
        ir.convenience.replace_all_uses_with(node.outputs[0], result)
        graph.insert_before(node, g.take_nodes_from(0))
        graph.remove(node, safe=True)
    for initializer in g.initializers():
        graph.register_initializer(initializer)
