"""Reads TIFF files.

tifffile parses every file and finds its image. It also decodes the pixels, except in the ordinary layouts, which go to
Pillow: Pillow converts palettes and colour spaces, and needs no further package for LZW or JPEG compression.
Where rasterio is installed, it decodes maps, and any compression that tifffile lacks.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps

from swin_deploy.errors import require
from swin_deploy.images.header import Header, Opened
from swin_deploy.images.hidden import no_data_of
from swin_deploy.images.limits import open_with_pillow
from swin_deploy.images.notices import NOTICE_TAGS, Notices
from swin_deploy.images.orientation import upright
from swin_deploy.images.position import Position
from swin_deploy.images.windows import Page, has_rasterio, open_windows
from swin_deploy.support.arrays import Array

NO_DATA_TAG = 42113
PROFILE_TAG = 34675
WHITE_TAG = 281
# The grey samples of more than 8 bits that Pillow returns unchanged, as (byte order, NumPy kind, bits).
_PILLOW_GREY = {("<", "u", 12), ("<", "u", 16), (">", "u", 16), ("<", "i", 16), ("<", "i", 32), ("<", "f", 32)}
_PREMULTIPLIED = (1,)
_ALPHA = (2,)


@contextmanager
def open_tiff(file: IO[bytes], channels: int, name: object, mask_file: IO[bytes] | None = None) -> Iterator[Opened]:
    """`mask_file` is GDAL's .msk, which marks the pixels that have data unless the image has a mask of its own."""
    tifffile = require("tifffile", f"Reading {name}")
    file.seek(0)
    with ExitStack() as stack:
        tiff = stack.enter_context(tifffile.TiffFile(file))
        series = _only_image(tiff, channels)
        page = series.keyframe
        header = _header(series, channels)
        pages = [Page(file, page.index)]
        if mask := _own_mask(tiff, page):
            pages.append(Page(file, mask.index))
        elif mask_file:
            mask = stack.enter_context(tifffile.TiffFile(mask_file)).pages[0]
            pages.append(Page(mask_file))
        if mask:
            if (mask.imagelength, mask.imagewidth) != header.size:
                raise ValueError("the .msk file beside it has another size")
            header = replace(header, read_mask=partial(_read_mask, mask, header.orientation))
        if _suits_rasterio(series) and header.orientation == 1:
            header = replace(header, pages=tuple(pages))

        def decode() -> Image.Image | Array:
            suits_pillow = _suits_pillow(series, channels)
            lacks_codec = not suits_pillow and page.compression not in tifffile.TIFF.DECOMPRESSORS
            wants_rasterio = header.pages and (header.position or lacks_codec)
            needs_rasterio = header.position and lacks_codec  # Any other image is pointed to imagecodecs.
            if wants_rasterio and (needs_rasterio or has_rasterio()):
                with open_windows(header.pages[0]) as windows:
                    return windows.whole()
            if suits_pillow:
                with open_with_pillow(file, page.index) as image:
                    image.load()
                    ImageOps.exif_transpose(image, in_place=True)
                    is_signed = series.dtype.kind == "i"  # Pillow widens such samples to 32 bits.
                    return np.asarray(image, series.dtype)[..., None] if is_signed else image
            if lacks_codec:
                require("imagecodecs", f"The compression of {name}")
            return _decode(series, channels)

        yield header, decode


def _own_mask(tiff: Any, page: Any) -> Any:
    masks = (series.keyframe for series in tiff.series if series.keyframe.is_mask and series.keyframe is not page)
    return next((mask for mask in masks if mask.shaped[2:4] == page.shaped[2:4]), None)


def _read_mask(page: Any, orientation: int) -> Array:
    """A mask may have a plane for each band."""
    return upright(page.asarray().reshape(page.shaped).any(axis=(0, 1, 4)), orientation)


def _only_image(tiff: Any, channels: int) -> Any:
    """The file's one image, as a series of pages. Thumbnails, a pyramid's levels and masks do not count."""
    if not tiff.series:
        raise ValueError("it holds no image")
    unmarked = [series for series in tiff.series if not (series.keyframe.is_reduced or series.keyframe.is_mask)]
    first, *others = unmarked or tiff.series[:1]
    pages = [len(series.pages) for series in others if not _is_thumbnail(series.keyframe, first.keyframe)]
    own = first.size // first.keyframe.size * first.keyframe.imagedepth  # One page may be a stack of slices.
    if pages or not (own == 1 or _has_pages_as_rows(first, channels) or _has_bands(first, channels)):
        raise ValueError(
            f"it has {own + sum(pages)} pages, and the model takes one image; "
            "save each page as a file, or the bands of one image as the samples of one page"
        )
    return first


def _is_thumbnail(page: Any, of: Any) -> bool:
    """One that is not marked has the image's proportions, to within a pixel, at half its size or less."""
    short, long = sorted([(of.imagelength, page.imagelength), (of.imagewidth, page.imagewidth)])
    return bool(long[1] <= math.ceil(long[0] / 2) and abs(short[1] - short[0] * long[1] / long[0]) <= 1)


def _has_pages_as_rows(series: Any, channels: int) -> bool:
    """Unless told that the last axis is bands, tifffile writes [rows, columns, bands] as one page for each row."""
    ends_in_channels = channels > 1 and series.shape[2:] == (channels,) and series.shape[0] != channels
    return bool(series.kind == "shaped" and series.keyframe.samplesperpixel == 1 and ends_in_channels)


def _has_bands(series: Any, channels: int) -> bool:
    """Whether the file states that its pages are the bands of one image, as OME's and ImageJ's channels are.

    tifffile's note that they are one array is enough for a multi-band model, but three grey pages are seldom colours.
    """
    axes = [axis for axis, length in zip(series.axes, series.shape, strict=True) if length > 1 and axis not in "YX"]
    is_one_array = series.kind == "shaped" and axes == ["Q"] and channels != 3
    return axes in (["C"], ["S"]) or (is_one_array and series.size == series.keyframe.size * channels)


def _header(series: Any, channels: int) -> Header:
    page = series.keyframe
    size = series.shape[:2] if _has_pages_as_rows(series, channels) else (page.imagelength, page.imagewidth)
    bands = series.size // math.prod(size)
    # tifffile and GDAL mark a fourth band as alpha unasked, so a model that takes it gets it as a band.
    has_alpha = any(page.extrasamples) and bands in (2, 4) and channels in (1, 3)
    no_data = no_data_of(page.tags.valueof(NO_DATA_TAG, ""), series.dtype)
    if no_data is None and series.dtype.kind == "f":
        no_data = math.nan
    try:
        position = Position.of_tiff(page.tags)
    except (ValueError, TypeError):
        position = Position(fault="The tags that place the image on a map are damaged. Mend or remove them.")
    profile = page.tags.valueof(PROFILE_TAG)
    orientation = page.tags.valueof("Orientation", 1)
    return Header(
        size,
        bands,
        series.dtype,
        has_alpha,
        orientation=orientation,
        profile=profile if isinstance(profile, bytes) else None,
        bits=_bits_in_use(page),
        no_data=no_data,
        position=position if position.is_placed or position.system or position.fault else None,
        ends_in_alpha=page.extrasamples[-1:] in (_ALPHA, _PREMULTIPLIED),
        notices=Notices.read({tag: page.tags.valueof(tag) for tag in NOTICE_TAGS if tag in page.tags}, {}, orientation),
    )


def _bits_in_use(page: Any) -> int | None:
    """Some programs put their brightest pixel in MaxSampleValue, so it counts only if it is a whole number of bits."""
    if page.dtype != np.uint16:
        return None
    highest = int(np.max(page.tags.valueof(WHITE_TAG, 0)))
    return next((bits for bits in range(9, 16) if bits == page.bitspersample or highest == 2**bits - 1), None)


def _suits_rasterio(series: Any) -> bool:
    """Whether the image is a single page whose samples mean what they hold. GDAL gives a JPEG's colours as RGB."""
    page = series.keyframe
    colours = page.photometric.name
    is_plain = colours in ("MINISBLACK", "RGB") or (colours == "YCBCR" and page.compression.name == "JPEG")
    is_one_page = series.size == page.size and not page.is_subifd
    return is_plain and is_one_page and page.dtype.kind in "uif" and page.extrasamples != _PREMULTIPLIED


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
    if page.extrasamples == _PREMULTIPLIED:  # Pillow divides that alpha out, and a four-band model wants stored values.
        return colours == "RGB" and channels != 4
    return page.extrasamples == _ALPHA or (colours == "RGB" and not page.extrasamples)


def _decode(series: Any, channels: int) -> Array:
    """Upright pixels as [rows, columns, bands], with 0 for black."""
    page = series.keyframe
    zero_is_white = page.photometric.name == "MINISWHITE" and page.dtype.kind == "u"
    if page.photometric.name not in ("MINISBLACK", "RGB") and not zero_is_white:
        raise ValueError(f"{page.photometric.name} colours are supported only in a single page of 8 bits")
    pixels = series.asarray()
    if not _has_pages_as_rows(series, channels):
        pixels = np.moveaxis(pixels, [series.axes.index("Y"), series.axes.index("X")], [0, 1])
        pixels = pixels.reshape(*pixels.shape[:2], -1)
    if page.extrasamples == _PREMULTIPLIED and channels in (1, 3):
        _divide_by_alpha(pixels, 1 if pixels.dtype.kind == "f" else 2**page.bitspersample - 1)
    if zero_is_white:
        colours = pixels[..., :-1] if any(page.extrasamples) else pixels
        np.subtract(2**page.bitspersample - 1, colours, out=colours)
    return upright(pixels, page.tags.valueof("Orientation", 1))


def _divide_by_alpha(pixels: Array, opaque: int) -> None:
    for row in pixels:
        colours = row[:, :-1] / np.where(row[:, -1:] > 0, row[:, -1:] / opaque, 1)
        # A white of 1.0 must not be rounded to more.
        row[:, :-1] = np.minimum(
            colours if row.dtype.kind == "f" else np.rint(colours), np.maximum(row[:, :-1], opaque)
        )
