"""Linear layers in ONNX Runtime's integer operators, with activations quantised at run time.

The file holds each weight once, in the kernels' order. The nodes that unpack it have only constant inputs,
so a stock session folds them when it loads the graph.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from swin_deploy.exporters.builder import FunctionBody, Graph
from swin_deploy.exporters.layers import FloatLinears
from swin_deploy.exporters.packing import pack_linear
from swin_deploy.exporters.panels import PanelLinears, as_filters, unpack_qkv
from swin_deploy.kernels.contract import PANEL, QUAD
from swin_deploy.making.swin.weights import Linear, Qkv


class IntegerLinears(FloatLinears):
    """Writes INT8 layers for a CPU, as DynamicQuantizeLinear and MatMulInteger."""

    mixes_images = True

    def linear(self, g: Graph, x: str, layer: Linear) -> str:
        matrix, scale, bias = _unpack(g, layer)
        if not layer.has_outliers:
            return g.op("Add", _multiply(g, _quantise(g, x), matrix, scale), bias)
        # Each token is divided by its own largest value, so that a few huge ones do not set the scale for all.
        magnitudes = x if layer.input == "gelu" else g.op("Abs", x)
        size = g.op("Max", g.reduce("ReduceMax", magnitudes, -1), layer.least_token_size)
        y = _multiply(g, _quantise(g, g.op("Mul", x, g.op("Reciprocal", size))), matrix, scale)
        return g.op("Add", g.op("Mul", y, size), bias)

    def qkv(self, g: Graph, x: str, qkv: Qkv) -> list[str]:
        quantised = _quantise(g, x)
        thirds = unpack_qkv(g, qkv, _unpack)
        return [g.op("Add", _multiply(g, quantised, matrix, scale), bias) for matrix, scale, bias in thirds]


def unless_not_finite(g: Graph, x: str, result: str) -> str:
    """The result, or NaN throughout if `x` holds a NaN or an infinity, which quantising would turn into a number."""
    total = g.op("ReduceSum", x, keepdims=0)
    return g.op("Add", result, g.op("Sub", total, total))


class DequantisedLinears(PanelLinears):
    """Stores INT8 weights for a kernel, where the standard operators compute in floats."""

    def matrix(self, g: Graph, layer: Linear) -> list[str]:
        matrix, scale, bias = _unpack(g, layer)
        return [g.op("Mul", g.op("Cast", matrix, to=ir.DataType.FLOAT), scale), bias]

    def filters(self, g: Graph, layer: Linear, sides: Sequence[int], order: list[int]) -> list[str]:
        """They are arranged while they are bytes, as a session that is loading keeps the result of every step."""
        matrix, scale, bias = _unpack(g, layer)
        filters = g.op("Cast", as_filters(g, matrix, sides, order), to=ir.DataType.FLOAT)
        return [g.op("Mul", filters, g.op("Reshape", scale, [-1] + [1] * len(sides))), bias]


def _unpack(g: Graph, layer: Linear) -> list[str]:
    """The integer matrix [inputs, outputs], its scales and its bias."""
    outputs, inputs = layer.weight.shape
    packed = pack_linear(layer.weight, layer.bias)
    if isinstance(g, FunctionBody):  # Only a fused kernel reads the sums.
        g.parameter(f"{layer.name}.sums", packed.sums)
    panels, quads = packed.weight.shape[:2]
    matrix = g.op("Transpose", g.parameter(f"{layer.name}.weight", packed.weight), perm=[1, 3, 0, 2])
    matrix = g.op("Reshape", matrix, [quads * QUAD, panels * PANEL])
    vectors = (g.parameter(f"{layer.name}.scale", packed.scale), g.parameter(f"{layer.name}.bias", packed.bias))
    return [g.op("Slice", matrix, [0, 0], [inputs, outputs]), *(g.op("Slice", v, [0], [outputs]) for v in vectors)]


def _quantise(g: Graph, x: str) -> list[str]:
    """The uint8 values, their scale and their zero point."""
    return g.multiple("DynamicQuantizeLinear", ["scale", "zero"], x)


def _multiply(g: Graph, quantised: list[str], matrix: str, scale: str) -> str:
    values, input_scale, zero = quantised
    y = g.op("Cast", g.op("MatMulInteger", values, matrix, zero), to=ir.DataType.FLOAT)
    return g.op("Mul", y, g.op("Mul", input_scale, scale))
