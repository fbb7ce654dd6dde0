"""Seeded synthetic images, for when the user gives no photographs."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from swin_deploy.support.arrays import Array, Size

_LEAVES = 400
# Each check of the parity gate asks for the same few images, so those with up to this many values are cached.
_MAX_CACHED_VALUES = 2**18


def dead_leaves(seed: int, size: Size, channels: int) -> Array:
    """Overlapping shaded discs with light grain, as uint8 pixels. In a volume they are balls.

    Their edges and sizes are distributed much like a photograph's, so activations stay in a natural range,
    and no two windows look alike, so a wrong shift or partition changes the output.
    """
    if math.prod(size) * channels > _MAX_CACHED_VALUES:
        return _draw(seed, size, channels)
    return _draw_cached(seed, tuple(size), channels).copy()


def extreme_images(size: Size, channels: int) -> list[Array]:
    """An almost black image, an almost white one, and one of black and white alone.

    The first two keep a faint texture, as many models divide zero by zero on a flat image.
    """
    pixels = dead_leaves(0, size, channels)
    dark = pixels // 48
    return [dark, 255 - dark, np.where(pixels > np.median(pixels), 255, 0).astype(np.uint8)]


def _draw(seed: int, size: Size, channels: int) -> Array:
    random = np.random.RandomState(seed)
    image = np.full((*size, channels), 128, np.float32)
    radii = max(size) * 0.02 / np.sqrt(random.uniform(0.002, 1, _LEAVES)) + 1
    axes = np.indices(size, sparse=True)
    for radius in np.sort(radii)[::-1].tolist():
        centre = (random.random_sample(len(size)) * size).tolist()
        box = tuple(slice(max(int(at - radius), 0), int(at + radius) + 1) for at in centre)
        colour = random.normal(120, 50) + random.normal(0, 25, channels)
        shade: Any = 0
        distance: Any = 0
        for axis, places in enumerate(axes):
            gap = (places[(slice(None),) * axis + (box[axis],)] - centre[axis]) / radius
            shade = shade + random.normal(0, 20) * gap
            distance = distance + gap * gap
        np.copyto(image[box], colour + shade[..., None], where=distance[..., None] <= 1)
    return (image + random.normal(0, 3, (*size, 1))).clip(0, 255).astype(np.uint8)


_draw_cached = functools.lru_cache(256)(_draw)
