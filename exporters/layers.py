"""Swin's layers in standard float32 operators. The INT8 graphs override the parts that they change."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from swin_deploy.exporters.builder import KEEP_FP32, Graph
from swin_deploy.exporters.geometry import Geometry
from swin_deploy.exporters.ranged import Ranged
from swin_deploy.exporters.windows import Gathers, Slices
from swin_deploy.static.model import Block, StaticSwin
from swin_deploy.values.recipes import Lowering
from swin_deploy.values.spec import Array, Size

# Up to this many values, a block's bias and masks are stored already added. Swin-T at 224 just fits.
_MOST_EXPANDED_OFFSETS = 2**19


class FloatLayers:
    """Each method takes and returns tokens as [batch, tokens, channels], unless it says otherwise."""

    def __init__(self, model: StaticSwin, lowering: Lowering) -> None:
        self.model = model
        self.spec = model.spec
        self.weights = model.weights
        self.windows: Geometry = Ranged() if model.sizes else Slices() if lowering == "slices" else Gathers()
        self.functions: dict[str, ir.Function] = {}

    def embed(self, g: Graph, x: str) -> str:
        """Patch embedding of [batch, channels, height, width]."""
        bias = self.weight(g, "stem.proj.bias")
        x = g.op("Conv", x, self.stem_filter(g), bias, strides=[self.spec.patch] * 2)
        x = self.windows.flattened(g, x, self.model.stages[0][0])
        return self.norm(g, g.op("Transpose", x, perm=[0, 2, 1]), "stem.norm", self.spec.outer_eps)

    def attention(self, g: Graph, x: str, block: Block) -> str:
        """The first half of a block, with its residual."""
        name, width = block.name, block.stage.width
        y = self.norm(g, x, f"{name}.norm1", self.spec.eps) if self.spec.version == 1 else x
        y = self.windows.partition(g, y, block.windows, width, name)
        y = self.linear(g, self._attend(g, y, block), f"{name}.proj")
        y = self.windows.restore(g, y, block.windows, width, name)
        if self.spec.version == 2:
            y = self.norm(g, y, f"{name}.norm1", self.spec.eps)
        return g.op("Add", x, y)

    def mlp(self, g: Graph, x: str, block: Block) -> str:
        """The second half of a block, with its residual."""
        name = block.name
        y = self.norm(g, x, f"{name}.norm2", self.spec.eps) if self.spec.version == 1 else x
        y = self.linear(g, self._activate(g, self.linear(g, y, f"{name}.fc1")), f"{name}.fc2")
        if self.spec.version == 2:
            y = self.norm(g, y, f"{name}.norm2", self.spec.eps)
        return g.op("Add", x, y)

    def merge(self, g: Graph, x: str, name: str, grid: Size, width: int) -> str:
        """Patch merging."""
        x = self.windows.neighbours(g, x, grid, width, name)
        if self.spec.version == 1:
            return self.linear(g, self.norm(g, x, f"{name}.norm", self.spec.outer_eps), f"{name}.reduction")
        return self.norm(g, self.linear(g, x, f"{name}.reduction"), f"{name}.norm", self.spec.outer_eps)

    def norm(self, g: Graph, x: str, name: str, eps: float) -> str:
        """A LayerNorm, if the model has one of this name."""
        if f"{name}.weight" not in self.weights:
            return x
        gain, bias = self.weight(g, f"{name}.weight"), self.weight(g, f"{name}.bias")
        return g.op("LayerNormalization", x, gain, bias, axis=-1, epsilon=eps)

    def linear(self, g: Graph, x: str, name: str) -> str:
        return self.dense(g, x, name, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def qkv(self, g: Graph, x: str, block: Block) -> list[str]:
        """Three products, not one: that saves a split, and TensorRT joins them again by itself."""
        name = f"{block.name}.qkv"
        weights, bias = np.split(self.weights[f"{name}.weight"], 3), self.weights.get(f"{name}.bias")
        biases = [None] * 3 if bias is None else np.split(bias, 3)
        return [self.dense(g, x, f"{name}_{part}", w, b) for part, w, b in zip("qkv", weights, biases, strict=True)]

    def dense(self, g: Graph, x: str, name: str, weight: Array, bias: Array | None) -> str:
        x = g.op("MatMul", x, g.parameter(f"{name}.weight", weight.T), tag=name.rpartition(".")[2])
        return x if bias is None else g.op("Add", x, g.parameter(f"{name}.bias", bias))

    def weight(self, g: Graph, name: str) -> str:
        return g.parameter(name, self.weights[name])

    def stem_filter(self, g: Graph) -> str:
        return self.weight(g, "stem.proj.weight")

    def offsets(self, g: Graph, block: Block) -> str:
        """What is added to the scores: [1, heads, area, area], or with masks one such for each window."""
        bias, windows = self.weights[f"{block.name}.position_bias"][None], block.windows
        if windows.shifted and (not self.windows.fixed or windows.count * bias.size > _MOST_EXPANDED_OFFSETS):
            return self.masked(g, g.parameter(f"{block.name}.position_bias", bias), block)
        if windows.shifted:
            masks, kinds = windows.masks
            bias = (masks[kinds, None] + bias).reshape(1, -1, windows.area, windows.area)
        return g.parameter(f"{block.name}.offsets", bias)

    def masked(self, g: Graph, bias: str, block: Block) -> str:
        return self.windows.masked(g, bias, block)

    def _attend(self, g: Graph, x: str, block: Block) -> str:
        query, key, value = (self.windows.by_window(g, part, block) for part in self.qkv(g, x, block))
        if self.spec.version == 2:
            scale = g.op("Reshape", self.weight(g, f"{block.name}.logit_scale"), [block.stage.heads, 1])
            query, key = g.op("Mul", _unit(g, query), scale), _unit(g, key)
        query, key, value = self.windows.by_head(g, [query, key, value], block)
        scores = g.op("MatMul", query, self.windows.transposed(g, key))
        x = g.op("MatMul", g.op("Softmax", g.op("Add", scores, self.offsets(g, block)), axis=-1), value)
        return self.windows.joined(g, x, block)

    def _activate(self, g: Graph, x: str) -> str:
        kind = self.spec.activation
        if kind == "relu":
            return g.op("Relu", x)
        if kind == "silu":
            return g.op("Mul", x, g.op("Sigmoid", x))
        if kind == "gelu":
            gate = g.op("Erf", g.op("Div", x, math.sqrt(2)))
        else:
            cubic = g.op("Mul", x, g.op("Add", g.op("Mul", g.op("Mul", x, x), 0.044715), 1.0))
            gate = g.op("Tanh", g.op("Mul", cubic, math.sqrt(2 / math.pi)))
        return g.op("Mul", g.op("Mul", x, g.op("Add", gate, 1.0)), 0.5)


def _unit(g: Graph, x: str) -> str:
    """Normalise the last axis. A padded token's key is zero, and the floor of 1e-12 is zero in FP16."""
    length = g.op("ReduceSum", g.op("Mul", x, x, tag=KEEP_FP32), [-1], tag=KEEP_FP32)
    length = g.op("Max", g.op("Sqrt", length, tag=KEEP_FP32), 1e-12, tag=KEEP_FP32)
    return g.op("Div", x, length, tag=KEEP_FP32)
