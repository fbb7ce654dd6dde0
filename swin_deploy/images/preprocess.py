"""Each source's evaluation preprocessing. Pixels are [height, width, channels] on a scale of 0 to 255."""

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
    own = (image.height, image.width) if isinstance(image, Image.Image) else (image.shape[0], image.shape[1])
    size = _in_range(_as_the_processor(own, settings), signature.sizes)
    pixels = resize(image, size, replace(settings, resize="squash"))
    # An image that is too long for the range is padded, never stretched.
    height, width = map(max, size, signature.sizes.min)
    canvas = np.full((height, width, pixels.shape[2]), 255 * np.array(settings.mean, np.float32))
    canvas[: size[0], : size[1]] = pixels
    return canvas


def _as_the_processor(size: Size, settings: Preprocessing) -> Size:
    """The arithmetic, and so the rounding, is that of transformers."""
    short, long = sorted(size)
    exact = float(settings.shortest_edge or short)
    if settings.longest_edge and long / short * exact > settings.longest_edge:
        exact = settings.longest_edge * short / long
    if round(exact) != short:
        short, long = max(round(exact), 1), int(exact * long / short)
    height, width = (short, long) if size[0] <= size[1] else (long, short)
    step = settings.size_divisor or 1
    return -(-height // step) * step, -(-width // step) * step


def _in_range(size: Size, sizes: SizeRange) -> Size:
    enough, most = (
        extreme(bound[axis] / size[axis] for axis in (0, 1)) for extreme, bound in ((max, sizes.min), (min, sizes.max))
    )
    factor = min(max(enough, 1), most)
    return max(round(size[0] * factor), 1), max(round(size[1] * factor), 1)


def resize(image: Image.Image | Array, size: Size, settings: Preprocessing) -> Array:
    """Bring an image to the input size, as float32 pixels. Deep ones are scaled to 255, and never rounded."""
    height, width = size
    if isinstance(image, Image.Image):
        bands = list(image.split())
    else:
        if image.dtype != np.uint8:
            image = image.astype(np.float32) * np.float32(255 / white_level(image, settings.full_scale, "An image"))
        bands = [Image.fromarray(np.ascontiguousarray(band)) for band in image.transpose(2, 0, 1)]
    own_columns, own_rows = bands[0].size

    def scaled(columns: int, rows: int) -> Array:
        if columns * rows > _MAX_RESIZED_PIXELS:
            raise InputError(f"An image of {own_columns}x{own_rows} is too narrow to crop. Remove it.")
        # Band by band, or Pillow would weight the colours by the fourth channel.
        method = Image.Resampling[settings.interpolation.upper()]
        return np.stack([np.asarray(band.resize((max(columns, 1), max(rows, 1)), method)) for band in bands], axis=-1)

    def padded(pixels: Array, fill: Array, share: float) -> Array:
        """At least the input size, with this share of the padding before the image."""
        canvas = np.full((max(height, len(pixels)), max(width, pixels.shape[1]), len(bands)), fill, np.float32)
        top, left = (int(share * (outer - inner)) for outer, inner in zip(canvas.shape[:2], pixels.shape, strict=False))
        canvas[top : top + len(pixels), left : left + pixels.shape[1]] = pixels
        return canvas

    if settings.resize == "squash":
        return scaled(width, height).astype(np.float32)
    if settings.resize == "fit":
        factor = min(height / own_rows, width / own_columns)
        pixels = scaled(int(own_columns * factor + 0.5), int(own_rows * factor + 0.5))
        return padded(pixels, 255 * np.array(settings.mean, np.float32), 0)
    rows = math.floor(height / settings.crop_fraction + 1e-6)
    columns = math.floor(width / (settings.width_fraction or settings.crop_fraction) + 1e-6)
    if settings.resize == "border":
        ratio = max(own_rows / rows, own_columns / columns)
        pixels = scaled(round(own_columns / ratio), round(own_rows / ratio))
        pixels = padded(pixels, np.rint(255 * np.array(settings.mean)), 0.5)
    elif settings.resize == "squash-crop":
        pixels = scaled(columns, rows)
    elif rows * own_columns >= columns * own_rows:
        pixels = scaled(rows * own_columns // own_rows, rows)
    else:
        pixels = scaled(columns, columns * own_rows // own_columns)
    halve = round if settings.crop_offset == "round" else math.floor
    top, left = halve((len(pixels) - height) / 2), halve((pixels.shape[1] - width) / 2)
    return pixels[top : top + height, left : left + width].astype(np.float32)


def normalise(pixels: Array, settings: Preprocessing) -> Array:
    """A batch of pixels as the float32 NCHW tensor that the eager model takes."""
    mean, std = (255 * np.array(part, np.float32) for part in (settings.mean, settings.std))
    planes = np.array(pixels.transpose(0, 3, 1, 2), np.float32, order="C")  # NumPy is slow along a short last axis.
    planes -= mean.reshape(-1, 1, 1)
    planes /= std.reshape(-1, 1, 1)
    return planes
