"""Seeded synthetic images, for when the user gives no photographs."""

from __future__ import annotations

import functools

import numpy as np

from swin_deploy.values.spec import Array, Size

_LEAVES = 400
# Each check of the parity gate asks for the same few images, so those with up to this many values are cached.
_MAX_CACHED_VALUES = 2**18


def dead_leaves(seed: int, size: Size, channels: int) -> Array:
    """Overlapping shaded discs with light grain, as uint8 pixels.

    Their edges and sizes are distributed much like a photograph's, so activations stay in a natural range,
    and no two windows look alike, so a wrong shift or partition changes the output.
    """
    if size[0] * size[1] * channels > _MAX_CACHED_VALUES:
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
    height, width = size
    image = np.full((height, width, channels), 128, np.float32)
    radii = max(size) * 0.02 / np.sqrt(random.uniform(0.002, 1, _LEAVES)) + 1
    for radius in np.sort(radii)[::-1]:
        y, x = random.uniform(0, height), random.uniform(0, width)
        top, left = max(int(y - radius), 0), max(int(x - radius), 0)
        patch = image[top : int(y + radius) + 1, left : int(x + radius) + 1]
        dy = (np.arange(top, top + patch.shape[0])[:, None] - y) / radius
        dx = (np.arange(left, left + patch.shape[1])[None, :] - x) / radius
        colour = random.normal(120, 50) + random.normal(0, 25, channels)
        shade = random.normal(0, 20) * dy + random.normal(0, 20) * dx
        inside = dy**2 + dx**2 <= 1
        patch[inside] = colour + shade[inside][:, None]
    return (image + random.normal(0, 3, (height, width, 1))).clip(0, 255).astype(np.uint8)


_draw_cached = functools.lru_cache(256)(_draw)
