"""The QKV bias as part of the matrix product, which saves TensorRT three kernels a block.

TensorRT's fused attention reads Q, K and V straight from the product only if no bias is added in between.
With a batch range the padding costs more layers than it saves, and V2 must normalise Q and K anyway.
"""

from __future__ import annotations

import numpy as np

from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.layers import FloatLayers
from swin_deploy.static.model import Block

# Tensor cores want the inner dimension in multiples of eight.
_EXTRA_CHANNELS = 8


class BiasColumnLayers(FloatLayers):
    def qkv(self, g: Graph, x: str, block: Block) -> list[str]:
        """Every token, padding included, gains channels of ones. The first of them meets the bias."""
        name = f"{block.name}.qkv"
        if f"{name}.bias" not in self.weights or self.spec.version == 2:
            return super().qkv(g, x, block)
        matrix = np.column_stack([self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]])
        matrix = np.pad(matrix, ((0, 0), (0, _EXTRA_CHANNELS - 1)))
        x = g.op("Pad", x, [0, 0, 0, 0, 0, _EXTRA_CHANNELS], 1.0)
        return [self.dense(g, x, f"{name}_{part}", w, None) for part, w in zip("qkv", np.split(matrix, 3), strict=True)]
