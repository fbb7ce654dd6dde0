"""The largest image that is decoded."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import IO, Any

from PIL import Image

from swin_deploy.errors import InputError
from swin_deploy.images.header import Header

# Enough for a phone's 200 megapixels.
MAX_FILE_PIXELS = 2**28
# Enough for a whole Sentinel-2 scene of 13 bands.
MAX_FILE_BYTES = 2**32
# Tiles and resampling take memory for each row and column, however thin the image is.
MAX_SIDE = 2**20
# For a scene that is read by windows. A sparse file of a few bytes can state any size.
MAX_SCENE_PIXELS = 2**36
# Pillow's default limit accepts an image of this size.
_PILLOW_ACCEPTS_PIXELS = 2**26
_pillow_limit_lock = threading.RLock()


class OverLimit(ValueError):
    """An image is too large. The message is a clause, for a sentence that names the image."""


def check_size(header: Header, channels: int) -> None:
    height, width = header.size
    check_pixels(width, height)
    needed = height * width * max(header.bands, channels) * header.dtype.itemsize
    if needed > MAX_FILE_BYTES:
        raise OverLimit(f"its pixels take {needed // 2**20:,} MiB, and the limit is {MAX_FILE_BYTES // 2**20:,} MiB")


def fits_in_memory(header: Header, channels: int) -> bool:
    try:
        check_size(header, channels)
    except OverLimit:
        return False
    return True


def lack_of_memory(name: object) -> InputError:
    return InputError(f"There is not enough memory for the image {name}. Cut it into parts.")


def check_pixels(width: int, height: int, most: int = MAX_FILE_PIXELS) -> None:
    if width * height > most:
        raise OverLimit(f"it is {width}x{height}, and the limit is {most:,} pixels")
    if max(width, height) > MAX_SIDE:
        raise OverLimit(f"it is {width}x{height}, and the limit is {MAX_SIDE:,} pixels on a side")


@contextmanager
def open_with_pillow(file: IO[bytes], page: int = 0) -> Iterator[Any]:
    """Open an image under our limit on its size, in place of Pillow's lower one.

    It takes an open file, because Pillow memory-maps a path, and that scrambles an uncompressed, rotated TIFF.
    """
    file.seek(0)
    with _pillow_limit_lifted():
        image = Image.open(file)
        if page:
            image.seek(page)
    check_pixels(*image.size)
    is_large = math.prod(image.size) > _PILLOW_ACCEPTS_PIXELS
    with _pillow_limit_lifted() if is_large else nullcontext():
        yield image


@contextmanager
def _pillow_limit_lifted() -> Iterator[None]:
    """Pillow's limit is global to the process, so it is restored afterwards."""
    with _pillow_limit_lock:
        limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit
