"""The Swin block: attention within shifted windows, and then an MLP."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from swin_deploy.exporters.builder import FunctionBody, Graph
from swin_deploy.exporters.fused import Kernel
from swin_deploy.exporters.geometry import Partition
from swin_deploy.exporters.layers import FloatLinears, activate, layer_norm
from swin_deploy.making.options import MAX_WINDOW
from swin_deploy.making.parts.base import Inputs, Rounding
from swin_deploy.making.parts.from_module.block_reading import BlockLayers, arithmetic_rules, window_rules
from swin_deploy.making.parts.from_module.submodule import Mismatch, Record, Stress, Submodule, SubmodulePart
from swin_deploy.making.parts.kinds.window_attention import AttentionWeights, WindowAttention
from swin_deploy.making.swin.eager_layers import attention_step, mlp_step
from swin_deploy.making.swin.position import relative_bias
from swin_deploy.making.swin.rules import BlockRules, WindowRules
from swin_deploy.making.swin.weights import LayerInput, Linear, Qkv
from swin_deploy.making.swin.windows import Windows
from swin_deploy.support.arrays import Arrays, Size

# Cosine attention's learned scale starts its training at 10, and is clamped at 100. Above 20 it nearly picks one key.
_SHARP_SCALE = 20
_LARGEST_SCALE = 100
_MASK_VALUES = (-100.0, -200.0, -1e4)


@dataclass(frozen=True, eq=False)
class Block(Submodule):
    """A Swin block. `values/checkpoint.py` lists the names of its weights."""

    kind = "block"
    has_attention = True

    rules: BlockRules

    # Its shape

    @property
    def parts(self) -> tuple[SubmodulePart[Any], ...]:
        return Attention(name=self.name, of=self), Mlp(name=self.name, of=self)

    @property
    def branch_input(self) -> LayerInput:
        return "tokens" if self.rules.norm_after else "norm"

    @property
    def widths(self) -> tuple[int, int]:
        width = self.weights["qkv.weight"].shape[1]
        return width, width

    def windows_on(self, grid: Size) -> Windows:
        return Windows.of(grid, self.rules.windows)

    def size_cases(self, grid: Size) -> set[tuple[object, ...]]:
        window = self.rules.windows.window
        padded = {("padded", axis, grid[axis] % window[axis] != 0) for axis in (0, 1)}
        return {("no larger than the window", grid[0] <= window[0], grid[1] <= window[1]), *padded}

    @property
    def graph_bytes(self) -> int:
        """The position bias grows with the fourth power of the window, so a tiny model can make a huge graph."""
        return super().graph_bytes + 4 * self.rules.heads * math.prod(self.rules.windows.window) ** 2

    def largest_tensor_bytes(self, grid: Size) -> int:
        windows = self.windows_on(grid)
        return 4 * windows.count * self.rules.heads * windows.area**2

    # Matching it

    @classmethod
    def from_module(cls, name: str, module: nn.Module) -> Self | None:
        layers = BlockLayers.of(module)
        return cls(name, layers.weights(), (0, 0), layers.usual_rules()) if layers else None

    def candidates(self, record: Record) -> Iterable[Self]:
        """Only the geometry can depend on the size. The other rules are settled here, with the geometry that fits."""
        table = self.weights.get("table")
        geometries = list(window_rules(record.module, None if table is None else len(table)))
        if not geometries:
            raise Mismatch(f"its window is unknown, or has a side above {MAX_WINDOW}")
        arithmetics = list(arithmetic_rules(record.module, self.rules))
        distinct: dict[Hashable, Self] = {}
        for windows in geometries:
            part = self._with(arithmetics[0], windows)
            distinct.setdefault(part.behaviour_on(record.grid), part)
        best = record.best(distinct.values())
        best = record.best(self._with(rules, best.rules.windows) for rules in arithmetics)
        mask_value = best._mask_value(record)
        parts = [self._with(best.rules, replace(windows, mask_value=mask_value)) for windows in geometries]
        return sorted(parts, key=lambda part: part.behaviour_on(record.grid) != best.behaviour_on(record.grid))

    def behaviour_on(self, grid: Size) -> Hashable:
        windows = self.windows_on(grid)
        order_matters = windows.padded and windows.shifted
        return windows.window, windows.shift, windows.roll_first and order_matters

    def stresses(self, module: nn.Module) -> list[Stress]:
        """A norm stands between the input and these two, so large inputs alone do not reach them."""
        layers = BlockLayers.of(module)
        assert layers
        fc1 = layers.fc1.weight
        activations = Stress("large activations in its MLP", parameters=[(fc1, 100 * fc1.data)])
        if layers.logit_scale is not None:
            changes = [(layers.logit_scale, torch.full_like(layers.logit_scale.data, math.log(_LARGEST_SCALE)))]
        else:
            changes = [(layer.weight, 6 * layer.weight.data) for layer in layers.qkv]
        return [activations, Stress("large attention scores", parameters=changes)]

    def _mask_value(self, record: Record) -> float:
        """What a mask adds shows only in scores that are as large as it is."""
        if not self.windows_on(record.grid).shifted:
            return _MASK_VALUES[0]
        _, large_scores = self.stresses(record.module)
        stressed, part = record.under(large_scores, self)
        variants = (part._with(self.rules, replace(self.rules.windows, mask_value=value)) for value in _MASK_VALUES)
        return stressed.best(variants).rules.windows.mask_value

    def _with(self, rules: BlockRules, windows: WindowRules) -> Self:
        return replace(self, rules=replace(rules, windows=windows))

    # Writing it

    @property
    def query_scale(self) -> float:
        """The constant factor on attention scores. Cosine attention has a learned one for each head instead."""
        if self.rules.cosine:
            return 1.0
        return self.rules.qk_scale or (self.widths[0] // self.rules.heads) ** -0.5

    def folded_weights(self) -> Arrays:
        """What the graph holds in place of the raw tensors: all that does not depend on the input is computed here."""
        folded = {"position_bias": relative_bias(self.weights, self.rules.bias, self.rules.windows.window)}
        if self.rules.cosine:
            limit = np.float32(math.log(_LARGEST_SCALE))
            return folded | {"logit_scale": np.exp(np.minimum(self.weights["logit_scale"], limit))}
        for key in {"qkv.weight", "qkv.bias"} & self.weights.keys():
            folded[key] = self.weights[key].copy()
            folded[key][: self.widths[0]] *= self.query_scale
        return folded


@dataclass(frozen=True, eq=False, kw_only=True)
class Attention(SubmodulePart[Block], WindowAttention):
    """A block's first part. It computes as the paper does, from the raw weights, and so checks how it is written."""

    step = "attention"

    @property
    def layers(self) -> tuple[Linear, ...]:
        return self.of.linear("qkv", self.of.branch_input), self.of.linear("proj", "attention")

    @property
    def magnifies_errors(self) -> bool:
        return self.of.rules.cosine and bool(self.of.weights["logit_scale"].max() > math.log(_SHARP_SCALE))

    def graph_weights(self) -> AttentionWeights:
        rules = self.of.rules
        weights = self.of.weights | self.of.folded_weights()
        layer, projection = self.layers
        layer = replace(layer, weight=weights["qkv.weight"], bias=weights.get("qkv.bias"))
        return AttentionWeights(
            Qkv(layer, projection, rules.heads, self.of.query_scale, rules.cosine),
            weights["position_bias"],
            self.of.norm("norm1", rules.attention_eps),
            rules.norm_after,
            weights["logit_scale"] if rules.cosine else None,
        )

    @cached_property
    def _partition(self) -> Partition:
        assert self.place
        geometry, grid = self.place
        return geometry.partition(grid, self.of.rules.windows, self.of.widths[0], self.of.rules.heads, self.name)

    def kernel(self, inputs: Inputs) -> Kernel | None:
        rules = self.of.rules
        if rules.cosine != rules.norm_after:  # The kernel has only V1's and V2's combinations.
            return None
        variant = ("Shifted" if self._partition.shifted else "") + ("Padded" if self._partition.padded else "")
        return Kernel("Attention", rules.attention_eps, rules.norm_after, variant)

    def write(self, g: Graph, inputs: Inputs, linears: FloatLinears) -> str:
        update = self.write_update(g, inputs["x"], self._partition, linears)
        if isinstance(g, FunctionBody) and not self.of.rules.cosine:  # The kernel takes it in any case.
            g.parameter(f"{self.name}.logit_scale", np.ones(self.of.rules.heads, np.float32))
        return g.op("Add", inputs["x"], update)

    def compute(self, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        return attention_step(inputs["x"], self.of.tensors(rounding), self.of.rules)

    def residual(self, inputs: dict[str, Tensor]) -> Tensor:
        return inputs["x"]

    def checked_windows(self, grid: Size) -> Windows:
        return self.of.windows_on(grid)


@dataclass(frozen=True, eq=False, kw_only=True)
class Mlp(SubmodulePart[Block]):
    """A block's second part."""

    step = "mlp"

    @property
    def layers(self) -> tuple[Linear, ...]:
        activation: LayerInput = "gelu" if self.of.rules.activation == "gelu" else "activation"
        return self.of.linear("fc1", self.of.branch_input), self.of.linear("fc2", activation, has_outliers=True)

    def kernel(self, inputs: Inputs) -> Kernel | None:
        rules = self.of.rules
        if rules.activation != "gelu":  # The kernel has no other.
            return None
        return Kernel("Mlp", rules.mlp_eps, rules.norm_after, variant="", size=len(self.layers[0].weight))

    def write(self, g: Graph, inputs: Inputs, linears: FloatLinears) -> str:
        rules = self.of.rules
        fc1, fc2 = self.layers
        norm = self.of.norm("norm2", rules.mlp_eps)
        y = inputs["x"] if rules.norm_after else linears.norm_before(g, inputs["x"], norm, fc1)
        y = linears.linear(g, activate(g, linears.linear(g, y, fc1), rules.activation), fc2)
        return g.op("Add", inputs["x"], layer_norm(g, y, norm) if rules.norm_after else y)

    def compute(self, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        return mlp_step(inputs["x"], self.of.tensors(rounding), self.of.rules)

    def residual(self, inputs: dict[str, Tensor]) -> Tensor:
        return inputs["x"]

    def checked_windows(self, grid: Size) -> Windows:
        return self.of.windows_on(grid)
