"""Linear layers in ONNX Runtime's integer operators, with activations quantised at run time.

The file holds each weight once, in the kernels' order. The nodes that unpack it have only constant inputs,
so a stock session folds them when it loads the graph.
"""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.layers import FloatLayers
from swin_deploy.exporters.packing import PANEL, QUAD, pack_linear
from swin_deploy.options import Lowering
from swin_deploy.spec import Array
from swin_deploy.static.model import Block, StaticSwin

_MIDDLE = np.array(128, np.uint8)


class IntegerLayers(FloatLayers):
    """`single_image` allows one scale a tensor, which is faster but would tie a row to its batch mates."""

    def __init__(self, model: StaticSwin, lowering: Lowering, single_image: bool) -> None:
        super().__init__(model, lowering)
        self._single_image = single_image

    def linear(self, g: Graph, x: str, name: str) -> str:
        layer = self._unpack(g, name, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))
        return self._multiply(g, self._quantise(g, x), *layer)

    def qkv(self, g: Graph, x: str, block: Block) -> list[str]:
        """The outputs are stored head by head, so that a kernel computes one head from one slab."""
        name, width, heads = f"{block.name}.qkv", block.stage.width, block.stage.heads
        order = np.arange(3 * width).reshape(3, heads, -1).swapaxes(0, 1).ravel()
        bias = self.weights.get(f"{name}.bias")
        layer = self._unpack(g, name, self.weights[f"{name}.weight"][order], None if bias is None else bias[order])
        leading: list[list[int]] = [[width], [], []]
        by_head = [g.op("Reshape", t, [*lead, heads, 3, -1]) for t, lead in zip(layer, leading, strict=True)]
        quantised = self._quantise(g, x)
        results = []
        for part in range(3):
            columns = (g.op("Gather", tensor, [part], axis=-2) for tensor in by_head)
            flat = [g.op("Reshape", t, [*lead, width]) for t, lead in zip(columns, leading, strict=True)]
            results.append(self._multiply(g, quantised, *flat))
        return results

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

    def _quantise(self, g: Graph, x: str) -> list[str]:
        """The uint8 values, their scale and their zero point."""
        if self._single_image:
            values = g.op("DynamicQuantizeLinear", x)
            g.nodes[-1].output.extend([f"{values}/scale", f"{values}/zero"])
            return list(g.nodes[-1].output)
        peak = g.op("Max", g.op("ReduceMax", g.op("Abs", x), axes=[-1]), 1e-30)
        scale = g.op("Div", peak, 127.0)
        zero = g.constant(_MIDDLE)
        return [g.op("QuantizeLinear", g.op("Mul", x, g.op("Reciprocal", scale)), 1.0, zero), scale, zero]

    def _multiply(self, g: Graph, quantised: list[str], matrix: str, scale: str, bias: str) -> str:
        values, input_scale, zero = quantised
        y = g.op("Cast", g.op("MatMulInteger", values, matrix, zero), to=TensorProto.FLOAT)
        if self._single_image:
            y = g.op("Mul", y, g.op("Mul", input_scale, scale))
        else:
            y = g.op("Mul", g.op("Mul", y, scale), input_scale)
        return g.op("Add", y, bias)
