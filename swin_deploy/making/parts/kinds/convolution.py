"""Convolutions of a map or a volume with its channels last, and of a map that is enlarged first."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.fused import Kernel
from swin_deploy.exporters.layers import FloatLinears
from swin_deploy.kernels.contract import PANEL, TAPPED
from swin_deploy.making.parts.base import Inputs, OneLayer, Part, Rounding, bias_of
from swin_deploy.making.parts.from_graph.editor import Editor
from swin_deploy.making.parts.kinds.linear import LinearPart
from swin_deploy.making.parts.kinds.resize import Sampling
from swin_deploy.making.parts.layers import to_planes, write_channels_last, write_planes
from swin_deploy.making.swin.weights import Linear
from swin_deploy.support.arrays import Array

Kind = TypeVar("Kind", bound="Convolution")


@dataclass(frozen=True, eq=False, kw_only=True)
class Convolution(OneLayer):
    """`weight` is [outputs, rows, columns, channels], or for a volume [outputs, rows, columns, slices, channels].

    The channels of any input `joined` follow those of `x`, for the subclasses whose kernels take one.

    strides, pads: one for each axis of the map. Those of the rows and the columns are equal.
    shuffle: above 1, each pixel's outputs are spread over a square or a cube of this side. They are then in the order
        of their places in it, and within a place in that of the channels. In a volume the filter is then one voxel.
    """

    kind = "convolution"
    takes_residual = takes_slope = True

    weight: Array
    bias: Array | None
    strides: tuple[int, ...]
    pads: tuple[int, ...]
    shuffle: int = 1

    @classmethod
    def of(cls: type[Kind], part: Convolution, **changes: Any) -> Kind:
        """The same convolution as one of this class."""
        return cls(**{field.name: getattr(part, field.name) for field in fields(part)} | changes)

    @property
    def layer(self) -> Linear:
        return Linear(f"{self.name}.layer", self.weight.reshape(len(self.weight), -1), self.bias)

    @property
    def keeps_a_3x3_map(self) -> bool:
        return (self.weight.shape[1], self.strides, self.pads, self.shuffle) == (3, (1, 1), (1, 1), 1)

    @property
    def _is_pointwise(self) -> bool:
        """Whether each pixel of the result comes from the same pixel of the input alone."""
        lengths = (*self.weight.shape[1:-1], *self.strides, self.shuffle)
        return all(length == 1 for length in lengths) and not any(self.pads)

    def kernel(self, inputs: Inputs) -> Kernel:
        outputs, side, *_ = self.weight.shape
        settings = {"outputs": outputs, "side": side, "stride": self.strides[-1], "pad": self.pads[-1]}
        depth = {"depth_side": 1, "depth_stride": 1, "depth_pad": 0}
        if self.weight.ndim == 5:
            depth = {"depth_side": self.weight.shape[3], "depth_stride": self.strides[0], "depth_pad": self.pads[0]}
        return Kernel("Convolution", 0.0, settings=self.settings(inputs) | settings | depth | {"shuffle": self.shuffle})

    def write(self, g: Graph, inputs: Inputs, linears: FloatLinears) -> str:
        rank = self.weight.ndim
        outputs, *sides = self.weight.shape
        x = g.op("Concat", inputs["x"], inputs["joined"], axis=-1) if "joined" in inputs else inputs["x"]
        planes = write_planes(g, x, rank)
        if rank == 5 and self.shuffle > 1:  # DepthToSpace takes no volume.
            matrix, bias = linears.matrix(g, self.layer)
            cube = [self.shuffle] * 3
            filters = g.op("Transpose", g.op("Reshape", matrix, [sides[-1], *cube, -1]), perm=to_planes(rank))
            bias = g.op("Slice", bias, [0], [outputs // self.shuffle**3])
            planes = g.op("ConvTranspose", planes, filters, bias, strides=g.setting("strides", cube))
        else:
            filters, bias = linears.filters(g, self.layer, sides, [0, *range(rank - 1, 2, -1), 1, 2])
            geometry = {
                "strides": g.setting("strides", list(self.strides)),
                "pads": g.setting("pads", [*self.pads] * 2),
            }
            planes = g.op("Conv", planes, filters, bias, **geometry)
            if self.shuffle > 1:
                planes = g.op("DepthToSpace", planes, blocksize=g.setting("blocksize", self.shuffle), mode="DCR")
        return self.write_ending(g, write_channels_last(g, planes, rank), inputs)

    def compute(self, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        rank = self.weight.ndim
        x = torch.cat([inputs["x"], inputs["joined"]], -1) if "joined" in inputs else inputs["x"]
        if self._is_pointwise:
            return self.compute_ending(rounding.linear(x, self.layer), inputs)  # Each pixel is rounded by itself.
        planes = rounding.factor(x, self.layer.name, by_token=False).movedim(-1, 1)
        filters = rounding.weight(self.layer).reshape(self.weight.shape).permute(0, *range(rank - 1, 2, -1), 1, 2)
        convolve = torch.nn.functional.conv2d if rank == 4 else torch.nn.functional.conv3d
        y = convolve(planes, filters, bias_of(self.layer), self.strides, self.pads).movedim(1, -1)
        if self.shuffle > 1:
            for axis in range(1, rank - 1):
                y = y.unflatten(-1, (self.shuffle, -1)).movedim(-2, axis + 1).flatten(axis, axis + 1)
        return self.compute_ending(y, inputs)


@dataclass(frozen=True, eq=False, kw_only=True)
class EnlargedConvolution(OneLayer):
    """A 3x3 convolution of a map that is first resized to its input `sides`. `weight` is as for `Convolution`.

    Its kernel mixes the channels on the small map, once for each tap, and resizes those results. So do its standard
    operators, where that takes fewer multiplies.
    """

    kind = "convolution"
    takes_residual = takes_slope = True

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

    def write(self, g: Graph, inputs: Inputs, linears: FloatLinears) -> str:
        side = math.sqrt(self.work / self.weight.size)  # That of the small map.
        write = self._write_mixing_first if side <= self.weight.shape[-1] / 2 else self._write_resizing_first
        return self.write_ending(g, write(g, inputs, *linears.matrix(g, self.layer)), inputs)

    def _write_mixing_first(self, g: Graph, inputs: Inputs, matrix: str, biases: str) -> str:
        """Resizing and summing the taps is one product for each axis. Its cost grows with the map's side."""
        outputs = len(self.weight)
        taps = g.op("Add", g.op("MatMul", inputs["x"], matrix), biases)
        # To [images, rows, the tap's row, columns, the tap's column, outputs].
        taps = g.op("Transpose", g.op("Reshape", taps, [0, 0, 0, -1, 3, 3, self._chunk]), perm=[0, 1, 4, 2, 5, 3, 6])
        width = outputs + -outputs % self._chunk
        with g.geometry():
            sides = g.op("Cast", inputs["sides"], to=ir.DataType.INT64)
            before = g.op("Shape", inputs["x"])
            rows, columns = (g.op("Gather", before, [axis]) for axis in (1, 2))
            down = self._write_shares(g, rows, g.op("Gather", sides, [0]))
            across = self._write_shares(g, columns, g.op("Gather", sides, [1]))
            by_row = g.op("Concat", [0], g.op("Mul", rows, [3]), [-1], axis=0)
            as_map = g.op("Concat", [0], sides, [width], axis=0)
        y = g.op("MatMul", across, g.op("Reshape", taps, [0, 0, 3, -1, width]))
        y = g.op("MatMul", down, g.op("Reshape", y, by_row))
        return g.op("Slice", g.op("Reshape", y, as_map), [0], [outputs], [3])

    def _write_shares(self, g: Graph, before: str, after: str) -> str:
        """[after, before * 3]: along one axis, how much of each small pixel's three taps a large pixel gets."""
        identity = g.op("EyeLike", g.op("Expand", 0.0, g.op("Concat", before, before, axis=0)))
        shares = self.sampling.write(g, g.op("Unsqueeze", identity, [0, 1]), g.op("Concat", after, before, axis=0))
        padded = g.op("Pad", g.op("Squeeze", shares, [0, 1]), [1, 0, 1, 0])
        taps = (g.op("Slice", padded, [tap], g.op("Add", after, [tap])) for tap in range(3))
        return g.op("Flatten", g.op("Concat", *(g.op("Unsqueeze", tap, [2]) for tap in taps), axis=2))

    def _write_resizing_first(self, g: Graph, inputs: Inputs, matrix: str, biases: str) -> str:
        outputs, _, _, channels = self.weight.shape
        taps = g.op("Transpose", g.op("Reshape", matrix, [channels, -1, 9, self._chunk]), perm=[1, 3, 0, 2])
        filters = g.op("Reshape", taps, [-1, channels, 3, 3])
        middle = g.op("Gather", g.op("Reshape", biases, [-1, 9, self._chunk]), [4], axis=1)
        filters, bias = (g.op("Slice", each, [0], [outputs], [0]) for each in (filters, g.op("Reshape", middle, [-1])))
        planes = self.sampling.write(g, write_planes(g, inputs["x"]), inputs["sides"])
        planes = g.op("Conv", planes, filters, bias, pads=[1] * 4)
        return write_channels_last(g, planes)

    def compute(self, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        outputs, _, _, channels = self.weight.shape
        taps = rounding.weight(self.layer).reshape(-1, 9, self._chunk, channels).permute(0, 2, 3, 1)
        filters = taps.reshape(-1, channels, 3, 3)[:outputs]
        planes = self.sampling.compute(
            rounding.factor(inputs["x"], self.layer.name).permute(0, 3, 1, 2), inputs["sides"]
        )
        bias = None if self.bias is None else torch.from_numpy(self.bias)
        y = torch.nn.functional.conv2d(planes, filters, bias, padding=1)
        return self.compute_ending(y.permute(0, 2, 3, 1), inputs)


def as_convolution(part: Part | None, rank: int) -> Convolution | None:
    """A linear layer over a map that has `rank` axes, as a convolution of one pixel, if it can be one."""
    if type(part) is not LinearPart or part.norm or part.activation.gelu:
        return None
    ones = (1,) * (rank - 2)
    return Convolution(
        name=part.name,
        work=part.work,
        activation=part.activation,
        weight=part.weight.reshape(len(part.weight), *ones, -1),
        bias=part.bias,
        strides=ones,
        pads=(0,) * len(ones),
    )


def add_convolution(
    editor: Editor,
    name: str,
    x: ir.Value,
    weight: Array,
    bias: Array | None,
    strides: tuple[int, ...] = (1, 1),
    pads: tuple[int, ...] = (1, 1),
    shuffle: int = 1,
) -> ir.Value:
    images, *lengths, _ = editor.shape(x)
    sides = (*weight.shape[3:-1], *weight.shape[1:3])
    axes = zip(lengths, sides, strides, pads, strict=True)
    after = [shuffle * ((length + 2 * pad - side) // stride + 1) for length, side, stride, pad in axes]
    shape = (images, *after, len(weight) // shuffle ** len(after))
    part = Convolution(
        name=name,
        work=math.prod(shape) * weight[0].size,
        weight=np.array(weight, order="C"),
        bias=None if bias is None else bias.copy(),
        strides=strides,
        pads=pads,
        shuffle=shuffle,
    )
    return editor.add_part(part, {"x": x}, shape)
