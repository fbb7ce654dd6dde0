"""The weights of a linear layer and of a LayerNorm, with what quantising them needs to know."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from swin_deploy.support.arrays import Array, Arrays

# What computes a linear layer's input: a LayerNorm that feeds nothing else, attention's weighted sum of values,
# an exact GELU, another activation, or none of these.
LayerInput = Literal["norm", "attention", "gelu", "activation", "tokens"]


@dataclass(frozen=True, eq=False)
class Linear:
    """A linear layer of a part: the unit that the precision plan gives an arithmetic.

    name: unique in the model, such as `stage1.block2.fc1`.
    weight: [outputs, inputs].
    has_outliers: a few of its input tokens are far larger than the rest, so one scale for all would crush the others.
    """

    name: str
    weight: Array = field(repr=False)
    bias: Array | None = field(default=None, repr=False)
    input: LayerInput = "tokens"
    has_outliers: bool = False

    @property
    def one_sided(self) -> bool:
        """Whether the input is hardly ever far below zero."""
        return self.input in ("gelu", "activation")

    @property
    def least_token_size(self) -> float:
        """Where each token is divided by its largest value, the floor of that divisor. GELU is never below -0.17."""
        return 1.0 if self.input == "gelu" else 1e-30


@dataclass(frozen=True, eq=False)
class Qkv:
    """The layer that makes attention's queries, keys and values, and the `projection` that follows attention.

    `layer` already has `query_scale` multiplied into its query rows.
    """

    layer: Linear
    projection: Linear
    heads: int
    query_scale: float
    cosine: bool

    @property
    def width(self) -> int:
        return self.layer.weight.shape[1]


@dataclass(frozen=True, eq=False)
class Norm:
    """A LayerNorm over the last axis."""

    name: str
    weight: Array = field(repr=False)
    bias: Array = field(repr=False)
    eps: float

    @classmethod
    def find(cls, weights: Arrays, key: str, eps: float, name: str | None = None) -> Norm | None:
        """The norm that `weights` has under this key, if it has one."""
        if f"{key}.weight" not in weights:
            return None
        return cls(name or key, weights[f"{key}.weight"], weights[f"{key}.bias"], eps)


def weights_under(weights: Arrays, owner: str) -> Arrays:
    """The tensors whose names start with the owner's, named without it."""
    prefix = f"{owner}."
    return {name.removeprefix(prefix): array for name, array in weights.items() if name.startswith(prefix)}
