"""Linear layers whose float weights are stored in the kernels' order.

The nodes that unpack them have only constant inputs, so a stock session folds them when it loads the graph.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from swin_deploy.exporters.builder import FunctionBody, Graph
from swin_deploy.exporters.layers import FloatLayers
from swin_deploy.kernels.contract import PANEL
from swin_deploy.static.model import Block
from swin_deploy.values.spec import Array, Arrays

Unpack = Callable[[Graph, str, Array, Array | None], list[str]]


class PanelLayers(FloatLayers):
    """Outside a fused node, no kernel reads a weight, so it keeps its usual order."""

    def linear(self, g: Graph, x: str, name: str) -> str:
        if not isinstance(g, FunctionBody):
            return super().linear(g, x, name)
        return _affine(g, x, *_unpack(g, name, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")))

    def qkv(self, g: Graph, x: str, block: Block) -> list[str]:
        return [_affine(g, x, *part) for part in unpack_qkv(g, self.weights, block, _unpack)]


def unpack_qkv(g: Graph, weights: Arrays, block: Block, unpack: Unpack) -> Iterator[list[str]]:
    """The matrix and the vectors of the query, the key and the value.

    The outputs are stored head by head, so that a kernel computes one head from one slab.
    """
    name, width, heads = f"{block.name}.qkv", block.stage.width, block.stage.heads
    order, bias = np.arange(3 * width).reshape(3, heads, -1).swapaxes(0, 1).ravel(), weights.get(f"{name}.bias")
    layer = unpack(g, name, weights[f"{name}.weight"][order], None if bias is None else bias[order])
    by_head = [g.op("Reshape", t, [width] * (i == 0) + [heads, 3, -1]) for i, t in enumerate(layer)]
    for part in range(3):
        columns = (g.op("Gather", tensor, [part], axis=-2) for tensor in by_head)
        yield [g.op("Reshape", t, [width] * (i == 0) + [width]) for i, t in enumerate(columns)]


def _unpack(g: Graph, name: str, weight: Array, bias: Array | None) -> list[str]:
    """The matrix [inputs, outputs], stored as [panels, inputs, PANEL], and the bias."""
    outputs, inputs = weight.shape
    missing = -outputs % PANEL
    panels = np.pad(weight, ((0, missing), (0, 0))).reshape(-1, PANEL, inputs).swapaxes(1, 2)
    matrix = g.op("Reshape", g.op("Transpose", g.parameter(f"{name}.weight", panels), perm=[1, 0, 2]), [inputs, -1])
    padded = g.parameter(f"{name}.bias", np.pad(np.zeros(outputs, np.float32) if bias is None else bias, (0, missing)))
    return [g.op("Slice", tensor, [0], [outputs], [-1]) for tensor in (matrix, padded)]


def _affine(g: Graph, x: str, matrix: str, bias: str) -> str:
    return g.op("Add", g.op("MatMul", x, matrix), bias)
