"""From pixels to the bytes of a file."""

from __future__ import annotations

import io
import zlib
from collections.abc import Mapping, Sequence
from typing import IO, Any, Literal

import numpy as np
from PIL import Image

from swin_deploy.errors import InputError, require
from swin_deploy.images.colour import in_srgb
from swin_deploy.images.notices import Notices
from swin_deploy.images.png import write_array
from swin_deploy.images.position import Tag
from swin_deploy.support.arrays import Array

Format = Literal["png", "jpeg", "webp"]
SUFFIXES: dict[Format, str] = {"png": ".png", "jpeg": ".jpg", "webp": ".webp"}

# Pillow's defaults would blur the detail that an upscaler has just added.
_QUALITY = 95
_LONGEST_SIDE: dict[Format, int] = {"jpeg": 65500, "webp": 16383}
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


def write_lossy(file: IO[bytes], image: Image.Image, format: Format, notices: Notices) -> None:
    """Write a JPEG or a WebP. Of the image's `info`, only the colour profile is kept."""
    if max(image.size) > _LONGEST_SIDE[format]:
        raise InputError(
            f"The result is {image.width}x{image.height}, and a {format} file holds at most "
            f"{_LONGEST_SIDE[format]:,} pixels on a side. Ask for png."
        )
    if image.mode.endswith("A") and format == "jpeg":
        if image.getchannel("A").getextrema() != (255, 255):
            raise InputError("The result has transparent pixels, which a JPEG cannot hold. Ask for webp or png.")
        image = image.convert(image.mode.removesuffix("A"))
    profile = image.info.get("icc_profile")
    if format == "webp" and image.mode.startswith("L"):  # It has no grey, so a grey profile would not apply.
        image = in_srgb(image, profile)
        profile = None
    options: dict[str, Any] = {"quality": _QUALITY, "icc_profile": profile, "exif": notices.exif(), "xmp": b""}
    if format == "jpeg":
        options |= {"subsampling": "4:4:4", "dpi": notices.dpi or (0, 0), "comment": b""}
    image.save(file, format, **options)


def write_tiff(
    file: IO[bytes],
    pixels: Array,
    tags: Sequence[Tag] = (),
    is_rgb: bool = False,
    has_alpha: bool = False,
    dpi: tuple[float, float] | None = None,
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
        resolution=dpi,
    )


def jpeg_bytes(image: Image.Image, quality: int) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return file.getvalue()
