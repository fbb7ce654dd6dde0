"""What a part is: a piece of a model that one kernel computes, and that has one arithmetic and one check."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.fused import Kernel
from swin_deploy.exporters.layers import FloatLinears, activate
from swin_deploy.making.swin.rules import WindowRules
from swin_deploy.making.swin.weights import Linear
from swin_deploy.making.swin.windows import Windows
from swin_deploy.support.arrays import Size

# The graph's name for each of a part's inputs, by its name in the kernels' contract. Every part has the input `x`.
Inputs = dict[str, str]
# A part that has no windows of its own is checked in squares of this size.
_CHECKED_SQUARE = WindowRules((7, 7))


class Rounding:
    """The arithmetic that a part is computed in when it runs in PyTorch. This base class is exact float32.

    Subclasses simulate a bundle's rounding, or watch the layers' inputs for calibration.
    """

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        return torch.nn.functional.linear(self.factor(x, layer.name), self.weight(layer), bias_of(layer))

    def weight(self, layer: Linear) -> Tensor:
        """[outputs, inputs]"""
        return torch.from_numpy(layer.weight)

    def factor(self, x: Tensor, layer: str, by_token: bool = True) -> Tensor:
        """An activation as this layer multiplies it. The kernels round each token by itself, or else each image."""
        return x

    def mix(self, shares: Tensor, values: Tensor, layer: str) -> Tensor:
        """A window attention's weights times its values, which come from this layer."""
        return shares @ values

    def stored(self, tensor: Tensor) -> Tensor:
        """A norm's input, or a weight that is not a matrix, as the graph holds it."""
        return tensor


EXACT = Rounding()


@dataclass(frozen=True)
class Activation:
    """GELU, or else a factor on negative values: 1 for no activation, and 0 for ReLU."""

    slope: float = 1.0
    gelu: bool = False

    def write(self, g: Graph, x: str) -> str:
        if self.gelu:
            return activate(g, x, "gelu")
        if self.slope in (0, 1):
            return x if self.slope else g.op("Relu", x)
        return g.op("LeakyRelu", x, alpha=g.setting("alpha", self.slope))

    def compute(self, x: Tensor) -> Tensor:
        if self.gelu:
            return torch.nn.functional.gelu(x)
        return x if self.slope == 1 else torch.nn.functional.leaky_relu(x, self.slope)


NO_ACTIVATION = Activation()


@dataclass(frozen=True, eq=False, kw_only=True)
class Part(ABC):
    """A piece of a model with named inputs and one result. Maps have their channels last.

    name: its entry in the precision plan. The parts of one submodule share it, and `step` tells them apart.
    work: its multiplies for one batch of the export's size, where that decides its arithmetic.
    activation: ends it, after its input `residual` has been added, if it has one.
    """

    # The kind's name in the manifest.
    kind: ClassVar[str]
    step: ClassVar[str] = ""
    # Whether it can take over a sum, and an activation with a slope, that follow it in a trace.
    takes_residual: ClassVar[bool] = False
    takes_slope: ClassVar[bool] = False
    # Whether its standard operators multiply INT8 layers in integers. Otherwise they turn the weights into floats.
    integer_operators: ClassVar[bool] = False
    # If its result has this axis of channels, the gate measures the error in each channel, in place of each window.
    channel_axis: ClassVar[int | None] = None

    name: str
    work: int = 0
    activation: Activation = NO_ACTIVATION

    @property
    def layers(self) -> tuple[Linear, ...]:
        """Its products with weights. Each can be in INT8."""
        return ()

    @property
    def layer_names(self) -> list[str]:
        """What the precision plan calls its products."""
        return [layer.name for layer in self.layers]

    @property
    def magnifies_errors(self) -> bool:
        """Whether it is so sensitive that INT8 may ruin it and the parts before it."""
        return False

    @abstractmethod
    def kernel(self, inputs: Inputs) -> Kernel | None:
        """The call of the kernel that computes it, if there is one."""

    def kernel_with(self, follower: Part, inputs: Inputs) -> Kernel | None:
        """The call of a kernel whose second result is that of `follower`, a part that reads only this one's result."""
        return None

    @abstractmethod
    def write(self, g: Graph, inputs: Inputs, linears: FloatLinears) -> str:
        """Add its standard operators to a graph, with its layers written by `linears`. Returns the result."""

    @abstractmethod
    def compute(self, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        """Its result in PyTorch. Matching, calibration and the gate all use this."""

    def residual(self, inputs: dict[str, Tensor]) -> Tensor | None:
        """The input that its result is an update to. Errors are measured against the update alone."""
        return inputs.get("residual")

    def judged(self, result: Tensor, inputs: dict[str, Tensor]) -> Tensor:
        """The form of a result in which the gate measures its error."""
        return result

    def checked_windows(self, grid: Size) -> Windows:
        """The regions of a result with this grid in which the gate measures the error, each by itself."""
        return Windows.of(grid, _CHECKED_SQUARE)

    # Helpers for the kinds

    def write_ending(self, g: Graph, y: str, inputs: Inputs) -> str:
        if "residual" in inputs:
            y = g.op("Add", y, inputs["residual"])
        return self.activation.write(g, y)

    def compute_ending(self, y: Tensor, inputs: dict[str, Tensor]) -> Tensor:
        return self.activation.compute(y + inputs["residual"] if "residual" in inputs else y)

    def settings(self, inputs: Inputs) -> dict[str, int | float]:
        """The attributes that several kernels share."""
        return {"adds": int("residual" in inputs), "slope": float(self.activation.slope)}


@dataclass(frozen=True, eq=False, kw_only=True)
class OneLayer(Part):
    """A part whose only product is `layer`."""

    @property
    @abstractmethod
    def layer(self) -> Linear: ...

    @property
    def layers(self) -> tuple[Linear, ...]:
        return (self.layer,)


def bias_of(layer: Linear) -> Tensor | None:
    return None if layer.bias is None else torch.from_numpy(layer.bias)
