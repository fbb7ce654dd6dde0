"""Resizing with nearest or linear sampling: of a map with its channels last, or of planes."""

from __future__ import annotations

import enum
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.fused import Kernel
from swin_deploy.exporters.layers import FloatLinears
from swin_deploy.making.parts.base import Inputs, Part, Rounding
from swin_deploy.making.parts.from_graph.editor import Editor, attribute, operand
from swin_deploy.making.parts.layers import write_channels_last, write_planes


class Sampling(enum.IntEnum):
    """PyTorch's three common modes, numbered as the kernels know them."""

    NEAREST = 0
    LINEAR = 1
    LINEAR_CORNERS = 2

    def write(self, g: Graph, planes: str, sides: str) -> str:
        with g.geometry():
            leading = g.op("Slice", g.op("Shape", planes), [0], [2])
            sizes = g.op("Concat", leading, g.op("Cast", sides, to=ir.DataType.INT64), axis=0)
        mode, coordinates = _ATTRIBUTES[self]
        settings = {"mode": mode, "coordinate_transformation_mode": coordinates}
        attributes = {name: g.setting(name, value) for name, value in settings.items()}
        return g.op("Resize", planes, None, None, sizes, nearest_mode="floor", **attributes)

    def compute(self, planes: Tensor, sides: Tensor) -> Tensor:
        size = sides.long().tolist()
        if self is Sampling.NEAREST:
            return torch.nn.functional.interpolate(planes, size)
        corners = self is Sampling.LINEAR_CORNERS
        return torch.nn.functional.interpolate(planes, size, mode="bilinear", align_corners=corners)


_ATTRIBUTES = {
    Sampling.NEAREST: ("nearest", "asymmetric"),
    Sampling.LINEAR: ("linear", "half_pixel"),
    Sampling.LINEAR_CORNERS: ("linear", "align_corners"),
}


@dataclass(frozen=True, eq=False, kw_only=True)
class ResizeMap(Part):
    """Its input `sides` has the rows and columns of its result."""

    kind = "resize"
    takes_residual = takes_slope = True

    sampling: Sampling

    def kernel(self, inputs: Inputs) -> Kernel:
        return Kernel("ResizeMap", 0.0, settings=self.settings(inputs) | {"sampling": int(self.sampling)})

    def write(self, g: Graph, inputs: Inputs, linears: FloatLinears) -> str:
        planes = self.sampling.write(g, write_planes(g, inputs["x"]), inputs["sides"])
        return self.write_ending(g, write_channels_last(g, planes), inputs)

    def compute(self, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        planes = self.sampling.compute(inputs["x"].permute(0, 3, 1, 2), inputs["sides"])
        return self.compute_ending(planes.permute(0, 2, 3, 1), inputs)


@dataclass(frozen=True, eq=False, kw_only=True)
class ResizePlanes(Part):
    """For a result that is wanted as planes, such as a segmenter's scores."""

    kind = "resize"

    sampling: Sampling

    def kernel(self, inputs: Inputs) -> Kernel:
        return Kernel("ResizePlanes", 0.0, settings={"sampling": int(self.sampling), "slope": 1.0})

    def write(self, g: Graph, inputs: Inputs, linears: FloatLinears) -> str:
        return self.sampling.write(g, inputs["x"], inputs["sides"])

    def compute(self, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        return self.sampling.compute(inputs["x"], inputs["sides"])


def sampling_of(editor: Editor, node: ir.Node) -> Sampling | None:
    """That of a Resize node, if it resizes only the rows and columns of planes, in a way that a kernel does."""
    before = editor.shape(node.inputs[0])
    after = editor.shape(node.outputs[0])
    if len(before) != 4 or before[:2] != after[:2] or attribute(node, "antialias") or "axes" in node.attributes:
        return None
    if not _has_sizes(node):
        # With other factors, the sampling follows the factor and not the rounded size.
        factors = editor.constant(node.inputs[2])
        if factors is None or (factors != np.rint(factors)).any():
            return None
    mode = attribute(node, "mode", "nearest")
    if mode == "nearest" and attribute(node, "nearest_mode") != "floor":
        return None
    stated = (mode, attribute(node, "coordinate_transformation_mode", "half_pixel"))
    return next((sampling for sampling, own in _ATTRIBUTES.items() if own == stated), None)


def sides_of(editor: Editor, node: ir.Node) -> ir.Value:
    """The rows and columns of a Resize node's result, as int32."""
    result = node.outputs[0]
    if result.shape is not None and all(isinstance(side, int) for side in result.shape[2:]):
        return editor.value_of(np.array(editor.shape(result)[2:], np.int32))
    if _has_sizes(node):
        sides = editor.add("Slice", operand(node, 3), [2], [4])
    else:
        factors = np.asarray(editor.constant(node.inputs[2]))[2:].astype(np.int64)
        sides = editor.add("Mul", editor.add("Slice", editor.add("Shape", operand(node, 0)), [2], [4]), factors)
    return editor.add("Cast", sides, to=ir.DataType.INT32)


def _has_sizes(node: ir.Node) -> bool:
    return len(node.inputs) > 3 and node.inputs[3] is not None
