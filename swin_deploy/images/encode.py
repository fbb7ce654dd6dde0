"""From pixels to the bytes of a file."""

from __future__ import annotations

import io
import zlib
from collections.abc import Mapping, Sequence
from typing import IO

import numpy as np
from PIL import Image

from swin_deploy.errors import require
from swin_deploy.images.png import write_array
from swin_deploy.images.position import Tag
from swin_deploy.support.arrays import Array

# zlib's default takes several times as long on a photograph, for a file that is about a tenth smaller.
_COMPRESSION = 1


def write_png(
    file: IO[bytes],
    pixels: Image.Image | Array,
    profile: bytes | None = None,
    chunks: Mapping[bytes, bytes] | None = None,
) -> None:
    """An array is [rows, columns] or [rows, columns, bands], with up to 4 bands of 8 or 16 bits.

    `profile` is an ICC colour profile, and `chunks` are further chunks for an array.
    """
    if isinstance(pixels, Image.Image):
        pixels.save(file, "PNG", compress_level=_COMPRESSION, icc_profile=profile)
        return
    chunks = dict(chunks or {})
    if profile:
        chunks.pop(b"sRGB", None)  # A file may have only one of the two.
        chunks[b"iCCP"] = b"ICC Profile\0\0" + zlib.compress(profile)
    write_array(file, np.atleast_3d(pixels), chunks, _COMPRESSION)


def write_tiff(
    file: IO[bytes], pixels: Array, tags: Sequence[Tag] = (), is_rgb: bool = False, has_alpha: bool = False
) -> None:
    """[rows, columns] or [rows, columns, bands]. The last band is marked as alpha only with `has_alpha`."""
    tifffile = require("tifffile", "Writing a TIFF")
    bands = np.atleast_3d(pixels).shape[2]
    tifffile.imwrite(
        file,
        pixels.reshape(pixels.shape[:2]) if bands == 1 else pixels,
        photometric="rgb" if is_rgb else "minisblack",
        planarconfig="contig" if bands > 1 else None,
        extrasamples=["unassalpha"] if has_alpha else None,
        extratags=tags,
    )


def jpeg_bytes(image: Image.Image, quality: int) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return file.getvalue()
