"""Linear layers whose float weights are stored in the kernels' order.

The nodes that unpack them have only constant inputs, so a stock session folds them when it loads the graph.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.layers import FloatLinears
from swin_deploy.kernels.contract import PANEL
from swin_deploy.making.swin.weights import Linear, Qkv

# Stores a layer in the kernels' order, and returns its matrix [inputs, outputs] and then its vectors [outputs].
Unpack = Callable[[Graph, Linear], list[str]]


class PanelLinears(FloatLinears):
    """Writes the float layers inside a fused node. A panel is the `PANEL` outputs that a kernel computes at once."""

    def matrix(self, g: Graph, layer: Linear) -> list[str]:
        """The matrix, which is stored as [panels, inputs, PANEL], and the bias."""
        outputs, inputs = layer.weight.shape
        missing = -outputs % PANEL
        panels = np.pad(layer.weight, ((0, missing), (0, 0))).reshape(-1, PANEL, inputs).swapaxes(1, 2)
        stored = g.parameter(f"{layer.name}.weight", panels)
        matrix = g.op("Reshape", g.op("Transpose", stored, perm=[1, 0, 2]), [inputs, -1])
        bias = np.zeros(outputs, np.float32) if layer.bias is None else layer.bias
        padded_bias = g.parameter(f"{layer.name}.bias", np.pad(bias, (0, missing)))
        return [g.op("Slice", tensor, [0], [outputs], [-1]) for tensor in (matrix, padded_bias)]

    def filters(self, g: Graph, layer: Linear, sides: Sequence[int], order: list[int]) -> list[str]:
        matrix, bias = self.matrix(g, layer)
        return [as_filters(g, matrix, sides, order), bias]

    def linear(self, g: Graph, x: str, layer: Linear) -> str:
        return _affine(g, x, *self.matrix(g, layer))

    def qkv(self, g: Graph, x: str, qkv: Qkv) -> list[str]:
        return [_affine(g, x, *third) for third in unpack_qkv(g, qkv, self.matrix)]


def as_filters(g: Graph, matrix: str, sides: Sequence[int], order: list[int]) -> str:
    """A matrix of [inputs, outputs] in the layout of `FloatLinears.filters`."""
    return g.op("Transpose", g.op("Reshape", matrix, [*sides, -1]), perm=[(axis - 1) % len(order) for axis in order])


def unpack_qkv(g: Graph, qkv: Qkv, unpack: Unpack) -> Iterator[list[str]]:
    """The matrix and the vectors of the queries, then of the keys, then of the values.

    The outputs are stored head by head, so that a kernel computes one head from one slab.
    """
    layer = qkv.layer
    width = qkv.width
    order = np.arange(3 * width).reshape(3, qkv.heads, -1).swapaxes(0, 1).ravel()
    reordered = replace(layer, weight=layer.weight[order], bias=None if layer.bias is None else layer.bias[order])
    matrix, *vectors = unpack(g, reordered)
    matrix = g.op("Reshape", matrix, [width, qkv.heads, 3, -1])
    vectors = [g.op("Reshape", vector, [qkv.heads, 3, -1]) for vector in vectors]
    for third in range(3):
        own_matrix = g.op("Reshape", g.op("Gather", matrix, [third], axis=-2), [width, width])
        own_vectors = [g.op("Reshape", g.op("Gather", vector, [third], axis=-2), [width]) for vector in vectors]
        yield [own_matrix, *own_vectors]


def _affine(g: Graph, x: str, matrix: str, bias: str) -> str:
    return g.op("Add", g.op("MatMul", x, matrix), bias)
