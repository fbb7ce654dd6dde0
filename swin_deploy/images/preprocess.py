"""Resizing and normalising, as each library does it. Pixels are [height, width, channels] on a scale of 0 to 255."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from PIL import Image

from swin_deploy.errors import InputError
from swin_deploy.images.decode import white_level
from swin_deploy.values.signature import Signature
from swin_deploy.values.sizes import SizeRange
from swin_deploy.values.spec import Array, Preprocessing, Size

_MAX_RESIZED_PIXELS = 2**27


def prepare(image: Image.Image | Array, signature: Signature, settings: Preprocessing) -> Array:
    """An image as float32 pixels of a size that the graph takes."""
    if not signature.sizes:
        return resize(image, signature.size, settings)
    original = (image.height, image.width) if isinstance(image, Image.Image) else (image.shape[0], image.shape[1])
    size = _scaled_into_range(_processor_size(original, settings), signature.sizes)
    pixels = resize(image, size, replace(settings, resize="squash"))
    # An image that is too long for the range is padded, never stretched.
    height, width = map(max, size, signature.sizes.min)
    canvas = np.full((height, width, pixels.shape[2]), 255 * np.array(settings.mean, np.float32))
    canvas[: size[0], : size[1]] = pixels
    return canvas


def _processor_size(size: Size, settings: Preprocessing) -> Size:
    """The size that a transformers image processor would resize to, with the same rounding."""
    short, long = sorted(size)
    exact = float(settings.shortest_edge or short)
    if settings.longest_edge and long / short * exact > settings.longest_edge:
        exact = settings.longest_edge * short / long
    if round(exact) != short:
        long = int(exact * long / short)
        short = max(round(exact), 1)
    height, width = (short, long) if size[0] <= size[1] else (long, short)
    step = settings.size_divisor or 1
    return math.ceil(height / step) * step, math.ceil(width / step) * step


def _scaled_into_range(size: Size, sizes: SizeRange) -> Size:
    """Scale a size as little as possible, keeping its aspect ratio. If MIN and MAX conflict, MAX wins."""
    to_reach_min = max(sizes.min[0] / size[0], sizes.min[1] / size[1])
    to_reach_max = min(sizes.max[0] / size[0], sizes.max[1] / size[1])
    factor = min(max(to_reach_min, 1), to_reach_max)
    return max(round(size[0] * factor), 1), max(round(size[1] * factor), 1)


def resize(image: Image.Image | Array, size: Size, settings: Preprocessing) -> Array:
    """Bring an image to the input size, as float32 pixels. More than 8 bits are scaled to 255 without rounding."""
    height, width = size
    if isinstance(image, Image.Image):
        bands = list(image.split())
    else:
        if image.dtype != np.uint8:
            image = image.astype(np.float32) * np.float32(255 / white_level(image, settings.full_scale, "An image"))
        bands = [Image.fromarray(np.ascontiguousarray(band)) for band in image.transpose(2, 0, 1)]
    image_width, image_height = bands[0].size

    def scaled(columns: int, rows: int) -> Array:
        if columns * rows > _MAX_RESIZED_PIXELS:
            raise InputError(f"An image of {image_width}x{image_height} is too narrow to crop. Remove it.")
        # Band by band, or Pillow would weight the colours by the fourth channel.
        method = Image.Resampling[settings.interpolation.upper()]
        return np.stack([np.asarray(band.resize((max(columns, 1), max(rows, 1)), method)) for band in bands], axis=-1)

    def padded(pixels: Array, fill: Array, share: float) -> Array:
        """Pad to at least the input size. `share` is the part of the padding that goes above and to the left."""
        canvas = np.full((max(height, len(pixels)), max(width, pixels.shape[1]), len(bands)), fill, np.float32)
        top = int(share * (canvas.shape[0] - pixels.shape[0]))
        left = int(share * (canvas.shape[1] - pixels.shape[1]))
        canvas[top : top + len(pixels), left : left + pixels.shape[1]] = pixels
        return canvas

    if settings.resize == "squash":
        return scaled(width, height).astype(np.float32)
    if settings.resize == "fit":
        factor = min(height / image_height, width / image_width)
        pixels = scaled(int(image_width * factor + 0.5), int(image_height * factor + 0.5))
        return padded(pixels, 255 * np.array(settings.mean, np.float32), 0)
    # The other methods resize to a frame of this size, and then crop its centre.
    rows = math.floor(height / settings.crop_fraction + 1e-6)
    columns = math.floor(width / (settings.width_fraction or settings.crop_fraction) + 1e-6)
    if settings.resize == "border":
        ratio = max(image_height / rows, image_width / columns)
        pixels = scaled(round(image_width / ratio), round(image_height / ratio))
        pixels = padded(pixels, np.rint(255 * np.array(settings.mean)), 0.5)
    elif settings.resize == "squash-crop":
        pixels = scaled(columns, rows)
    elif rows * image_width >= columns * image_height:
        pixels = scaled(rows * image_width // image_height, rows)
    else:
        pixels = scaled(columns, columns * image_height // image_width)
    to_integer = round if settings.crop_offset == "round" else math.floor
    top = to_integer((pixels.shape[0] - height) / 2)
    left = to_integer((pixels.shape[1] - width) / 2)
    return pixels[top : top + height, left : left + width].astype(np.float32)


def normalise(pixels: Array, settings: Preprocessing) -> Array:
    """A batch of pixels as the float32 NCHW tensor that the eager model takes."""
    mean, std = (255 * np.array(part, np.float32) for part in (settings.mean, settings.std))
    planes = np.array(pixels.transpose(0, 3, 1, 2), np.float32, order="C")  # NumPy is slow along a short last axis.
    planes -= mean.reshape(-1, 1, 1)
    planes /= std.reshape(-1, 1, 1)
    return planes
