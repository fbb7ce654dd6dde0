"""Colour pictures that Pillow decodes into an array of ours.

NumPy asks for huge pages. Pillow does not, and filling its small pages can take longer than decoding a JPEG does.
Our resize can also read an array where it lies, while Pillow gives its pixels only as a copy.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from PIL import ExifTags, Image

from swin_deploy.images.orientation import upright
from swin_deploy.support.arrays import Array

# Their readers decode into the memory that an image already has.
_FORMATS = ("JPEG", "MPO", "PNG", "WEBP")
# A band of this many columns is turned within the cache.
_COLUMNS_AT_ONCE = 128


class ArrayImage(Image.Image):
    """An RGB image with no metadata. Its memory is [rows, columns] of uint32, as Pillow's pixels have four bytes."""

    _mapped: object = None  # An unpickled one has Pillow's memory.

    def __init__(self, memory: Array) -> None:
        super().__init__()
        self._mode = "RGB"
        self._size = (memory.shape[1], memory.shape[0])
        self._memory = memory
        # `Image.frombuffer` does this too, but for RGB it makes a copy.
        self.im = self._mapped = Image.core.map_buffer(memory, self.size, "raw", 0, ("RGB", 0, 1))

    def pixels(self) -> Array | None:
        """[rows, columns, 4] of bytes. None once a method such as `thumbnail` has given the image other memory."""
        return self._memory[..., None].view(np.uint8) if self.im is self._mapped else None


def decoded_upright(file_image: Any) -> ArrayImage | None:
    """Decode a file that Pillow has opened. After None, the pixels are to be had from `file_image` as usual."""
    is_unread = file_image.fp is not None
    if not (is_unread and file_image.format in _FORMATS and _is_opaque_rgb(file_image)):
        return None
    # A decoder may stop early with no error, and what it leaves must not be an earlier picture.
    stored = np.zeros((file_image.height, file_image.width), np.uint32)
    file_image.im = mapped = ArrayImage(stored).im
    file_image.load()
    # Pillow does not promise to use the memory that it is given.
    if file_image.im is not mapped or not _is_opaque_rgb(file_image):
        return None
    turned = upright(stored, file_image.getexif().get(ExifTags.Base.Orientation, 1))
    return ArrayImage(turned if turned.flags.c_contiguous else _copied(turned))


def _is_opaque_rgb(image: Image.Image) -> bool:
    return image.mode == "RGB" and not image.has_transparency_data


def _copied(turned: Array) -> Array:
    copy = np.empty(turned.shape, turned.dtype)
    for left in range(0, turned.shape[1], _COLUMNS_AT_ONCE):
        copy[:, left : left + _COLUMNS_AT_ONCE] = turned[:, left : left + _COLUMNS_AT_ONCE]
    return copy
