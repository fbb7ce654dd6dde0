"""The QKV bias as part of the matrix product, which saves TensorRT three kernels a block.

TensorRT's fused attention reads Q, K and V straight from the product only if no bias is added in between.
With a batch range the padding costs more layers than it saves, and cosine attention must normalise Q and K anyway.
"""

from __future__ import annotations

import numpy as np

from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.layers import FloatLinears, dense
from swin_deploy.making.swin.weights import Qkv

# Tensor cores want the inner dimension in multiples of eight.
_EXTRA_CHANNELS = 8


class BiasColumnLinears(FloatLinears):
    """Writes float layers, with the QKV bias as one more column of the matrix."""

    def qkv(self, g: Graph, x: str, qkv: Qkv) -> list[str]:
        """Every token, padding included, gains channels of ones. The first of them meets the bias."""
        layer = qkv.layer
        if layer.bias is None or qkv.cosine:
            return super().qkv(g, x, qkv)
        matrix = np.column_stack([layer.weight, layer.bias])
        matrix = np.pad(matrix, ((0, 0), (0, _EXTRA_CHANNELS - 1)))
        x = g.op("Pad", x, [0, 0, 0, 0, 0, _EXTRA_CHANNELS], 1.0)
        thirds = zip("qkv", np.split(matrix, 3), strict=True)
        return [dense(g, x, layer, f"{layer.name}_{letter}", weight, None) for letter, weight in thirds]
