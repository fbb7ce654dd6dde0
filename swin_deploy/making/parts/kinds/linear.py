"""Linear layers and 1x1 convolutions, alone or two with an activation between them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
from torch import Tensor

from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.fused import Kernel
from swin_deploy.exporters.layers import FloatLinears, layer_norm
from swin_deploy.making.parts.base import Inputs, OneLayer, Rounding
from swin_deploy.making.parts.from_graph.editor import MOST_AXES, Editor, Finder, attribute, name_of, operand
from swin_deploy.making.parts.layers import compute_norm
from swin_deploy.making.swin.weights import Linear, Norm
from swin_deploy.support.arrays import Array

# A layer with fewer multiplies takes no time, so it keeps the trace's float32.
_LEAST_WORK = 2**16


@dataclass(frozen=True, eq=False, kw_only=True)
class LinearPart(OneLayer):
    """`weight` is [outputs, inputs]. A `norm` is of the input, or with `norm_after`, of the result."""

    kind = "linear"
    takes_residual = takes_slope = True

    weight: Array
    bias: Array | None
    norm: Norm | None = None
    norm_after: bool = False

    @property
    def layer(self) -> Linear:
        return Linear(f"{self.name}.layer", self.weight, self.bias)

    def kernel(self, inputs: Inputs) -> Kernel:
        settings = {"outputs": len(self.weight), "activation": int(self.activation.gelu), "norm": int(bool(self.norm))}
        epsilon = self.norm.eps if self.norm else 0.0
        return Kernel("Linear", epsilon, self.norm_after, settings=self.settings(inputs) | settings)

    def write(self, g: Graph, inputs: Inputs, linears: FloatLinears) -> str:
        norm = replace(self.norm, name=f"{self.name}.norm") if self.norm else None
        x = inputs["x"] if self.norm_after else layer_norm(g, inputs["x"], norm)
        y = self._write_layers(g, x, inputs, linears)
        return layer_norm(g, y, norm) if self.norm_after else y

    def compute(self, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        x = inputs["x"] if self.norm_after else compute_norm(inputs["x"], self.norm)
        y = self._compute_layers(x, inputs, rounding)
        return compute_norm(y, self.norm) if self.norm_after else y

    def residual(self, inputs: dict[str, Tensor]) -> Tensor | None:
        return None if self.norm_after else inputs.get("residual")

    def _write_layers(self, g: Graph, x: str, inputs: Inputs, linears: FloatLinears) -> str:
        return self.write_ending(g, linears.linear(g, x, self.layer), inputs)

    def _compute_layers(self, x: Tensor, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        return self.compute_ending(rounding.linear(x, self.layer), inputs)


@dataclass(frozen=True, eq=False, kw_only=True)
class FeedForward(LinearPart):
    """Two layers, whose hidden values never reach memory. The activation is between them."""

    kind = "feed-forward"
    takes_slope = False

    second_weight: Array
    second_bias: Array | None

    @property
    def layers(self) -> tuple[Linear, ...]:
        first = Linear(f"{self.name}.fc1", self.weight, self.bias)
        return first, Linear(f"{self.name}.fc2", self.second_weight, self.second_bias)

    def kernel(self, inputs: Inputs) -> Kernel:
        kernel = super().kernel(inputs)
        settings = kernel.settings | {"outputs": len(self.second_weight)}
        return replace(kernel, operator="FeedForward", size=len(self.weight), settings=settings)

    def _write_layers(self, g: Graph, x: str, inputs: Inputs, linears: FloatLinears) -> str:
        first, second = self.layers
        y = linears.linear(g, self.activation.write(g, linears.linear(g, x, first)), second)
        return g.op("Add", y, inputs["residual"]) if "residual" in inputs else y

    def _compute_layers(self, x: Tensor, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        first, second = self.layers
        y = rounding.linear(self.activation.compute(rounding.linear(x, first)), second)
        return y + inputs["residual"] if "residual" in inputs else y


def add_linear(editor: Editor, name: str, x: ir.Value, weight: Array, bias: Array | None) -> ir.Value:
    shape = (*editor.shape(x)[:-1], len(weight))
    work = math.prod(shape) * weight.shape[1]
    part = LinearPart(
        name=name, work=work, weight=np.array(weight, order="C"), bias=None if bias is None else bias.copy()
    )
    return editor.add_part(part, {"x": x}, shape)


def find_linear_layers(editor: Editor) -> None:
    """A MatMul or a Gemm with a constant matrix on the right, and the bias that follows it."""
    for node in editor.nodes("MatMul", "Gemm"):
        x = operand(node, 0)
        matrix = editor.float_constant(node.inputs[1])
        shape = editor.shape(x)
        if matrix is None or matrix.ndim != 2 or not 2 <= len(shape) <= MOST_AXES or not np.isfinite(matrix).all():
            continue
        if attribute(node, "transA", 0) or (attribute(node, "alpha", 1), attribute(node, "beta", 1)) != (1, 1):
            continue
        weight = matrix if attribute(node, "transB", 0) else matrix.T
        if math.prod(shape) * len(weight) < _LEAST_WORK:
            continue
        result = node.outputs[0]
        bias = None
        if node.inputs[2:] and node.inputs[2]:
            bias = _vector(editor, node.inputs[2], len(weight))
            if bias is None:
                continue
        elif adding := editor.sole_reader(result, "Add"):
            bias = _vector(editor, next(value for value in adding.inputs if value is not result), len(weight))
            result = result if bias is None else adding.outputs[0]
        editor.replace(result, add_linear(editor, name_of(node), x, weight, bias))


def _vector(editor: Editor, value: ir.Value | None, length: int) -> Array | None:
    array = editor.float_constant(value)
    return array if array is not None and array.shape == (length,) else None


FINDER = Finder("channels last", find_linear_layers)
