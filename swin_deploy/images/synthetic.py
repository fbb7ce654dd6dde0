"""Seeded synthetic images, for when the user gives no photographs."""

from __future__ import annotations

import functools
import math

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
    for radius in np.sort(radii)[::-1]:
        centre = [random.uniform(0, side) for side in size]
        box = tuple(
            slice(max(int(at - radius), 0), min(int(at + radius) + 1, side))
            for at, side in zip(centre, size, strict=True)
        )
        gaps = [(places - at) / radius for places, at in zip(np.ogrid[box], centre, strict=True)]
        colour = random.normal(120, 50) + random.normal(0, 25, channels)
        shade = np.asarray(sum(random.normal(0, 20) * gap for gap in gaps))
        inside = sum(gap**2 for gap in gaps) <= 1
        image[box][inside] = colour + shade[inside][:, None]
    return (image + random.normal(0, 3, (*size, 1))).clip(0, 255).astype(np.uint8)


_draw_cached = functools.lru_cache(256)(_draw)
