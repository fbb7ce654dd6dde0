"""Resizing and normalising, as each library does it. Pixels are [height, width, channels] on a scale of 0 to 255."""

from __future__ import annotations

import math

import numpy as np
from PIL import Image

from swin_deploy.bundle.preprocessing import Padding, Preprocessing
from swin_deploy.bundle.signature import Signature
from swin_deploy.errors import InputError
from swin_deploy.images import scaling
from swin_deploy.images.antialias import antialiased
from swin_deploy.images.decode import white_level
from swin_deploy.images.placement import Placement
from swin_deploy.images.resample import resized
from swin_deploy.support.arrays import Array, Size

_MAX_RESIZED_PIXELS = 2**27
_MAX_PADDED_PIXELS = 2**29
_PIXELS_AT_ONCE = 2**22


def size_of(image: Image.Image | Array) -> Size:
    """An array of four axes or more is a volume, or a stack of pictures."""
    if isinstance(image, Image.Image):
        return image.height, image.width
    return image.shape[: max(image.ndim - 1, 2)]


def prepare(image: Image.Image | Array, signature: Signature, settings: Preprocessing) -> Array:
    """An image as float32 pixels of a size that the graph takes."""
    return place(image, signature, settings)[0].astype(np.float32, copy=False)


def place(image: Image.Image | Array, signature: Signature, settings: Preprocessing) -> tuple[Array, Placement]:
    """As `prepare`, with where the image lies in those pixels. They are still bytes if no step needed floats."""
    if not signature.sizes:
        return _placed(image, signature.size, settings)
    placement = scaling.in_range(size_of(image), signature.sizes, settings)
    return _laid_out(_scaled(image, placement.scaled, settings), placement, settings), placement


def resize(image: Image.Image | Array, size: Size, settings: Preprocessing) -> Array:
    """Bring an image to the input size, as float32 pixels. More than 8 bits are scaled to 255 without rounding."""
    return _placed(image, size, settings)[0].astype(np.float32, copy=False)


def _placed(image: Image.Image | Array, size: Size, settings: Preprocessing) -> tuple[Array, Placement]:
    height, width = size_of(image)
    if settings.turn and (height - width) * (size[0] - size[1]) < 0:
        image = np.rot90(np.atleast_3d(np.asarray(image)), 3)
    placement = scaling.at_size(size_of(image), size, settings)
    if settings.resize == "square":
        return _squared(image, size, settings), placement
    if settings.resize == "thumbnail":  # Donut resamples twice, and the second time starts from rounded pixels.
        pixels = _scaled(image, scaling.by_shorter_side(placement.image, min(size)), settings)
        pixels = _resampled(pixels, placement.scaled, settings)
    else:
        pixels = _scaled(image, placement.scaled, settings)
    return _laid_out(pixels, placement, settings), placement


def _squared(image: Image.Image | Array, size: Size, settings: Preprocessing) -> Array:
    """Padding comes first, so the filter blends it with the image. One axis at a time, the square is never held."""
    pixels = np.atleast_3d(np.asarray(image))
    height, width = size_of(pixels)
    side = max(height, width)
    if height * side > _MAX_PADDED_PIXELS or side * size[1] > _MAX_RESIZED_PIXELS:
        raise InputError(f"An image of {width}x{height} is too long to pad to a square. Remove it.")

    def centred(part: Array, axis: int) -> Array:
        shape = (side, part.shape[1]) if axis == 0 else (len(part), side)
        result = np.full((*shape, part.shape[2]), fill_colour(settings), part.dtype)
        start = (side - part.shape[axis]) // 2
        result.swapaxes(0, axis)[start : start + part.shape[axis]] = part.swapaxes(0, axis)
        return result

    rows = max(_PIXELS_AT_ONCE // side, 1)
    strips = (on_scale_of_255(pixels[top : top + rows], settings) for top in range(0, height, rows))
    narrow = np.concatenate([_resampled(centred(strip, 1), (len(strip), size[1]), settings) for strip in strips])
    return _resampled(centred(narrow, 0), size, settings)


def on_scale_of_255(image: Image.Image | Array, settings: Preprocessing) -> Array:
    """[rows, columns, channels] of bytes or, if the image has more than 8 bits, of floats."""
    pixels = np.atleast_3d(np.asarray(image))
    if pixels.dtype == np.uint8:
        return pixels
    return np.multiply(pixels, 255 / white_level(pixels, settings.full_scale, "An image"), dtype=np.float32)


def _scaled(image: Image.Image | Array, size: Size, settings: Preprocessing) -> Array:
    # Each band of more than 8 bits takes as much memory as a whole pixel does in Pillow.
    bands = image.shape[2] if isinstance(image, np.ndarray) and image.dtype != np.uint8 else 1
    if math.prod(size) * min(bands, 4) > _MAX_RESIZED_PIXELS:
        height, width = size_of(image)
        raise InputError(f"An image of {width}x{height} is too narrow to crop. Remove it.")
    if isinstance(image, Image.Image) and image.mode in ("L", "RGB") and settings.antialias:
        return antialiased(image, size, _method(settings))
    if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,) and settings.antialias:
        return _resampled(image, size, settings)
    pixels = np.atleast_3d(np.asarray(image))
    planes = np.split(pixels, pixels.shape[2], axis=2)  # Only one at a time is held as floats at the image's size.
    return np.concatenate([_resampled(on_scale_of_255(plane, settings), size, settings) for plane in planes], axis=2)


def _resampled(pixels: Array, size: Size, settings: Preprocessing) -> Array:
    if size_of(pixels) == size:
        return pixels
    bands = pixels.transpose(2, 0, 1)
    if not settings.antialias:
        return resized(bands, size).transpose(1, 2, 0)
    if pixels.dtype == np.uint8 and len(bands) == 3:
        return antialiased(Image.fromarray(pixels), size, _method(settings))
    # Band by band, or Pillow would weight the colours by the fourth channel.
    images = (
        Image.fromarray(np.ascontiguousarray(band)).resize((size[1], size[0]), _method(settings)) for band in bands
    )
    return np.stack([np.asarray(band) for band in images], axis=-1)


def _method(settings: Preprocessing) -> Image.Resampling:
    return Image.Resampling[settings.interpolation.upper()]


def _laid_out(pixels: Array, placement: Placement, settings: Preprocessing) -> Array:
    """The scaled image on its canvas, cropped and padded."""
    seen = placement.within_canvas
    top, left = (max(-offset, 0) for offset in placement.offset)
    pixels = unlike_padding(pixels[top : top + seen.image[0], left : left + seen.image[1]], settings)
    if seen.image == placement.canvas:
        return pixels
    if settings.keeps_every_pixel or settings.padding:
        return padded(pixels, placement.canvas, settings)
    canvas = np.full((*placement.canvas, pixels.shape[2]), fill_colour(settings), np.float32)
    top, left = seen.offset
    canvas[top : top + seen.image[0], left : left + seen.image[1]] = pixels
    return canvas


def unlike_padding(pixels: Array, settings: Preprocessing) -> Array:
    """A graph that masks padding knows it by its colour, so an image's last pixel is moved one level from that."""
    if not settings.masks_padding:
        return pixels
    fill = fill_colour(settings)
    if np.abs(pixels[-1, -1] - fill).max() > 0.75:
        return pixels
    pixels = pixels.copy()
    pixels[-1, -1, 0] = np.rint(fill[0]) + (1 if fill[0] < 128 else -1)
    return pixels


def padded(pixels: Array, size: Size, settings: Preprocessing) -> Array:
    """Pad the end of each axis to this size: as the model's own code does, or else with the image's mirror image."""
    way = padding_of(settings)
    if way == "mean" or way == "black":
        canvas = np.zeros((*size, pixels.shape[-1]), np.float32)
        if way == "mean":
            canvas += 255 * np.array(settings.mean, np.float32)
        canvas[tuple(map(slice, pixels.shape))] = pixels
        return canvas
    return np.pad(pixels, [*((0, side - own) for side, own in zip(size, pixels.shape[:-1], strict=True)), (0, 0)], way)


def padding_of(settings: Preprocessing) -> Padding:
    return settings.padding or ("symmetric" if settings.resize == "mirror" else "reflect")


def fill_colour(settings: Preprocessing) -> Array:
    if settings.resize == "thumbnail" and not settings.fill:
        return np.zeros(1)
    if settings.resize in ("thumbnail", "border", "square"):  # Their libraries pad images of bytes.
        return np.rint(255 * np.array(settings.fill or settings.mean))
    return 255 * np.array(settings.fill or settings.mean, np.float32)


def normalise(pixels: Array, settings: Preprocessing) -> Array:
    """A batch of pixels as the float32 NCHW tensor that the eager model takes."""
    order = settings.channel_order
    pixels = pixels[..., order]
    mean, std = (255 * np.array(part[order], np.float32) for part in (settings.mean, settings.std))
    axis = pixels.ndim - 3 if settings.stacked else 1
    planes = np.array(np.moveaxis(pixels, -1, axis), np.float32, order="C")  # NumPy is slow along a short last axis.
    by_channel = (-1,) + (1,) * (planes.ndim - 1 - axis)
    planes -= mean.reshape(by_channel)
    planes /= std.reshape(by_channel)
    return planes
