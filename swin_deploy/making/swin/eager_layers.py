"""Swin's layers as the paper describes them: `torch.roll`, and masks built on the fly.

They check the graph, so on purpose they share no geometry code with it. Maps are [batch, height, width, channels].
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_deploy.making.swin.rules import BiasRules, BlockRules, PatchRule
from swin_deploy.support.arrays import Size

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu-tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
}


@dataclass(frozen=True)
class Tensors:
    """One submodule's weights, with the three places where a caller can watch or round what it computes.

    linear(x, key) computes the layer with that key, such as `fc1`. before_norm(x) gives what a LayerNorm is to see.
    mix(shares, values) multiplies attention weights by values.
    """

    weights: dict[str, Tensor]
    linear: Callable[[Tensor, str], Tensor]
    before_norm: Callable[[Tensor], Tensor] = lambda x: x
    mix: Callable[[Tensor, Tensor], Tensor] = torch.matmul

    def norm(self, x: Tensor, key: str, eps: float) -> Tensor:
        """The LayerNorm with this key, or nothing if there is none."""
        if f"{key}.weight" not in self.weights:
            return x
        weight, bias = self.weights[f"{key}.weight"], self.weights[f"{key}.bias"]
        return F.layer_norm(self.before_norm(x), x.shape[-1:], weight, bias, eps)


def patch_embedding(image: Tensor, tensors: Tensors, rule: PatchRule, eps: float) -> Tensor:
    """From an NCHW image to a map."""
    weights = tensors.weights
    patch = weights["proj.weight"].shape[-1]
    spare_rows, spare_columns = image.shape[2] % patch, image.shape[3] % patch
    if rule == "pad":
        image = F.pad(image, (0, -spare_columns % patch, 0, -spare_rows % patch))
    elif rule == "overpad" and (spare_rows or spare_columns):
        image = F.pad(image, (0, patch - spare_columns, 0, patch - spare_rows))
    x = F.conv2d(image, weights["proj.weight"], weights["proj.bias"], stride=patch)
    x = tensors.norm(x.permute(0, 2, 3, 1), "norm", eps)
    if "position" in weights:
        x = x + F.interpolate(weights["position"][None], x.shape[1:3], mode="bicubic").permute(0, 2, 3, 1)
    return x


def patch_merging(x: Tensor, tensors: Tensors, norm_after: bool, eps: float) -> Tensor:
    x = F.pad(x, (0, 0, 0, x.shape[2] % 2, 0, x.shape[1] % 2))
    x = torch.cat([x[:, 0::2, 0::2], x[:, 1::2, 0::2], x[:, 0::2, 1::2], x[:, 1::2, 1::2]], -1)
    if norm_after:
        return tensors.norm(tensors.linear(x, "reduction"), "norm", eps)
    return tensors.linear(tensors.norm(x, "norm", eps), "reduction")


def attention_step(x: Tensor, tensors: Tensors, rules: BlockRules) -> Tensor:
    """The first step of a block, with its norm and its residual."""
    if rules.norm_after:
        return x + tensors.norm(_shifted_windows(x, tensors, rules), "norm1", rules.attention_eps)
    return x + _shifted_windows(tensors.norm(x, "norm1", rules.attention_eps), tensors, rules)


def mlp_step(x: Tensor, tensors: Tensors, rules: BlockRules) -> Tensor:
    """The second step of a block, with its norm and its residual."""

    def mlp(y: Tensor) -> Tensor:
        return tensors.linear(_ACTIVATIONS[rules.activation](tensors.linear(y, "fc1")), "fc2")

    if rules.norm_after:
        return x + tensors.norm(mlp(x), "norm2", rules.mlp_eps)
    return x + mlp(tensors.norm(x, "norm2", rules.mlp_eps))


def _shifted_windows(x: Tensor, tensors: Tensors, rules: BlockRules) -> Tensor:
    _, height, width, _ = x.shape
    h, w = rules.windows.window
    down, across = rules.windows.shift_on((height, width))
    padding = (0, 0, 0, -width % w, 0, -height % h)
    if rules.windows.roll_first:
        x = F.pad(torch.roll(x, (-down, -across), (1, 2)), padding)
    else:
        x = torch.roll(F.pad(x, padding), (-down, -across), (1, 2))
    batch, rows, columns, channels = x.shape

    def partition(y: Tensor) -> Tensor:
        y = y.reshape(len(y), rows // h, h, columns // w, w, -1).transpose(2, 3)
        return y.reshape(len(y), -1, h * w, y.shape[-1])

    mask = None
    if down or across:
        regions = x.new_zeros(1, rows, columns, 1)
        regions[:, rows - down :] += 1
        regions[:, :, columns - across :] += 2
        regions = partition(regions)[0]
        mask = (regions != regions.transpose(1, 2))[:, None] * rules.windows.mask_value
    x = _attention(partition(x), tensors, rules, mask)
    x = x.reshape(batch, rows // h, columns // w, h, w, channels).transpose(2, 3)
    x = x.reshape(batch, rows, columns, channels)
    if rules.windows.roll_first:
        return torch.roll(x[:, :height, :width], (down, across), (1, 2))
    return torch.roll(x, (down, across), (1, 2))[:, :height, :width]


def _attention(x: Tensor, tensors: Tensors, rules: BlockRules, mask: Tensor | None) -> Tensor:
    """Self-attention within [batch, windows, area, channels]."""
    qkv = tensors.linear(x, "qkv").unflatten(-1, (3, rules.heads, -1))
    query, key, value = qkv.permute(3, 0, 1, 4, 2, 5)
    if rules.cosine:
        scale = tensors.weights["logit_scale"].clamp(max=math.log(100)).exp()
        scores = F.normalize(query, dim=-1) @ F.normalize(key, dim=-1).mT * scale[:, None, None]
    else:
        scores = query @ key.mT * (rules.qk_scale or query.shape[-1] ** -0.5)
    h, w = rules.windows.window
    make_table = _learned_table if rules.bias.source == "table" else _continuous_table
    table = make_table(tensors.weights, rules.bias, (h, w))
    places = torch.cartesian_prod(torch.arange(h), torch.arange(w))
    offsets = places[:, None] - places[None] + torch.tensor([h - 1, w - 1])
    scores = scores + table[offsets[..., 0], offsets[..., 1]].permute(2, 0, 1)
    if mask is not None:
        scores = scores + mask
    mix = torch.matmul if rules.norm_after else tensors.mix  # V2's values are never rounded to bytes.
    return tensors.linear(mix(scores.softmax(-1), value).transpose(2, 3).flatten(3), "proj")


def _continuous_table(weights: dict[str, Tensor], rules: BiasRules, window: Size) -> Tensor:
    offsets = torch.cartesian_prod(*(torch.arange(1.0 - side, side) for side in window))
    offsets = 8 * offsets / torch.tensor([max((rules.pretrained_window or side) - 1, 1) for side in window])
    offsets = offsets.sign() * (offsets.abs() + 1).log2() / 3
    hidden = F.linear(offsets, weights["cpb1.weight"], weights.get("cpb1.bias")).relu()
    logits = F.linear(hidden, weights["cpb2.weight"], weights.get("cpb2.bias"))
    return 16 * logits.sigmoid().unflatten(0, (2 * window[0] - 1, -1))


def _learned_table(weights: dict[str, Tensor], rules: BiasRules, window: Size) -> Tensor:
    table = weights["table"]
    shape = (2 * window[0] - 1, 2 * window[1] - 1)
    side = math.isqrt(len(table))
    if side * side != len(table) or shape == (side, side):
        return table.unflatten(0, shape)
    planes = table.T.reshape(1, -1, side, side)
    if rules.table_resize == "bicubic":
        return F.interpolate(planes, shape, mode="bicubic")[0].permute(1, 2, 0)
    rows, columns = torch.meshgrid(*(_geometric_places(side, length) for length in shape), indexing="ij")
    grid = torch.stack([columns, rows], -1)[None]
    return F.grid_sample(planes, grid, padding_mode="border", align_corners=True)[0].permute(1, 2, 0)


def _geometric_places(before: int, after: int) -> Tensor:
    """Where timm reads an old table for each new offset, from -1 to 1. Old gaps are powers of a ratio."""
    steps, reach = before // 2, after // 2
    low, high = 1.01, 1.5
    while high - low > 1e-6:
        ratio = (low + high) / 2
        if (ratio**steps - 1) / (ratio - 1) > reach:
            high = ratio
        else:
            low = ratio
    offsets = torch.arange(-reach, reach + 1, dtype=torch.float64)
    whole = (torch.log1p(offsets.abs() * (ratio - 1)) / math.log(ratio)).floor()
    fraction = (offsets.abs() - (ratio**whole - 1) / (ratio - 1)) / ratio**whole
    return (offsets.sign() * (whole + fraction) / max(steps, 1)).float()
