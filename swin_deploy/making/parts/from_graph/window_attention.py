"""Window attention as a part of its own, for a model that changes what is around it or has windows of three axes."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.fused import Kernel
from swin_deploy.exporters.layers import layer_norm
from swin_deploy.making.parts.from_graph.base import (
    Inputs,
    Rounding,
    TracedPart,
    Unpack,
    compute_layer,
    compute_norm,
    write_layer,
)
from swin_deploy.making.swin.weights import Linear, Norm
from swin_deploy.support.arrays import Array, Arrays

_SCORES_AT_ONCE = 2**22
_GEOMETRY = ("gather", "scatter", "masks", "kinds")


@dataclass(frozen=True, eq=False, kw_only=True)
class WindowAttention(TracedPart):
    """The tokens of `x` are cut into runs as long as `scatter`, and each run is treated as one image.

    qkv: its outputs are in the order [head, query or key or value, depth]. The queries are scaled already.
    position_bias: [heads, keys, queries].
    geometry: those of these four that are constants. The others are inputs.
        gather: the token in each slot of each window. One past the last token is padding, which is zero.
        scatter: the slot of each token.
        masks: [kinds, keys, queries]. The first is all zeros.
        kinds: the mask of each window.
    """

    kind = "window attention"
    takes_residual = multiplies = takes_int8 = True

    qkv: Linear
    projection: Linear
    position_bias: Array
    geometry: Arrays
    norm: Norm | None = None

    @property
    def layers(self) -> tuple[Linear, Linear]:
        return replace(self.qkv, name=f"{self.name}.qkv"), replace(self.projection, name=f"{self.name}.proj")

    @property
    def layer_names(self) -> list[str]:
        return [layer.name for layer in self.layers]

    def kernel(self, inputs: Inputs) -> Kernel:
        settings = self.settings(inputs) | {"norm": int(bool(self.norm))}
        return Kernel("WindowAttention", self.norm.eps if self.norm else 0.0, settings=settings)

    def write(self, g: Graph, inputs: Inputs, unpack: Unpack) -> str:
        qkv, projection = self.layers
        heads, area, _ = self.position_bias.shape
        width = len(projection.weight)
        geometry = inputs | {role: g.parameter(f"{self.name}.{role}", array) for role, array in self.geometry.items()}
        with g.geometry():
            shape = g.op("Shape", inputs["x"])
            as_images = g.op("Concat", [-1], g.op("Shape", geometry["scatter"]), [width], axis=0)
        x = layer_norm(g, inputs["x"], replace(self.norm, name=f"{self.name}.norm") if self.norm else None)
        x = g.op("Gather", g.op("Pad", g.op("Reshape", x, as_images), [0, 0, 0, 0, 1, 0]), geometry["gather"], axis=1)
        thirds = g.op("Reshape", write_layer(g, x, qkv, unpack), [0, -1, area, heads, 3, width // heads])
        thirds = g.op("Transpose", thirds, perm=[4, 0, 1, 3, 2, 5])
        query, key, value = (g.op("Gather", thirds, np.array(third, np.int64)) for third in range(3))
        scores = g.op("MatMul", query, g.op("Transpose", key, perm=[0, 1, 2, 4, 3]))
        bias = g.parameter(f"{self.name}.position_bias", self.position_bias)
        scores = g.op("Add", scores, g.op("Transpose", bias, perm=[0, 2, 1]))
        if "masks" in inputs or len(self.geometry["masks"]) > 1:
            masks = g.op("Gather", g.op("Transpose", geometry["masks"], perm=[0, 2, 1]), geometry["kinds"])
            scores = g.op("Add", scores, g.op("Unsqueeze", masks, [1]))
        y = g.op("Transpose", g.op("MatMul", g.op("Softmax", scores, axis=-1), value), perm=[0, 1, 3, 2, 4])
        y = g.op("Gather", g.op("Reshape", y, [0, -1, width]), geometry["scatter"], axis=1)
        return self.write_ending(g, g.op("Reshape", write_layer(g, y, projection, unpack), shape), inputs)

    def compute(self, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        qkv, projection = self.layers
        heads, area, _ = self.position_bias.shape
        geometry = inputs | {role: torch.from_numpy(array) for role, array in self.geometry.items()}
        gather, scatter, masks, kinds = (geometry[role] for role in _GEOMETRY)
        x = compute_norm(inputs["x"], self.norm).reshape(-1, len(scatter), len(projection.weight))
        x = torch.nn.functional.pad(x, (0, 0, 0, 1))[:, gather.long()]
        thirds = compute_layer(x, qkv, rounding).reshape(len(x) * len(kinds), area, heads, 3, -1).permute(3, 0, 2, 1, 4)
        bias = torch.from_numpy(self.position_bias)
        windows_at_once = max(_SCORES_AT_ONCE // bias.numel(), 1)
        every_kind = kinds.long().repeat(len(x))
        attended = []
        for (query, key, value), own in zip(
            thirds.split(windows_at_once, 1), every_kind.split(windows_at_once), strict=True
        ):
            attended.append((query @ key.mT + (bias + masks[own, None]).mT).softmax(-1) @ value)
        y = torch.cat(attended).transpose(1, 2).reshape(x.shape)[:, scatter.long()]
        return self.compute_ending(compute_layer(y, projection, rounding).reshape(inputs["x"].shape), inputs)
