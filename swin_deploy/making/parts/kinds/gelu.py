"""A GELU that no other part has taken over, as after a convolution. A trace has five nodes for it."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.fused import Kernel
from swin_deploy.exporters.layers import FloatLinears
from swin_deploy.making.parts.base import Activation, Inputs, Part, Rounding

_GELU = Activation(gelu=True)


@dataclass(frozen=True, eq=False, kw_only=True)
class Gelu(Part):
    kind = "GELU"

    def kernel(self, inputs: Inputs) -> Kernel:
        return Kernel("LoneGelu", 0.0)

    def write(self, g: Graph, inputs: Inputs, linears: FloatLinears) -> str:
        return _GELU.write(g, inputs["x"])

    def compute(self, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        return _GELU.compute(inputs["x"])
