"""Reads TIFF files.

tifffile parses every file and finds its image. It also decodes the pixels, except in the ordinary layouts, which go to
Pillow: Pillow converts palettes and colour spaces, and needs no further package for LZW or JPEG compression.
"""

from __future__ import annotations

from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps

from swin_deploy.errors import require
from swin_deploy.images.channels import match_array, match_image
from swin_deploy.images.limits import check_size, open_with_pillow
from swin_deploy.values.spec import Array

# The grey samples of more than 8 bits that Pillow returns unchanged, as (byte order, NumPy kind, bits).
_PILLOW_GREY = {("<", "u", 12), ("<", "u", 16), (">", "u", 16), ("<", "i", 16), ("<", "i", 32), ("<", "f", 32)}
# For each value of the Orientation tag: whether to swap rows and columns, and then which axes to flip.
_ORIENTATIONS: dict[int, tuple[bool, tuple[int, ...]]] = {
    2: (False, (1,)),
    3: (False, (0, 1)),
    4: (False, (0,)),
    5: (True, ()),
    6: (True, (1,)),
    7: (True, (0, 1)),
    8: (True, (0,)),
}


def read_tiff(file: IO[bytes], channels: int, name: object, keep_alpha: bool = False) -> Image.Image | Array:
    """The file's first image that is not marked as a thumbnail or a mask."""
    tifffile = require("tifffile", f"Reading {name}")
    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        if not tiff.series:
            raise ValueError("it holds no image")
        full_size = (series for series in tiff.series if not (series.keyframe.is_reduced or series.keyframe.is_mask))
        series = next(full_size, tiff.series[0])
        page = series.keyframe
        check_size(page.imagewidth, page.imagelength)
        if _suits_pillow(series, channels):
            with open_with_pillow(file, page.index) as image:
                return match_image(ImageOps.exif_transpose(image) or image, channels, name, keep_alpha)
        if page.compression not in tifffile.TIFF.DECOMPRESSORS:
            require("imagecodecs", f"The compression of {name}")
        return match_array(_decode(series, channels), channels, name, any(page.extrasamples), keep_alpha)


def _suits_pillow(series: Any, channels: int) -> bool:
    """Whether the image is a single page of an ordinary layout. Pillow would silently alter or drop the rest."""
    page = series.keyframe
    if series.size != page.size or page.is_subifd:
        return False
    colours = page.photometric.name
    sample = (page.parent.byteorder, page.dtype.kind, page.bitspersample)
    if page.dtype not in (np.bool_, np.uint8):
        return colours == "MINISBLACK" and page.samplesperpixel == 1 and sample in _PILLOW_GREY
    if colours not in ("MINISBLACK", "RGB"):
        return True
    extra_bands = page.samplesperpixel - (3 if colours == "RGB" else 1)
    if extra_bands != 1:
        return extra_bands == 0
    if page.extrasamples == (1,):  # Pillow divides premultiplied alpha out, and a four-band model wants stored values.
        return colours == "RGB" and channels != 4
    return page.extrasamples == (2,) or (colours == "RGB" and not page.extrasamples)


def _decode(series: Any, channels: int) -> Array:
    """Upright pixels as [rows, columns, bands], with 0 for black."""
    page = series.keyframe
    zero_is_white = page.photometric.name == "MINISWHITE" and page.dtype.kind == "u"
    if page.photometric.name not in ("MINISBLACK", "RGB") and not zero_is_white:
        raise ValueError(f"{page.photometric.name} colours are supported only in a single page of 8 bits")
    pixels = _bands_last(series, channels)
    if zero_is_white:
        pixels = (2**page.bitspersample - 1) - pixels
    swap, flipped_axes = _ORIENTATIONS.get(page.tags.valueof("Orientation", 1), (False, ()))
    if swap:
        pixels = pixels.swapaxes(0, 1)
    return np.flip(pixels, flipped_axes)


def _bands_last(series: Any, channels: int) -> Array:
    """The bands may be the samples of one page, or one page each."""
    page = series.keyframe
    one_sample = page.samplesperpixel == 1
    ends_in_channels = channels > 1 and series.shape[2:] == (channels,) and series.shape[0] != channels
    if series.kind == "shaped" and one_sample and ends_in_channels:
        # Unless told that the last axis is bands, tifffile writes [rows, columns, bands] as one page for each row.
        check_size(series.shape[1], series.shape[0])
        return series.asarray()

    long_axes = [length for length in series.shape if length > 1]
    if len(long_axes) > 3 or series.size > page.imagewidth * page.imagelength * max(channels, 4):
        raise ValueError(f"it has the shape {series.shape}, and the model takes one image of {channels} channels")
    pixels = np.moveaxis(series.asarray(), [series.axes.index("Y"), series.axes.index("X")], [0, 1])
    pixels = pixels.reshape(*pixels.shape[:2], -1)
    allowed_bands = (1, channels) if one_sample else (page.samplesperpixel,)
    if pixels.shape[2] not in allowed_bands:
        raise ValueError(f"it has {len(series.pages)} pages, and the model takes one image of {channels} channels")
    return pixels
