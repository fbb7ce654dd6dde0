"""From pixels to the bytes of a file."""

from __future__ import annotations

import io
from typing import IO

import numpy as np
from PIL import Image

from swin_deploy.errors import require
from swin_deploy.values.spec import Array

# zlib's default takes several times as long on a photograph, for a file that is about a tenth smaller.
_COMPRESSION = 1


def write_png(file: IO[bytes], pixels: Image.Image | Array, profile: bytes | None = None) -> None:
    """An array is [rows, columns] or [rows, columns, bands], with up to 4 bands of 8 or 16 bits.

    `profile` is an ICC colour profile. Only a file of 8 bits gets it.
    """
    if isinstance(pixels, Image.Image):
        pixels.save(file, "PNG", compress_level=_COMPRESSION, icc_profile=profile)
        return
    height, width, bands = np.atleast_3d(pixels).shape
    if pixels.dtype == np.uint8:
        write_png(file, Image.fromarray(pixels.reshape(height, width) if bands == 1 else pixels), profile)
        return
    png = require("png", "Writing a 16-bit PNG", "pypng")  # Pillow writes no 16-bit colour.
    writer = png.Writer(
        width, height, greyscale=bands < 3, alpha=bands in (2, 4), bitdepth=16, compression=_COMPRESSION
    )
    writer.write_packed(file, (row.astype(">u2").tobytes() for row in pixels))


def write_tiff(file: IO[bytes], pixels: Array) -> None:
    tifffile = require("tifffile", "Writing a TIFF")
    tifffile.imwrite(file, pixels, photometric="minisblack", planarconfig="contig" if pixels.ndim == 3 else None)


def jpeg_bytes(image: Image.Image, quality: int) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return file.getvalue()
