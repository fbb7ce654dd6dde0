"""What every part of a traced graph must be able to do: write its nodes, and compute itself in PyTorch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.fused import Kernel
from swin_deploy.exporters.layers import activate
from swin_deploy.making.swin.weights import Linear, Norm

# The graph's name for each of a part's inputs, by its name in the kernels' contract.
Inputs = dict[str, str]
# Stores a layer in the kernels' order, and returns its float matrix [inputs, outputs] and its bias.
Unpack = Callable[[Graph, Linear], list[str]]


class Rounding:
    """The arithmetic that a part is computed in when it runs in PyTorch. This base class is exact float32."""

    def weight(self, layer: Linear) -> Tensor:
        """[outputs, inputs]"""
        return torch.from_numpy(layer.weight)

    def factor(self, x: Tensor, by_token: bool) -> Tensor:
        """The input of a product. The kernels round each token by itself, or else larger pieces."""
        return x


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
class TracedPart(ABC):
    """A stretch of a traced graph that one kernel computes. Maps have their channels last.

    Its input `residual`, if it has one, is added to its result before the activation.
    work: its multiplies for one batch of the export's size.
    """

    # The kind's name in the manifest.
    kind: ClassVar[str]
    takes_residual: ClassVar[bool] = False
    takes_slope: ClassVar[bool] = False
    # Whether it multiplies in the arithmetic that the precision plan gives it, and whether that can be INT8.
    multiplies: ClassVar[bool] = False
    takes_int8: ClassVar[bool] = False

    name: str
    work: int = 0
    activation: Activation = NO_ACTIVATION

    @property
    def layer_names(self) -> list[str]:
        """What the precision plan calls its products."""
        return [f"{self.name}.layer"] if self.multiplies else []

    @abstractmethod
    def kernel(self, inputs: Inputs) -> Kernel: ...

    @abstractmethod
    def write(self, g: Graph, inputs: Inputs, unpack: Unpack) -> str:
        """Add its standard operators to a graph, and return the result."""

    @abstractmethod
    def compute(self, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor: ...

    def write_ending(self, g: Graph, y: str, inputs: Inputs) -> str:
        if "residual" in inputs:
            y = g.op("Add", y, inputs["residual"])
        return self.activation.write(g, y)

    def compute_ending(self, y: Tensor, inputs: dict[str, Tensor]) -> Tensor:
        return self.activation.compute(y + inputs["residual"] if "residual" in inputs else y)

    def settings(self, inputs: Inputs) -> dict[str, int | float]:
        """The attributes that several kernels share."""
        return {"adds": int("residual" in inputs), "slope": float(self.activation.slope)}


def to_planes(rank: int) -> list[int]:
    """The transpose from channels last to channels first."""
    return [0, rank - 1, *range(1, rank - 1)]


def to_map(rank: int) -> list[int]:
    """The transpose from channels first to channels last."""
    return [0, *range(2, rank), 1]


def write_planes(g: Graph, x: str, rank: int = 4) -> str:
    return g.op("Transpose", x, perm=to_planes(rank))


def write_channels_last(g: Graph, x: str, rank: int = 4) -> str:
    return g.op("Transpose", x, perm=to_map(rank))


def bias_of(layer: Linear) -> Tensor | None:
    return None if layer.bias is None else torch.from_numpy(layer.bias)


def write_layer(g: Graph, x: str, layer: Linear, unpack: Unpack) -> str:
    matrix, bias = unpack(g, layer)
    return g.op("Add", g.op("MatMul", x, matrix), bias)


def compute_layer(x: Tensor, layer: Linear, rounding: Rounding) -> Tensor:
    return torch.nn.functional.linear(rounding.factor(x, by_token=True), rounding.weight(layer), bias_of(layer))


def compute_norm(x: Tensor, norm: Norm | None) -> Tensor:
    if not norm:
        return x
    weight, bias = map(torch.from_numpy, (norm.weight, norm.bias))
    return torch.nn.functional.layer_norm(x, x.shape[-1:], weight, bias, norm.eps)
