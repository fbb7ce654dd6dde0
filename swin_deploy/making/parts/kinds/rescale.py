"""The two steps of a GroupNorm, which the convolutions beside it can take over: finding factors, and applying them.

A map's factors have as many axes as the map: [images, 3, 1, ..., channels]. The three are a mean, a scale and a bias,
and turn a value into (value - mean) * scale + bias.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from swin_deploy.exporters.builder import KEEP_FP32, Graph
from swin_deploy.exporters.fused import Kernel
from swin_deploy.exporters.layers import FloatLinears
from swin_deploy.exporters.moments import deviation_of
from swin_deploy.making.parts.base import Inputs, Part, Rounding
from swin_deploy.making.parts.kinds.group_norm import GroupNorm


def write_rescaled(g: Graph, x: str, factors: str) -> str:
    for row, operator in enumerate(("Sub", "Mul", "Add")):
        x = g.op(operator, x, g.op("Slice", factors, [row], [row + 1], [1], tag=KEEP_FP32), tag=KEEP_FP32)
    return x


def compute_rescaled(x: Tensor, factors: Tensor) -> Tensor:
    mean, scale, bias = factors.split(1, 1)
    return (x - mean).mul_(scale).add_(bias)


@dataclass(frozen=True, eq=False, kw_only=True)
class NormFactors(Part):
    """The factors with which `norm` would rescale a map that has `rank` axes."""

    kind = "group norm"

    norm: GroupNorm
    rank: int

    def kernel(self, inputs: Inputs) -> Kernel:
        return Kernel("NormFactors", self.norm.eps, settings={"groups": self.norm.groups, "slope": 1.0})

    def write(self, g: Graph, inputs: Inputs, linears: FloatLinears) -> str:
        norm = self.norm
        channels = len(norm.weight)
        x = g.op("Reshape", inputs["x"], [0, 0, -1, channels], tag=KEEP_FP32)
        mean = norm.write_means(g, x)
        deviation = deviation_of(g, g.op("Sub", x, mean, tag=KEEP_FP32), partial(norm.write_means, g), norm.eps)
        scale = g.op("Div", g.parameter(f"{self.name}.norm.weight", norm.weight), deviation, tag=KEEP_FP32)
        # The bias is the same for every image, so it is added to an empty third row.
        rows = g.op("Pad", g.op("Concat", mean, scale, axis=1, tag=KEEP_FP32), [0, 0, 0, 0, 0, 1, 0, 0], tag=KEEP_FP32)
        third = np.array([[[0]], [[0]], [[1]]], np.float32)
        bias = g.op("Mul", g.parameter(f"{self.name}.norm.bias", norm.bias), third, tag=KEEP_FP32)
        shape = [0, 3, *[1] * (self.rank - 3), channels]
        return g.op("Reshape", g.op("Add", rows, bias, tag=KEEP_FP32), shape, tag=KEEP_FP32)

    def compute(self, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        norm = self.norm
        by_group = inputs["x"].flatten(1, -2).unflatten(-1, (norm.groups, -1))
        moments = torch.var_mean(by_group, (1, 3), correction=0)
        variance, mean = (each.repeat_interleave(by_group.shape[-1], 1) for each in moments)
        scale = torch.from_numpy(norm.weight) / (variance + norm.eps).sqrt()
        factors = torch.stack([mean, scale, torch.from_numpy(norm.bias).expand_as(mean)], 1)
        return factors.reshape(len(factors), 3, *[1] * (self.rank - 3), -1)

    def judged(self, result: Tensor, inputs: dict[str, Tensor]) -> Tensor:
        """A large mean would hide an error in a small scale. So these are each channel's ends, once rescaled."""
        axes = tuple(range(1, self.rank - 1))
        ends = [inputs["x"].amin(axes, keepdim=True), inputs["x"].amax(axes, keepdim=True)]
        return compute_rescaled(torch.cat(ends, 1), result)


@dataclass(frozen=True, eq=False, kw_only=True)
class Rescale(Part):
    """Applies its input `factors` to x, and any `residual_factors` to its residual."""

    kind = "rescale"
    takes_residual = takes_slope = True

    def kernel(self, inputs: Inputs) -> Kernel:
        settings = self.settings(inputs) | {"rescales_residual": int("residual_factors" in inputs)}
        return Kernel("Rescale", 0.0, settings=settings)

    def write(self, g: Graph, inputs: Inputs, linears: FloatLinears) -> str:
        if "residual_factors" in inputs:
            inputs = inputs | {"residual": write_rescaled(g, inputs["residual"], inputs["residual_factors"])}
        return self.write_ending(g, write_rescaled(g, inputs["x"], inputs["factors"]), inputs)

    def compute(self, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        if "residual_factors" in inputs:
            inputs = inputs | {"residual": compute_rescaled(inputs["residual"], inputs["residual_factors"])}
        return self.compute_ending(compute_rescaled(inputs["x"], inputs["factors"]), inputs)

    def residual(self, inputs: dict[str, Tensor]) -> Tensor | None:
        return None if "residual_factors" in inputs else inputs.get("residual")
