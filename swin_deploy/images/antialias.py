"""Pillow's resize of 8-bit colour pictures, to the same pixels, in a kernel that is several times as fast."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from swin_deploy.images.array_image import ArrayImage
from swin_deploy.kernels import resampling_kernel
from swin_deploy.support.arrays import Array, Size

# How many source pixels each filter reaches to either side, where it does not shrink.
_RADII = {Image.Resampling.BILINEAR: 1.0, Image.Resampling.BICUBIC: 2.0}
_FRACTION_BITS = 22
# The kernel takes this many rows together, of four bytes a pixel.
_ROWS = 8
# Pillow gives its pixels only as a copy. A strip of this many pixels is copied within the cache.
_STRIP_PIXELS = 2**17


def antialiased(image: Image.Image, size: Size, method: Image.Resampling) -> Array:
    """What `image.resize` gives, as [rows, columns, bands]."""
    height, width = size
    suits_kernel = image.mode == "RGB" and method in _RADII and image.size != (width, height)
    if not (suits_kernel and _rows_come_first(image, size) and resampling_kernel()):
        return np.atleast_3d(np.asarray(image.resize((width, height), method)))

    across = _weights(image.width, width, method)
    turned = _room_for(width, image.height)
    for top, pixels in _strips(image):
        across.apply(pixels, turned[:, top:])
    result = _room_for(height, width)
    _weights(image.height, height, method).apply(turned[:, : image.height], result)
    return result[:, :width, :3]


def _strips(image: Image.Image) -> Iterator[tuple[int, Array]]:
    """The first row of each, and its pixels as [rows, columns, 4]."""
    if isinstance(image, ArrayImage) and (whole := image.pixels()) is not None:
        yield 0, whole
        return
    strip = Image.new("RGB", (image.width, _ROWS * max(_STRIP_PIXELS // (_ROWS * image.width), 1)))
    for top in range(0, image.height, strip.height):
        strip.paste(image, (0, -top))
        pixels = np.frombuffer(strip.tobytes("raw", "RGBX"), np.uint8).reshape(strip.height, strip.width, 4)
        yield top, pixels[: image.height - top]


def _rows_come_first(image: Image.Image, size: Size) -> bool:
    """Pixels are rounded between the two passes, and some releases of Pillow turn their order round for tall images."""
    lost_rows = image.height - size[0]
    lost_columns = image.width - size[1]
    return lost_rows <= 0 or (lost_rows < 2 * lost_columns and image.height <= 100 * image.width)


def _room_for(rows: int, columns: int) -> Array:
    return np.empty((rows, _ROWS * math.ceil(columns / _ROWS), 4), np.uint8)


@dataclass(frozen=True)
class _Weights:
    """How one axis is resampled. The kernel reads the source in pairs of pixels.

    starts: the first pair that each output reads.
    halves: int16 of [outputs, pairs, the low and the high half of a weight, the pair's two pixels].
    """

    starts: Array
    halves: Array

    def apply(self, source: Array, target: Array) -> None:
        """Resample each row of `source` into a column of `target`."""
        kernel = resampling_kernel()
        assert kernel
        rows = (source.ctypes.data, source.strides[0], *source.shape[:2])
        weights = (self.starts.ctypes.data, self.halves.ctypes.data, *self.halves.shape[:2])
        if not kernel(*rows, *weights, target.ctypes.data, target.strides[0]):
            raise MemoryError


@functools.lru_cache(maxsize=32)
def _weights(length: int, outputs: int, method: Image.Resampling) -> _Weights:
    """Each step rounds as Pillow's does, down to the order of the sum."""
    scale = length / outputs
    stretch = max(scale, 1.0)
    radius = _RADII[method] * stretch
    centres = (np.arange(outputs)[:, None] + 0.5) * scale
    firsts = (centres - radius + 0.5).astype(np.int32).clip(0, length)
    ends = (centres + radius + 0.5).astype(np.int32).clip(0, length)

    pairs = int(((ends + 1) // 2 - firsts // 2).max())
    starts = np.minimum(firsts // 2, (length + 1) // 2 - pairs)
    places = 2 * starts + np.arange(2 * pairs)
    weights = _filter(np.abs((places - centres + 0.5) * (1 / stretch)), method)
    weights[(places < firsts) | (places >= ends)] = 0
    weights /= weights.cumsum(axis=1)[:, -1:]

    whole = (weights * 2**_FRACTION_BITS + np.copysign(0.5, weights)).astype(np.int32).reshape(outputs, pairs, 2)
    low = whole.astype(np.int16)
    high = ((whole - low) >> 16).astype(np.int16)
    return _Weights(starts, np.stack([low, high], axis=2))


def _filter(distance: Array, method: Image.Resampling) -> Array:
    """A triangle, or Keys' cubic with a = -0.5."""
    if method == Image.Resampling.BILINEAR:
        return np.maximum(1 - distance, 0)
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = -0.5 * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))
