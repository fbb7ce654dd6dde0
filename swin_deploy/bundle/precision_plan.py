"""The precision plan: the arithmetic that each part of a model is computed in."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

# From the narrowest to the widest. The CPU kernels compute "fp16" layers in int16, from the same FP16 weights.
Arithmetic = Literal["int8", "fp16", "fp32"]
# The plan while it is being made: the arithmetic of each linear layer, by the layer's name.
LayerPlan = dict[str, Arithmetic]


@dataclass(frozen=True)
class PlannedPart:
    """One part of a bundle's graph, as the manifest stores it.

    arithmetic: the narrowest that the part uses. `layers` has that of each of its linear layers.
    results: the names in the graph of each step's result.
    input: the name of its input, or None where that is simply the image or the result of the part before.
    in_trace: it was found in the traced graph, and is no submodule that was replaced.
    """

    name: str
    kind: str
    arithmetic: Arithmetic
    layers: LayerPlan
    results: tuple[str, ...]
    input: str | None = None
    in_trace: bool = False


def narrowest(layers: LayerPlan) -> Arithmetic:
    """A part with no linear layers is computed in float32."""
    return min(layers.values(), key=get_args(Arithmetic).index, default="fp32")


def layer_plan(parts: Iterable[PlannedPart]) -> LayerPlan:
    return {name: arithmetic for part in parts for name, arithmetic in part.layers.items()}


def plan_summary(parts: Iterable[PlannedPart]) -> list[str]:
    """For each kind of part, how many have each arithmetic, such as "convolution: 9 in int8, 2 in fp16"."""
    counts: dict[str, Counter[Arithmetic]] = defaultdict(Counter)
    for part in parts:
        counts[part.kind][part.arithmetic] += 1
    return [
        f"{kind}: " + ", ".join(f"{own[each]} in {each}" for each in get_args(Arithmetic) if own[each])
        for kind, own in counts.items()
    ]
