"""The INT8 graph for TensorRT: symmetric Q/DQ on both inputs of each calibrated linear layer."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from swin_deploy.calibration.scales import LayerScales, symmetric_weights
from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.layers import FloatLinears, layer_norm, product
from swin_deploy.making.swin.weights import Linear, Norm, Qkv
from swin_deploy.support.arrays import Array


class QdqLinears(FloatLinears):
    """Writes the layers that have `scales` in INT8, and the others in floats.

    A layer's smoothing is folded into the norm or the value weights before it where it has those, and is otherwise
    one multiply. With `switched`, for trials, a traced node is quantised only while its input `switch_name` is true.
    """

    def __init__(self, scales: dict[str, LayerScales], switched: bool = False) -> None:
        self._scales = scales
        self._switched = switched
        # Traced nodes that read one tensor share its Q/DQ.
        self._rounded: dict[tuple[str, float], str] = {}

    def operands(self, g: Graph, x: str, name: str, weight: Array, axis: int) -> list[str]:
        if name not in self._scales:
            return super().operands(g, x, name, weight, axis)
        scale = self._scales[name].scale
        if (x, scale) not in self._rounded:
            self._rounded[x, scale] = _rounded(g, x, scale)
        integers, steps = symmetric_weights(weight, axis)
        stored = (g.parameter(f"{name}.int8", integers), g.parameter(f"{name}.scale", steps.ravel()))
        operands = [
            self._rounded[x, scale],
            g.op("DequantizeLinear", *stored, np.zeros(steps.size, np.int8), axis=axis),
        ]
        if not self._switched:
            return operands
        switch = ir.val(switch_name(name), ir.DataType.BOOL, ir.Shape([]))
        self.graph_inputs = (*self.graph_inputs, switch)
        floats = super().operands(g, x, name, weight, axis)
        return [g.op("Where", g.adopt(switch), *pair) for pair in zip(operands, floats, strict=True)]

    def norm_before(self, g: Graph, x: str, norm: Norm | None, layer: Linear) -> str:
        if norm and layer.name in self._scales:
            smoothing = np.array(self._scales[layer.name].smoothing, np.float32)
            norm = replace(norm, weight=norm.weight / smoothing, bias=norm.bias / smoothing)
        return layer_norm(g, x, norm)

    def linear(self, g: Graph, x: str, layer: Linear) -> str:
        if layer.name not in self._scales:
            return super().linear(g, x, layer)
        integers, steps, bias = self._scales[layer.name].quantise(layer.weight, layer.bias)
        return _multiply(g, self._quantised_input(g, x, layer), layer, layer.name, integers, steps, bias)

    def qkv(self, g: Graph, x: str, qkv: Qkv) -> list[str]:
        """Three products share one Q/DQ. TensorRT would silently run a single int8 QKV matrix in floats."""
        layer = qkv.layer
        divisors = self._row_divisors(qkv)
        if layer.name not in self._scales:
            bias = None if layer.bias is None else layer.bias / divisors
            smoothed = replace(layer, weight=layer.weight / divisors[:, None], bias=bias)
            return super().qkv(g, x, replace(qkv, layer=smoothed))
        # Calibration saw this layer before the attention scale and the projection's smoothing were folded into its
        # rows. Rows have their own scales, so the integers are the same, and only the floats need those factors.
        correction = np.array(self._scales[layer.name].correction)
        correction[: qkv.width] *= qkv.query_scale
        scales = replace(self._scales[layer.name], correction=tuple(correction))
        integers, steps, bias = scales.quantise(layer.weight, layer.bias)
        x = self._quantised_input(g, x, layer)
        thirds = zip(
            "qkv", np.split(integers, 3), np.split(steps / divisors, 3), np.split(bias / divisors, 3), strict=True
        )
        return [_multiply(g, x, layer, f"{layer.name}_{letter}", *tensors) for letter, *tensors in thirds]

    def _row_divisors(self, qkv: Qkv) -> Array:
        """Attention mixes tokens and never channels, so dividing the values smooths the projection's input."""
        divisors = np.ones(3 * qkv.width, np.float32)
        if projection := self._scales.get(qkv.projection.name):
            divisors[2 * qkv.width :] = projection.smoothing
        return divisors

    def _quantised_input(self, g: Graph, x: str, layer: Linear) -> str:
        scales = self._scales[layer.name]
        already_smoothed = layer.input in ("norm", "attention")
        if not already_smoothed and set(scales.smoothing) != {1}:
            x = g.op("Mul", x, g.parameter(f"{layer.name}.smoothing", 1 / np.array(scales.smoothing, np.float32)))
        if scales.shift:
            x = g.op("Sub", x, scales.shift * scales.scale)
        return _rounded(g, x, scales.scale)


def switch_name(layer: str) -> str:
    return f"int8/{layer}"


def _rounded(g: Graph, x: str, scale: float) -> str:
    zero = np.array(0, np.int8)
    return g.op("DequantizeLinear", g.op("QuantizeLinear", x, scale, zero), scale, zero)


def _multiply(g: Graph, x: str, layer: Linear, name: str, integers: Array, steps: Array, bias: Array) -> str:
    steps = np.maximum(steps, np.finfo(np.float16).smallest_subnormal)  # TensorRT refuses a scale of zero.
    stored = (g.parameter(f"{name}.weight", integers.T), g.parameter(f"{name}.scale", steps))
    weight = g.op("DequantizeLinear", *stored, np.zeros(len(steps), np.int8), axis=1)
    return g.op("Add", product(g, x, weight, layer), g.parameter(f"{name}.bias", bias))
