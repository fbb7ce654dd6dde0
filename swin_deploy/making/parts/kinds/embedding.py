"""Patch embedding: a convolution whose stride is its size, a LayerNorm, and perhaps an absolute position embedding."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from torch import Tensor, nn

from swin_deploy.exporters.builder import FunctionBody, Graph
from swin_deploy.exporters.fused import Kernel
from swin_deploy.exporters.geometry import Grid
from swin_deploy.exporters.layers import FloatLinears, layer_norm
from swin_deploy.kernels.contract import PANEL
from swin_deploy.making.parts.base import Inputs, Rounding
from swin_deploy.making.parts.from_module.modules import layer_and_norm, weights_of
from swin_deploy.making.parts.from_module.submodule import Mismatch, Record, Submodule, SubmodulePart
from swin_deploy.making.parts.writing import Writer
from swin_deploy.making.swin.eager_layers import patch_embedding
from swin_deploy.making.swin.rules import PatchRule
from swin_deploy.making.swin.windows import patch_grid
from swin_deploy.support.arrays import Size

_IMAGE_CHANNELS = 4


@dataclass(frozen=True, eq=False)
class PatchEmbedding(Submodule):
    """A patch embedding. Its weights are the convolution `proj`, and perhaps a `norm` and a `position`.

    It takes an image, so its `grid` is the image's height and width. It is never quantised.
    """

    kind = "stem"
    graph_input = "planes"

    rule: PatchRule
    eps: float

    @property
    def parts(self) -> tuple[SubmodulePart[Any], ...]:
        return (Embed(name=self.name, of=self),)

    @property
    def widths(self) -> tuple[int, int]:
        outputs, inputs, _, _ = self.weights["proj.weight"].shape
        return inputs, outputs

    @property
    def patch(self) -> int:
        return self.weights["proj.weight"].shape[-1]

    def grid_after(self, grid: Any) -> Any:
        return patch_grid(grid, self.patch, self.rule)

    def size_cases(self, grid: Size) -> set[tuple[object, ...]]:
        return {("whole patches", grid[0] % self.patch == 0, grid[1] % self.patch == 0)}

    @classmethod
    def from_module(cls, name: str, module: nn.Module) -> Self | None:
        if not (found := layer_and_norm(module)):
            return None
        layer, norm = found
        if not isinstance(layer, nn.Conv2d) or layer.groups != 1:
            return None
        side = layer.kernel_size[0]
        if side == 1 or not tuple(layer.kernel_size) == tuple(layer.stride) == (side, side):
            return None
        weights = {"proj.bias": np.zeros(layer.out_channels, np.float32)}
        weights |= weights_of("proj", layer) | weights_of("norm", norm)
        return cls(name, weights, (0, 0), rule="drop", eps=norm.eps)

    def candidates(self, record: Record) -> Iterable[Self]:
        if not record.is_first and self.widths[0] > _IMAGE_CHANNELS:  # The kernel is tuned for few channels.
            raise Mismatch("it is not the first part")
        return self, replace(self, rule="pad")

    def write(self, writer: Writer, x: str, grid: Grid) -> tuple[list[str], Grid]:
        geometry = writer.geometry

        def embed(image: str, patches: Grid) -> str:
            return writer.write(self.parts[0].placed(geometry, patches), {"x": image})

        g = writer.graph
        tokens, patches = geometry.patches(g, x, grid, self.patch, self.rule, embed)
        if "position" in self.weights:
            tokens = g.op("Add", tokens, geometry.position_embedding(g, self.weights["position"], patches))
        return [tokens], patches


@dataclass(frozen=True, eq=False, kw_only=True)
class Embed(SubmodulePart[PatchEmbedding]):
    """It is written from a padded NCHW image, and is placed on the grid of the patches."""

    def kernel(self, inputs: Inputs) -> Kernel | None:
        return Kernel("Embed", self.of.eps, size=self.of.patch) if "norm.weight" in self.of.weights else None

    def write(self, g: Graph, inputs: Inputs, linears: FloatLinears) -> str:
        assert self.place
        geometry, patches = self.place
        bias = g.parameter(f"{self.name}.proj.bias", self.of.weights["proj.bias"])
        y = g.op("Conv", inputs["x"], self._filter(g), bias, strides=[self.of.patch, self.of.patch])
        y = geometry.flatten(g, y, patches, self.of.widths[1])
        return layer_norm(g, g.op("Transpose", y, perm=[0, 2, 1]), self.of.norm("norm", self.of.eps))

    def _filter(self, g: Graph) -> str:
        """The kernel reads it as [channels * patch * patch, width], with the width padded to whole panels."""
        name = f"{self.name}.proj.weight"
        weight = self.of.weights["proj.weight"]
        if not isinstance(g, FunctionBody):
            return g.parameter(name, weight)
        width = len(weight)
        stored = np.pad(weight.reshape(width, -1).T, ((0, 0), (0, -width % PANEL)))
        matrix = g.op("Slice", g.parameter(name, stored), [0], [width], [1])
        return g.op("Reshape", g.op("Transpose", matrix, perm=[1, 0]), list(weight.shape))

    def compute(self, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        return patch_embedding(inputs["x"].permute(0, 3, 1, 2), self.of.tensors(rounding), self.of.rule, self.of.eps)
