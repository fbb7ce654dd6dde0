"""What a kind of submodule must be able to do: read a user's submodule, reproduce its calls, and name its parts."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch
from torch import Tensor, nn

from swin_deploy.exporters.geometry import Geometry, Grid
from swin_deploy.making.parts.base import EXACT, Part, Rounding
from swin_deploy.making.parts.from_module.sites import Layout, Site, as_map
from swin_deploy.making.parts.writing import Writer
from swin_deploy.making.swin.eager_layers import Tensors
from swin_deploy.making.swin.weights import LayerInput, Linear, Norm
from swin_deploy.support.arrays import Arrays, Size
from swin_deploy.support.sqnr import decibels


class Mismatch(Exception):
    """A submodule looks like one of our kinds, and we do not reproduce it. The message says why it stays traced."""


@dataclass(frozen=True, eq=False)
class Submodule(ABC):
    """A stretch of a Swin that takes one map and gives another: its weights, and in each subclass its rules.

    It is made of one or more parts. We read it from a checkpoint's tensors, or from a submodule of a user's module.

    name: unique in the model. The graph's tensors are named after it.
    weights: named without its own name, such as `fc1.weight`.
    grid: the rows and columns of its input. For a range of sizes, those at OPT.
    """

    # The kind's name in the manifest.
    kind: ClassVar[str]
    # How `write` takes its input. It always gives tokens.
    graph_input: ClassVar[Layout] = "tokens"
    # Whether it attends within windows. A model needs one such, and `inspect` says why any stays traced.
    has_attention: ClassVar[bool] = False

    name: str
    weights: Arrays = field(repr=False)
    grid: Size

    # Its shape

    @property
    @abstractmethod
    def parts(self) -> tuple[SubmodulePart[Self], ...]:
        """In the order in which they run."""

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
        """One with this module's weights and the commonest rules, or None if the tensors are not of this kind.

        Raises Mismatch for a submodule that is clearly meant as one, and whose tensors do not add up.
        """

    def candidates(self, record: Record) -> Iterable[Self]:
        """Itself under each set of rules that might reproduce a recorded call, the likeliest first."""
        return [self]

    def behaviour_on(self, grid: Size) -> Hashable:
        """Candidates with equal results here compute the same on this grid, so only one of them is run."""
        return self

    def stresses(self, module: nn.Module) -> list[Stress]:
        """Changes to the submodule's weights that would expose a difference which ordinary values hide."""
        return []

    # Writing it

    def write(self, writer: Writer, x: str, grid: Grid) -> tuple[list[str], Grid]:
        """Add its nodes to the graph. Returns each part's result, and the grid of the last."""
        results = [x]
        for part in self.parts:
            results.append(writer.write(part.placed(writer.geometry, grid), {"x": results[-1]}))
        return results[1:], grid

    # Computing it in PyTorch, exactly or with a bundle's rounding

    def compute(self, x: Tensor, rounding: Rounding = EXACT) -> Tensor:
        """From map to map. Maps are [batch, rows, columns, channels]."""
        for part in self.parts:
            x = part.compute({"x": x}, rounding)
        return x

    # Helpers for the kinds

    @property
    def layers(self) -> list[Linear]:
        return [layer for part in self.parts for layer in part.layers]

    def update(self, x: Tensor, y: Tensor) -> Tensor:
        """What its result `y` adds to its input, if it only adds to that. Otherwise all of the result."""
        return y if any(part.residual({"x": x}) is None for part in self.parts) else y - x

    def linear(self, key: str, input: LayerInput = "tokens", has_outliers: bool = False) -> Linear:
        weights = self.weights
        return Linear(f"{self.name}.{key}", weights[f"{key}.weight"], weights.get(f"{key}.bias"), input, has_outliers)

    def norm(self, key: str, eps: float) -> Norm | None:
        return Norm.find(self.weights, key, eps, name=f"{self.name}.{key}")

    def tensors(self, rounding: Rounding) -> Tensors:
        """The weights as `swin/eager_layers.py` takes them."""
        layers = {layer.name: layer for layer in self.layers}
        weights = {key: torch.from_numpy(array) for key, array in self.weights.items()}
        weights |= {key: rounding.stored(tensor) for key, tensor in weights.items() if tensor.ndim != 2}
        return Tensors(
            weights,
            lambda x, key: rounding.linear(x, layers[f"{self.name}.{key}"]),
            rounding.stored,
            lambda shares, values: rounding.mix(shares, values, f"{self.name}.qkv"),
        )


# In dB of what the part adds. Rounding alone gives about 120, so no search goes on past `EXACT_DB`.
ACCEPTED_DB = 80.0
EXACT_DB = 110.0
# The sum with the residual stream is rounded too, which a small update cannot be blamed for.
_STREAM_NOISE = 1e-13


_Submodule = TypeVar("_Submodule", bound=Submodule)


@dataclass(frozen=True, eq=False, kw_only=True)
class SubmodulePart(Part, Generic[_Submodule]):
    """One of a submodule's parts. It computes from map to map, and is written from tokens to tokens.

    place: while it is being written, the graph's geometry and the grid of its input.
    """

    integer_operators = True

    of: _Submodule
    place: tuple[Geometry[Any], Grid] | None = None

    def placed(self, geometry: Geometry[Any], grid: Grid) -> Self:
        return replace(self, place=(geometry, grid))


@dataclass(frozen=True)
class Stress:
    """A change that drives a submodule far outside its usual values, for one call.

    `parameters` pairs some of its parameters with the values that they then hold.
    """

    description: str
    input_factor: float = 1.0
    parameters: list[tuple[Tensor, Tensor]] = field(default_factory=list)


@dataclass(frozen=True)
class Record:
    """A submodule's input `x` and result `y`, read in the layouts of a site. `repeat` calls it on another input."""

    module: nn.Module
    site: Site
    grid: Size
    x: Tensor
    y: Tensor
    repeat: Callable[[Tensor], Tensor]
    is_first: bool
    _scored: list[tuple[Submodule, float]] = field(default_factory=list, init=False)
    _stressed: dict[str, tuple[Record, Arrays]] = field(default_factory=dict, init=False)

    def score(self, part: Submodule) -> float:
        """The SQNR of the candidate on the first image."""
        for earlier, score in self._scored:
            if earlier.weights is part.weights and _rules_of(earlier) == _rules_of(part):
                return score
        score = self._measured(part)
        self._scored.append((part, score))
        return score

    def _measured(self, part: Submodule) -> float:
        x = as_map(self.x[:1], self.site.takes, self.grid)
        try:
            ours = part.compute(x)
        except (RuntimeError, IndexError):  # These rules do not even fit the tensors.
            return -math.inf
        _, rows, columns, width = ours.shape
        shapes = {"tokens": (rows * columns, width), "map": (rows, columns, width), "planes": (width, rows, columns)}
        if self.y.shape != (len(self.x), *shapes[self.site.gives]):
            return -math.inf
        y = as_map(self.y[:1], self.site.gives, (rows, columns))
        update = part.update(x, y)
        least_signal = _energy(y) * _STREAM_NOISE * 10 ** (ACCEPTED_DB / 10)
        return decibels(max(_energy(update), least_signal), _energy(ours - y))

    def best(self, candidates: Iterable[_Submodule]) -> _Submodule:
        """The candidate with the highest score, or the first that is exact."""
        scored = []
        for part in candidates:
            score = self.score(part)
            if score >= EXACT_DB:
                return part
            scored.append((score, part))
        return max(scored, key=lambda pair: pair[0])[1]

    def under(self, stress: Stress, part: _Submodule) -> tuple[Record, _Submodule]:
        """The same call under a stress, and the part with the weights that the submodule then has."""
        if stress.description not in self._stressed:
            self._stressed[stress.description] = self._repeated(stress, part)
        record, weights = self._stressed[stress.description]
        return record, replace(part, weights=weights)

    def _repeated(self, stress: Stress, part: Submodule) -> tuple[Record, Arrays]:
        originals = [parameter.data for parameter, _ in stress.parameters]
        x = self.x * stress.input_factor
        try:
            for parameter, value in stress.parameters:
                parameter.data = value
            y = self.repeat(x)
            reread = part.from_module(part.name, self.module) if stress.parameters else part
        finally:
            for (parameter, _), original in zip(stress.parameters, originals, strict=True):
                parameter.data = original
        assert reread is not None
        return replace(self, x=x, y=y), reread.weights


def _rules_of(submodule: Submodule) -> list[object]:
    return [getattr(submodule, each.name) for each in fields(submodule) if each.name != "weights"]


def _energy(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x, dtype=torch.float64)) ** 2
