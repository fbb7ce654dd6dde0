"""Convolutions of a map with its channels last, and of a map that is enlarged first."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.fused import Kernel
from swin_deploy.fusion.base import Inputs, Rounding, TracedPart, Unpack, bias_of, write_channels_last, write_planes
from swin_deploy.fusion.editor import Editor
from swin_deploy.fusion.resize import Sampling
from swin_deploy.kernels.contract import PANEL, TAPPED
from swin_deploy.values.layers import Linear
from swin_deploy.values.spec import Array


@dataclass(frozen=True, eq=False, kw_only=True)
class Convolution(TracedPart):
    """`weight` is [outputs, rows, columns, channels].

    shuffle: above 1, each pixel's outputs are spread over a square of this side. They are then in the order [row of the
        square, column of the square, channel].
    """

    kind = "convolution"
    takes_residual = takes_slope = multiplies = takes_int8 = True

    weight: Array
    bias: Array | None
    stride: int = 1
    pad: int = 1
    shuffle: int = 1

    @property
    def layer(self) -> Linear:
        return Linear(f"{self.name}.layer", self.weight.reshape(len(self.weight), -1), self.bias)

    def kernel(self, inputs: Inputs) -> Kernel:
        outputs, side, _, _ = self.weight.shape
        settings = {"outputs": outputs, "side": side, "stride": self.stride, "pad": self.pad, "shuffle": self.shuffle}
        return Kernel("Convolution", 0.0, settings=self.settings(inputs) | settings)

    def write(self, g: Graph, inputs: Inputs, unpack: Unpack) -> str:
        outputs, side, _, channels = self.weight.shape
        matrix, bias = unpack(g, self.layer)
        filters = g.op("Transpose", g.op("Reshape", matrix, [side, side, channels, outputs]), perm=[3, 2, 0, 1])
        geometry = {"strides": g.setting("strides", [self.stride] * 2), "pads": g.setting("pads", [self.pad] * 4)}
        planes = g.op("Conv", write_planes(g, inputs["x"]), filters, bias, **geometry)
        if self.shuffle > 1:
            planes = g.op("DepthToSpace", planes, blocksize=g.setting("blocksize", self.shuffle), mode="DCR")
        return self.write_ending(g, write_channels_last(g, planes), inputs)

    def compute(self, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        planes = rounding.factor(inputs["x"], by_token=False).permute(0, 3, 1, 2)
        filters = rounding.weight(self.layer).reshape(self.weight.shape).permute(0, 3, 1, 2)
        y = torch.nn.functional.conv2d(planes, filters, bias_of(self.layer), self.stride, self.pad).permute(0, 2, 3, 1)
        if self.shuffle > 1:
            rows = y.unflatten(3, (self.shuffle, -1)).transpose(2, 3).flatten(1, 2)
            y = rows.unflatten(3, (self.shuffle, -1)).flatten(2, 3)
        return self.compute_ending(y, inputs)


@dataclass(frozen=True, eq=False, kw_only=True)
class EnlargedConvolution(TracedPart):
    """A 3x3 convolution of a map that is first resized to its input `sides`. `weight` is as for `Convolution`.

    Its kernel mixes the channels on the small map, once for each tap, and resizes those results.
    """

    kind = "convolution"
    takes_residual = takes_slope = multiplies = takes_int8 = True

    weight: Array
    bias: Array | None
    sampling: Sampling

    @property
    def _chunk(self) -> int:
        return PANEL if len(self.weight) % TAPPED else TAPPED

    @property
    def layer(self) -> Linear:
        """Its outputs are in the order [chunk, tap, output of the chunk]. The middle tap has the bias."""
        outputs, _, _, channels = self.weight.shape
        missing = -outputs % self._chunk
        taps = np.pad(self.weight.reshape(outputs, 9, channels), [(0, missing), (0, 0), (0, 0)])
        biases = np.zeros((outputs + missing, 9), np.float32)
        if self.bias is not None:
            biases[:outputs, 4] = self.bias
        weight = taps.reshape(-1, self._chunk, 9, channels).swapaxes(1, 2).reshape(-1, channels)
        return Linear(f"{self.name}.layer", weight, biases.reshape(-1, self._chunk, 9).swapaxes(1, 2).ravel())

    def kernel(self, inputs: Inputs) -> Kernel:
        settings = {"outputs": len(self.weight), "sampling": int(self.sampling)}
        return Kernel("EnlargedConvolution", 0.0, settings=self.settings(inputs) | settings)

    def write(self, g: Graph, inputs: Inputs, unpack: Unpack) -> str:
        outputs, _, _, channels = self.weight.shape
        matrix, biases = unpack(g, self.layer)
        taps = g.op("Transpose", g.op("Reshape", matrix, [channels, -1, 9, self._chunk]), perm=[1, 3, 0, 2])
        filters = g.op("Reshape", taps, [-1, channels, 3, 3])
        middle = g.op("Gather", g.op("Reshape", biases, [-1, 9, self._chunk]), [4], axis=1)
        filters, bias = (g.op("Slice", each, [0], [outputs], [0]) for each in (filters, g.op("Reshape", middle, [-1])))
        planes = self.sampling.write(g, write_planes(g, inputs["x"]), inputs["sides"])
        planes = g.op("Conv", planes, filters, bias, pads=[1] * 4)
        return self.write_ending(g, write_channels_last(g, planes), inputs)

    def compute(self, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        outputs, _, _, channels = self.weight.shape
        taps = rounding.weight(self.layer).reshape(-1, 9, self._chunk, channels).permute(0, 2, 3, 1)
        filters = taps.reshape(-1, channels, 3, 3)[:outputs]
        planes = self.sampling.compute(rounding.factor(inputs["x"], by_token=True).permute(0, 3, 1, 2), inputs["sides"])
        bias = None if self.bias is None else torch.from_numpy(self.bias)
        y = torch.nn.functional.conv2d(planes, filters, bias, padding=1)
        return self.compute_ending(y.permute(0, 2, 3, 1), inputs)


def add_convolution(
    editor: Editor, name: str, x: ir.Value, weight: Array, bias: Array | None, stride: int = 1, pad: int = 1
) -> ir.Value:
    images, *sides, _ = editor.shape(x)
    shape = (images, *((side + 2 * pad - weight.shape[1]) // stride + 1 for side in sides), len(weight))
    work = math.prod(shape) * weight[0].size
    own_bias = None if bias is None else bias.copy()
    part = Convolution(name=name, work=work, weight=np.array(weight, order="C"), bias=own_bias, stride=stride, pad=pad)
    return editor.add_part(part, {"x": x}, shape)
