"""Window attention: how it is written, for a Swin block and for one that was found in a trace."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from swin_deploy.exporters.builder import FunctionBody, Graph
from swin_deploy.exporters.fused import Kernel
from swin_deploy.exporters.geometry.base import Partition, WindowAxisPartition
from swin_deploy.exporters.layers import FloatLinears, layer_norm, unit_length
from swin_deploy.making.parts.base import Inputs, Part, Rounding
from swin_deploy.making.parts.layers import compute_norm
from swin_deploy.making.swin.weights import Linear, Norm, Qkv
from swin_deploy.support.arrays import Array, Arrays

_SCORES_AT_ONCE = 2**22
_GEOMETRY = ("gather", "scatter", "masks", "kinds")


@dataclass(frozen=True)
class AttentionWeights:
    """All of an attention that does not depend on its input, as the graph holds it.

    position_bias: [heads, queries, keys].
    logit_scale: each head's factor on its scores, in cosine attention.
    """

    qkv: Qkv
    position_bias: Array
    norm: Norm | None
    norm_after: bool = False
    logit_scale: Array | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class WindowAttention(Part):
    """Self-attention within windows, with its norm. Each subclass says where its weights and its windows come from."""

    kind = "window attention"

    @abstractmethod
    def graph_weights(self) -> AttentionWeights: ...

    def write_update(self, g: Graph, x: str, partition: Partition, linears: FloatLinears) -> str:
        """From tokens to what attention adds to them."""
        weights = self.graph_weights()
        qkv = weights.qkv
        if not weights.norm_after:
            x = linears.norm_before(g, x, weights.norm, qkv.layer)
        thirds = linears.qkv(g, partition.to_windows(g, x), qkv)
        query, key, value = (partition.split_heads(g, tensor) for tensor in thirds)
        if weights.logit_scale is not None:
            scale = g.parameter(f"{self.name}.logit_scale", weights.logit_scale)
            query = g.op("Mul", unit_length(g, query), g.op("Reshape", scale, [qkv.heads, 1]))
            key = unit_length(g, key)
        query, key, value = partition.heads_first(g, [query, key, value])
        scores = g.op("MatMul", query, partition.transpose_keys(g, key))
        scores = g.op("Add", scores, self._score_offsets(g, partition, weights.position_bias))
        y = partition.join_heads(g, g.op("MatMul", g.op("Softmax", scores, axis=-1), value))
        y = partition.from_windows(g, linears.linear(g, y, qkv.projection))
        return layer_norm(g, y, weights.norm) if weights.norm_after else y

    def _score_offsets(self, g: Graph, partition: Partition, bias: Array) -> str:
        """The position bias, with each window's mask if there are any."""
        name = f"{self.name}.position_bias"
        if isinstance(g, FunctionBody):
            # It is stored as [heads, keys, queries], because the kernels put queries in the vector lanes.
            stored = g.op("Transpose", g.parameter(name, bias.swapaxes(1, 2)), perm=[0, 2, 1])
            if partition.shifted:
                return partition.add_masks(g, stored)
            partition.masks(g)  # The kernel takes them whether or not the body reads them.
            return stored
        offsets = partition.precomputed_offsets(bias[None]) if partition.shifted else bias[None]
        if offsets is None:
            return partition.add_masks(g, g.parameter(name, bias[None]))
        return g.parameter(f"{self.name}.offsets", offsets)


@dataclass(frozen=True, eq=False, kw_only=True)
class MeasuredAttention(WindowAttention):
    """A window attention whose weights and windows were measured in a trace. Its windows may have three axes.

    The tokens of `x` are cut into runs as long as `scatter`, and each run is treated as one image.
    qkv: its outputs are the queries, the keys and then the values. The queries are scaled already.
    position_bias: [heads, keys, queries].
    geometry: those of these four that are constants. The others are inputs.
        gather: the token in each slot of each window. One past the last token is padding, which is zero.
        scatter: the slot of each token.
        masks: [kinds, keys, queries]. The first is all zeros.
        kinds: the mask of each window.
    """

    takes_residual = True

    qkv: Linear
    projection: Linear
    position_bias: Array
    geometry: Arrays
    norm: Norm | None = None

    @property
    def layers(self) -> tuple[Linear, ...]:
        return replace(self.qkv, name=f"{self.name}.qkv"), replace(self.projection, name=f"{self.name}.proj")

    def graph_weights(self) -> AttentionWeights:
        layer, projection = self.layers
        qkv = Qkv(layer, projection, len(self.position_bias), query_scale=1.0, cosine=False)
        norm = replace(self.norm, name=f"{self.name}.norm") if self.norm else None
        return AttentionWeights(qkv, self.position_bias.swapaxes(1, 2), norm)

    def kernel(self, inputs: Inputs) -> Kernel:
        settings = self.settings(inputs) | {"norm": int(bool(self.norm))}
        return Kernel("WindowAttention", self.norm.eps if self.norm else 0.0, settings=settings)

    def write(self, g: Graph, inputs: Inputs, linears: FloatLinears) -> str:
        values = inputs | {role: g.parameter(f"{self.name}.{role}", array) for role, array in self.geometry.items()}
        return self.write_ending(
            g, self.write_update(g, inputs["x"], _MeasuredPartition(self, values), linears), inputs
        )

    def compute(self, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        qkv, projection = self.layers
        heads, area, _ = self.position_bias.shape
        geometry = inputs | {role: torch.from_numpy(array) for role, array in self.geometry.items()}
        gather, scatter, masks, kinds = (geometry[role] for role in _GEOMETRY)
        x = compute_norm(inputs["x"], self.norm).reshape(-1, len(scatter), len(projection.weight))
        x = torch.nn.functional.pad(x, (0, 0, 0, 1))[:, gather.long()]
        thirds = rounding.linear(x, qkv).reshape(len(x) * len(kinds), area, 3, heads, -1).permute(2, 0, 3, 1, 4)
        bias = torch.from_numpy(self.position_bias)
        windows_at_once = max(_SCORES_AT_ONCE // bias.numel(), 1)
        every_kind = kinds.long().repeat(len(x))
        attended = []
        for (query, key, value), own in zip(
            thirds.split(windows_at_once, 1), every_kind.split(windows_at_once), strict=True
        ):
            shares = (query @ key.mT + (bias + masks[own, None]).mT).softmax(-1)
            attended.append(rounding.mix(shares, value, qkv.name))
        y = torch.cat(attended).transpose(1, 2).reshape(x.shape)[:, scatter.long()]
        return self.compute_ending(rounding.linear(y, projection).reshape(inputs["x"].shape), inputs)


class _MeasuredPartition(WindowAxisPartition):
    """`values` has the graph's names for the part's input and for its geometry."""

    padded = True

    def __init__(self, part: MeasuredAttention, values: Inputs) -> None:
        heads, area, _ = part.position_bias.shape
        super().__init__(area, len(part.projection.weight), heads)
        self.shifted = "masks" not in part.geometry or len(part.geometry["masks"]) > 1
        self._values = values

    def to_windows(self, g: Graph, x: str) -> str:
        with g.geometry():
            as_images = g.op("Concat", [-1], g.op("Shape", self._values["scatter"]), [self._width], axis=0)
        padded = g.op("Pad", g.op("Reshape", x, as_images), [0, 0, 0, 0, 1, 0])
        return g.op("Gather", padded, self._values["gather"], axis=1)

    def from_windows(self, g: Graph, x: str) -> str:
        with g.geometry():
            shape = g.op("Shape", self._values["x"])
        return g.op("Reshape", g.op("Gather", x, self._values["scatter"], axis=1), shape)

    def masks(self, g: Graph) -> tuple[str, str]:
        return self._values["masks"], self._values["kinds"]

    def add_masks(self, g: Graph, bias: str) -> str:
        masks, kinds = self.masks(g)
        of_windows = g.op("Gather", g.op("Transpose", masks, perm=[0, 2, 1]), kinds)
        return g.op("Add", g.op("Unsqueeze", of_windows, [1]), bias)
