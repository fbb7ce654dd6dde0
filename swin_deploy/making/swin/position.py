"""Position bias and position embedding, computed once at export."""

from __future__ import annotations

import math

import numpy as np
import torch

from swin_deploy.errors import InputError
from swin_deploy.making.swin.rules import BiasRules
from swin_deploy.support.arrays import Array, Arrays, Size


def relative_bias(weights: Arrays, rules: BiasRules, window: Size) -> Array:
    """[heads, area, area]: what a block with these weights adds to the score of each query and key."""
    if rules.source == "table":
        table = _fit_table(weights["table"], window, rules.table_resize)
    else:
        table = _continuous_table(weights, window, rules.pretrained_window)
    rows, columns = np.divmod(np.arange(window[0] * window[1]), window[1])
    bias = table[:, rows[:, None] - rows + window[0] - 1, columns[:, None] - columns + window[1] - 1]
    return np.ascontiguousarray(bias, np.float32)


def position_tokens(planes: Array, grid: Size) -> Array:
    """An absolute position embedding, resized to the grid, as [tokens, channels]."""
    return np.ascontiguousarray(bicubic(planes, grid).reshape(len(planes), -1).T)


def bicubic(planes: Array, size: Size) -> Array:
    """Resize [planes, rows, columns] exactly as the PyTorch sources do."""
    return torch.nn.functional.interpolate(torch.tensor(planes)[None], size, mode="bicubic")[0].numpy()


def _continuous_table(weights: Arrays, window: Size, pretrained: int) -> Array:
    """V2's position MLP, evaluated at every offset: [heads, 2h - 1, 2w - 1]."""
    axes = [8 * np.arange(1 - side, side) / max((pretrained or side) - 1, 1) for side in window]
    offsets = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
    offsets = np.sign(offsets) * np.log2(1 + np.abs(offsets)) / 3
    hidden = np.maximum(offsets @ weights["cpb1.weight"].T + weights["cpb1.bias"], 0)
    logits = hidden @ weights["cpb2.weight"].T
    return np.moveaxis(8 + 8 * np.tanh(logits / 2), -1, 0)  # 16 * sigmoid, which cannot overflow


def _fit_table(table: Array, window: Size, recipe: str) -> Array:
    """A V1 table as [heads, 2h - 1, 2w - 1], resized by the source's recipe if the window changed."""
    rows, heads = table.shape
    shape = (2 * window[0] - 1, 2 * window[1] - 1)
    side = math.isqrt(rows)
    if side * side != rows:
        if rows != shape[0] * shape[1]:
            raise InputError(
                f"A bias table has {rows} rows, so it was trained with an oblong window, and this size "
                f"needs a {window[0]}x{window[1]} one. Export at the training size with --size."
            )
        return table.T.reshape(heads, *shape)
    planes = table.T.reshape(heads, side, side)
    if shape == (side, side):
        return planes
    if recipe == "bicubic":
        return bicubic(planes, shape)
    down, across = (_geometric_resampler(side, length) for length in shape)
    return down @ planes @ across.T


def _geometric_resampler(before: int, after: int) -> Array:
    """[after, before]: timm's linear interpolation between offsets whose gaps grow geometrically."""
    low, high = 1.01, 1.5
    while high - low > 1e-6:
        ratio = (low + high) / 2
        offsets = np.cumsum(ratio ** np.arange(before // 2))
        if offsets.max(initial=0) > after // 2:
            high = ratio
        else:
            low = ratio
    known = np.concatenate([-offsets[::-1], [0], offsets])
    wanted = np.arange(after) - after // 2
    return np.stack([np.interp(wanted, known, unit) for unit in np.eye(before)], axis=1)
