"""Each source's evaluation preprocessing. Pixels are [height, width, channels] on a scale of 0 to 255."""

from __future__ import annotations

import math

import numpy as np
from PIL import Image

from swin_deploy.errors import InputError
from swin_deploy.values.spec import Array, Preprocessing, Size

_MAX_RESIZED_PIXELS = 2**27


def resize(image: Image.Image, size: Size, settings: Preprocessing) -> Array:
    """Bring an image to the input size, as float32 pixels."""
    height, width = size

    def scaled(columns: int, rows: int) -> Array:
        if columns * rows > _MAX_RESIZED_PIXELS:
            raise InputError(f"An image of {image.width}x{image.height} is too narrow to crop. Remove it.")
        # Band by band, or Pillow would weight the colours by the fourth channel.
        method = Image.Resampling[settings.interpolation.upper()]
        return np.stack([np.asarray(band.resize((columns, rows), method)) for band in image.split()], axis=-1)

    if settings.resize == "squash":
        return scaled(width, height).astype(np.float32)
    if settings.resize == "fit":
        factor = min(height / image.height, width / image.width)
        pixels = scaled(*(max(int(side * factor + 0.5), 1) for side in image.size))
        canvas = np.full((height, width, pixels.shape[2]), 255 * np.array(settings.mean, np.float32))
        canvas[: len(pixels), : pixels.shape[1]] = pixels
        return canvas
    rows, columns = (math.floor(side / settings.crop_fraction + 1e-6) for side in size)
    if rows * image.width >= columns * image.height:
        columns = rows * image.width // image.height
    else:
        rows = columns * image.height // image.width
    halve = round if settings.crop_offset == "round" else math.floor
    top, left = halve((rows - height) / 2), halve((columns - width) / 2)
    return scaled(columns, rows)[top : top + height, left : left + width].astype(np.float32)


def normalise(pixels: Array, settings: Preprocessing) -> Array:
    """A batch of pixels as the float32 NCHW tensor that the eager model takes."""
    mean, std = (255 * np.array(part, np.float32) for part in (settings.mean, settings.std))
    return np.ascontiguousarray(((pixels - mean) / std).transpose(0, 3, 1, 2), np.float32)
