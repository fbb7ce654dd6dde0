"""A convolution that takes over steps of the GroupNorms beside it, so that they cost no pass over memory."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.fused import Kernel
from swin_deploy.exporters.layers import FloatLinears
from swin_deploy.making.parts.base import Activation, Inputs, Part, Rounding
from swin_deploy.making.parts.kinds.convolution import Convolution
from swin_deploy.making.parts.kinds.rescale import NormFactors, compute_rescaled, write_rescaled


@dataclass(frozen=True, eq=False, kw_only=True)
class NormedConvolution(Convolution):
    """It applies any input `factors` to x as it reads it, and then `input_slope` to the negative values.

    If the factors of its own result are wanted, its kernel finds them as it writes that.
    """

    input_slope: float = 1.0

    def kernel(self, inputs: Inputs) -> Kernel:
        kernel = super().kernel(inputs)
        settings = kernel.settings | {"joins": int("joined" in inputs), "rescales": int("factors" in inputs)}
        return replace(kernel, operator="RescalingConvolution", settings=settings)

    def kernel_with(self, follower: Part, inputs: Inputs) -> Kernel | None:
        if not isinstance(follower, NormFactors):
            return None
        settings = self.kernel(inputs).settings | {"groups": follower.norm.groups}
        return Kernel("MeasuringConvolution", follower.norm.eps, settings=settings)

    def write(self, g: Graph, inputs: Inputs, linears: FloatLinears) -> str:
        if "factors" in inputs:
            slope = g.parameter(f"{self.name}.input_slope", np.array([self.input_slope], np.float32))
            inputs = inputs | {"x": g.op("PRelu", write_rescaled(g, inputs["x"], inputs["factors"]), slope)}
        return super().write(g, inputs, linears)

    def compute(self, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        if "factors" in inputs:
            x = compute_rescaled(inputs["x"], inputs["factors"])
            inputs = inputs | {"x": Activation(self.input_slope).compute(x)}
        return super().compute(inputs, rounding)
