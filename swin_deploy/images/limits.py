"""The largest image that is decoded."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import IO, Any

from PIL import Image

# Enough for a phone's 200 megapixels.
MAX_FILE_PIXELS = 2**28
# Pillow's default limit accepts an image of this size.
_PILLOW_ACCEPTS_PIXELS = 2**26
_pillow_limit_lock = threading.RLock()


def check_size(width: int, height: int) -> None:
    if width * height > MAX_FILE_PIXELS:
        raise ValueError(f"it is {width}x{height}, and the limit is {MAX_FILE_PIXELS:,} pixels")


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
    check_size(*image.size)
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
