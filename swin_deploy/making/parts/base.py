"""What every kind of part must be able to do: match a submodule, write its nodes, and compute itself in PyTorch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from swin_deploy.exporters.geometry import Grid
from swin_deploy.exporters.writer import Writer
from swin_deploy.making.swin.eager_layers import Tensors
from swin_deploy.making.swin.rules import WindowRules
from swin_deploy.making.swin.weights import LayerInput, Linear, Norm
from swin_deploy.making.swin.windows import Windows
from swin_deploy.support.arrays import Arrays, Size

if TYPE_CHECKING:
    from swin_deploy.making.parts.from_module.records import Record, Stress

# [batch, tokens, channels], [batch, rows, columns, channels] and [batch, channels, rows, columns].
Layout = Literal["tokens", "map", "planes"]
# A part that has no windows of its own is checked in squares of this size.
_CHECKED_SQUARE = WindowRules((7, 7))


class Mismatch(Exception):
    """A submodule looks like a part, and is not one that we reproduce. The message says why it stays traced."""


class Rounding:
    """The arithmetic that a part is computed in when it runs in PyTorch. This base class is exact float32.

    Subclasses simulate a bundle's rounding, or watch the layers' inputs for calibration.
    """

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        bias = None if layer.bias is None else torch.from_numpy(layer.bias)
        return torch.nn.functional.linear(x, torch.from_numpy(layer.weight), bias)

    def stored(self, tensor: Tensor) -> Tensor:
        """A norm's input, or a weight that is not a matrix, as the graph holds it."""
        return tensor


EXACT = Rounding()


@dataclass(frozen=True)
class Step:
    """A stretch of a part that is one fused node, has one arithmetic on a CPU, and is checked by itself.

    residual: its result is its input plus an update, so errors are measured against the update.
    magnifies_errors: it is so sensitive that INT8 may ruin it and the steps before it.
    """

    name: str
    layers: tuple[Linear, ...] = ()
    residual: bool = False
    magnifies_errors: bool = False


@dataclass(frozen=True, eq=False)
class Part(ABC):
    """A piece of a model that takes one map and gives another: its weights, and in each subclass its rules.

    name: unique in the model. The graph's tensors are named after it.
    weights: named without the part's name, such as `fc1.weight`.
    grid: the rows and columns of its input. For a range of sizes, those at OPT.
    """

    # The kind's name in the manifest.
    kind: ClassVar[str]
    # How `write` takes its input. It always gives tokens.
    graph_input: ClassVar[Layout] = "tokens"
    # Whether it attends within windows. A model needs such a part, and `inspect` says why any stays traced.
    has_attention: ClassVar[bool] = False

    name: str
    weights: Arrays = field(repr=False)
    grid: Size

    # Its shape

    @property
    @abstractmethod
    def steps(self) -> tuple[Step, ...]: ...

    @property
    @abstractmethod
    def widths(self) -> tuple[int, int]:
        """The channels of its input and of its result."""

    def grid_after(self, grid: Any) -> Any:
        """The rows and columns of its result. While a model is traced, they are tensors."""
        return grid

    def size_cases(self, grid: Size) -> set[tuple[object, ...]]:
        """The ways in which it pads or shifts this grid. The gate tries a range at sizes that show every way."""
        return set()

    @property
    def graph_bytes(self) -> int:
        """What it adds to the FP32 graph."""
        return sum(array.nbytes for array in self.weights.values())

    def largest_tensor_bytes(self, grid: Size) -> int:
        """The largest tensor inside it for one image, where that can be far larger than its result."""
        return 0

    # Matching it in a user's module

    @classmethod
    @abstractmethod
    def from_module(cls, name: str, module: nn.Module) -> Self | None:
        """The part with this submodule's weights and the commonest rules, or None if the tensors are of no such part.

        Raises Mismatch for a submodule that is clearly meant as one, and whose tensors do not add up.
        """

    def candidates(self, record: Record) -> Iterable[Self]:
        """This part under each set of rules that might reproduce a recorded call, the likeliest first."""
        return [self]

    def behaviour_on(self, grid: Size) -> Hashable:
        """Candidates with equal results here compute the same on this grid, so only one of them is run."""
        return self

    def stresses(self, module: nn.Module) -> list[Stress]:
        """Changes to the submodule's weights that would expose a difference which ordinary values hide."""
        return []

    # Writing it

    @abstractmethod
    def write(self, writer: Writer, x: str, grid: Grid) -> tuple[list[str], Grid]:
        """Add its nodes to the graph. Returns each step's result, and the grid of the last."""

    # Computing it in PyTorch, exactly or with a bundle's rounding

    @abstractmethod
    def compute_step(self, step: Step, x: Tensor, rounding: Rounding) -> Tensor:
        """One step, from map to map. Maps are [batch, rows, columns, channels]."""

    def compute(self, x: Tensor, rounding: Rounding = EXACT) -> Tensor:
        for step in self.steps:
            x = self.compute_step(step, x, rounding)
        return x

    def checked_windows(self, grid: Size) -> Windows:
        """The regions of its result in which the gate measures the error, each by itself."""
        return Windows.of(self.grid_after(grid), _CHECKED_SQUARE)

    # Helpers for the kinds

    @property
    def layers(self) -> list[Linear]:
        return [layer for step in self.steps for layer in step.layers]

    def linear(self, key: str, input: LayerInput = "tokens", has_outliers: bool = False) -> Linear:
        weights = self.weights
        return Linear(f"{self.name}.{key}", weights[f"{key}.weight"], weights.get(f"{key}.bias"), input, has_outliers)

    def norm(self, key: str, eps: float) -> Norm | None:
        return Norm.find(self.weights, key, eps, name=f"{self.name}.{key}")

    def tensors(self, rounding: Rounding) -> Tensors:
        """The weights as `eager/layers.py` takes them."""
        layers = {layer.name: layer for layer in self.layers}
        weights = {key: torch.from_numpy(array) for key, array in self.weights.items()}
        weights |= {key: rounding.stored(tensor) for key, tensor in weights.items() if tensor.ndim != 2}
        return Tensors(weights, lambda x, key: rounding.linear(x, layers[f"{self.name}.{key}"]), rounding.stored)
