"""The Swin block: attention within shifted windows, and then an MLP."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from swin_deploy.exporters.builder import FunctionBody, Graph
from swin_deploy.exporters.fused import Kernel
from swin_deploy.exporters.geometry import Grid, Partition
from swin_deploy.exporters.layers import FloatLinears, activate, layer_norm, unit_length
from swin_deploy.exporters.writer import Writer
from swin_deploy.making.options import MAX_WINDOW
from swin_deploy.making.parts.base import Mismatch, Part, Rounding, Step
from swin_deploy.making.parts.from_module.block_reading import BlockLayers, arithmetic_rules, window_rules
from swin_deploy.making.parts.from_module.records import Record, Stress
from swin_deploy.making.swin.eager_layers import attention_step, mlp_step
from swin_deploy.making.swin.position import relative_bias
from swin_deploy.making.swin.rules import BlockRules, WindowRules
from swin_deploy.making.swin.weights import LayerInput, Qkv
from swin_deploy.making.swin.windows import Windows
from swin_deploy.support.arrays import Arrays, Size

# Cosine attention's learned scale starts its training at 10, and is clamped at 100. Above 20 it nearly picks one key.
_SHARP_SCALE = 20
_LARGEST_SCALE = 100
_MASK_VALUES = (-100.0, -200.0, -1e4)


@dataclass(frozen=True, eq=False)
class Block(Part):
    """A Swin block. `values/checkpoint.py` lists the names of its weights."""

    kind = "block"
    has_attention = True

    rules: BlockRules

    # Its shape

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        rules = self.rules
        branch_input: LayerInput = "tokens" if rules.norm_after else "norm"
        attention = (self.linear("qkv", branch_input), self.linear("proj", "attention"))
        activation: LayerInput = "gelu" if rules.activation == "gelu" else "activation"
        mlp = (self.linear("fc1", branch_input), self.linear("fc2", activation, has_outliers=True))
        sharp = rules.cosine and bool(self.weights["logit_scale"].max() > math.log(_SHARP_SCALE))
        return Step("attention", attention, residual=True, magnifies_errors=sharp), Step("mlp", mlp, residual=True)

    @property
    def widths(self) -> tuple[int, int]:
        width = self.weights["qkv.weight"].shape[1]
        return width, width

    def checked_windows(self, grid: Size) -> Windows:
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
        windows = self.checked_windows(grid)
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
        windows = self.checked_windows(grid)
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
        if not self.checked_windows(record.grid).shifted:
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

    def write(self, writer: Writer, x: str, grid: Grid) -> tuple[list[str], Grid]:
        attended = self._write_attention(writer, x, grid)
        return [attended, self._write_mlp(writer, attended)], grid

    def _write_attention(self, writer: Writer, x: str, grid: Grid) -> str:
        rules = self.rules
        weights = self.weights | self.folded_weights()
        qkv_layer, projection = self.steps[0].layers
        qkv_layer = replace(qkv_layer, weight=weights["qkv.weight"], bias=weights.get("qkv.bias"))
        qkv = Qkv(qkv_layer, projection, rules.heads, self.query_scale, rules.cosine)
        norm = self.norm("norm1", rules.attention_eps)
        partition = writer.geometry.partition(grid, rules.windows, self.widths[0], rules.heads, self.name)

        def nodes(g: Graph, linears: FloatLinears, x: str) -> str:
            y = x if rules.norm_after else linears.norm_before(g, x, norm, qkv_layer)
            y = self._attend(g, linears.qkv(g, partition.to_windows(g, y), qkv), partition, weights)
            y = partition.from_windows(g, linears.linear(g, y, projection))
            if rules.norm_after:
                y = layer_norm(g, y, norm)
            if isinstance(g, FunctionBody):  # The kernel takes these inputs whether or not the body reads them.
                partition.masks(g)
                if not rules.cosine:
                    g.parameter(f"{self.name}.logit_scale", np.ones(rules.heads, np.float32))
            return g.op("Add", x, y)

        kernel = None
        if rules.cosine == rules.norm_after:  # The kernel has V1's and V2's combinations.
            variant = ("Shifted" if partition.shifted else "") + ("Padded" if partition.padded else "")
            kernel = Kernel("Attention", rules.attention_eps, rules.norm_after, variant)
        return writer.step(x, self.steps[0].layers, kernel, nodes)

    def _attend(self, g: Graph, qkv: list[str], partition: Partition, weights: Arrays) -> str:
        query, key, value = (partition.split_heads(g, tensor) for tensor in qkv)
        if self.rules.cosine:
            scale = g.parameter(f"{self.name}.logit_scale", weights["logit_scale"])
            query = g.op("Mul", unit_length(g, query), g.op("Reshape", scale, [self.rules.heads, 1]))
            key = unit_length(g, key)
        query, key, value = partition.heads_first(g, [query, key, value])
        scores = g.op("MatMul", query, partition.transpose_keys(g, key))
        scores = g.op("Add", scores, self._score_offsets(g, partition, weights["position_bias"]))
        return partition.join_heads(g, g.op("MatMul", g.op("Softmax", scores, axis=-1), value))

    def _score_offsets(self, g: Graph, partition: Partition, bias: np.ndarray) -> str:
        """The position bias, with each window's mask if the block is shifted."""
        name = f"{self.name}.position_bias"
        if isinstance(g, FunctionBody):
            # It is stored as [heads, keys, queries], because the kernels put queries in the vector lanes.
            stored = g.op("Transpose", g.parameter(name, bias.swapaxes(1, 2)), perm=[0, 2, 1])
            return partition.add_masks(g, stored) if partition.shifted else stored
        offsets = partition.precomputed_offsets(bias[None]) if partition.shifted else bias[None]
        if offsets is None:
            return partition.add_masks(g, g.parameter(name, bias[None]))
        return g.parameter(f"{self.name}.offsets", offsets)

    def _write_mlp(self, writer: Writer, x: str) -> str:
        rules = self.rules
        fc1, fc2 = self.steps[1].layers
        norm = self.norm("norm2", rules.mlp_eps)

        def nodes(g: Graph, linears: FloatLinears, x: str) -> str:
            y = x if rules.norm_after else linears.norm_before(g, x, norm, fc1)
            y = linears.linear(g, activate(g, linears.linear(g, y, fc1), rules.activation), fc2)
            if rules.norm_after:
                y = layer_norm(g, y, norm)
            return g.op("Add", x, y)

        kernel = None
        if rules.activation == "gelu":  # The kernel has no other.
            kernel = Kernel("Mlp", rules.mlp_eps, rules.norm_after, size=len(fc1.weight))
        return writer.step(x, (fc1, fc2), kernel, nodes)

    # Computing it

    def compute_step(self, step: Step, x: Tensor, rounding: Rounding) -> Tensor:
        function = attention_step if step.name == "attention" else mlp_step
        return function(x, self.tensors(rounding), self.rules)
