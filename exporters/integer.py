"""Linear layers in ONNX Runtime's integer operators, with activations quantised at run time.

The file holds each weight once, in the kernels' order. The nodes that unpack it have only constant inputs,
so a stock session folds them when it loads the graph.
"""

from __future__ import annotations

import onnx_ir as ir

from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.layers import FloatLayers
from swin_deploy.exporters.packing import pack_linear
from swin_deploy.exporters.panels import unpack_qkv
from swin_deploy.kernels.contract import PANEL, QUAD
from swin_deploy.static.model import Block
from swin_deploy.values.spec import Array


class IntegerLayers(FloatLayers):
    """Each input gets one scale, so a batch must go through these layers an image at a time."""

    def linear(self, g: Graph, x: str, name: str) -> str:
        matrix, scale, bias = self._unpack(g, name, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))
        size = self._token_size(g, x, name.rpartition(".")[2])
        y = _multiply(g, _quantise(g, g.op("Mul", x, g.op("Reciprocal", size)) if size else x), matrix, scale)
        return g.op("Add", g.op("Mul", y, size) if size else y, bias)

    def qkv(self, g: Graph, x: str, block: Block) -> list[str]:
        quantised, parts = _quantise(g, x), unpack_qkv(g, self.weights, block, self._unpack)
        return [g.op("Add", _multiply(g, quantised, matrix, scale), bias) for matrix, scale, bias in parts]

    def _unpack(self, g: Graph, name: str, weight: Array, bias: Array | None) -> list[str]:
        """The integer matrix [inputs, outputs], its scales and its bias."""
        outputs, inputs = weight.shape
        packed = pack_linear(weight, bias)
        self.offer(g, f"{name}.sums", packed.sums)
        panels, quads = packed.weight.shape[:2]
        matrix = g.op("Transpose", g.parameter(f"{name}.weight", packed.weight), perm=[1, 3, 0, 2])
        matrix = g.op("Reshape", matrix, [quads * QUAD, panels * PANEL])
        vectors = (g.parameter(f"{name}.scale", packed.scale), g.parameter(f"{name}.bias", packed.bias))
        return [g.op("Slice", matrix, [0, 0], [inputs, outputs]), *(g.op("Slice", v, [0], [outputs]) for v in vectors)]

    def offer(self, g: Graph, name: str, array: Array) -> None:
        """A tensor that only a fused kernel reads."""

    def _token_size(self, g: Graph, x: str, layer: str) -> str | None:
        """Something to divide each token by, for the two layers where a few huge tokens would set the scale."""
        if layer == "fc2" and self.spec.activation == "gelu":
            # GELU is never below -0.17, which saves a pass for the absolute values.
            return g.op("Max", g.reduce("ReduceMax", x, -1), 1.0)
        if layer in ("fc2", "reduction"):
            return g.op("Max", g.reduce("ReduceMax", g.op("Abs", x), -1), 1e-30)
        return None


def _quantise(g: Graph, x: str) -> list[str]:
    """The uint8 values, their scale and their zero point."""
    return g.multiple("DynamicQuantizeLinear", ["scale", "zero"], x)


def _multiply(g: Graph, quantised: list[str], matrix: str, scale: str) -> str:
    values, input_scale, zero = quantised
    y = g.op("Cast", g.op("MatMulInteger", values, matrix, zero), to=ir.DataType.FLOAT)
    return g.op("Mul", y, g.op("Mul", input_scale, scale))
