"""What a file states about its image, which is known before any pixel is decoded."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from swin_deploy.images.notices import Notices
from swin_deploy.images.position import Position
from swin_deploy.images.windows import Page
from swin_deploy.support.arrays import Array, Size


@dataclass(frozen=True)
class Header:
    """A description of one image. `size` is that of the stored pixels, which `orientation` may turn.

    profile: an ICC colour profile.
    chunks: those of a PNG that describe its colours, by name.
    bits: how many bits of a 16-bit sample are in use, if the file says so.
    may_be_scaled: the samples may have been scaled from those bits to 16, as a PNG's should be.
    no_data: the value of the pixels at which nothing was measured.
    ends_in_alpha: the file calls its last band alpha. Unlike `has_alpha`, this does not depend on the model.
    read_mask: gives [rows, columns] of bool, upright, which is true where there is data.
    pages: those of a TIFF that rasterio can read by windows: the image's, and then its mask's if it has one.
    is_scene: it is a TIFF that has a position or a mask, or is too large to read whole. Its result is a tiled TIFF.

    `read_mask` and `pages` serve only while the file is open.
    """

    size: Size
    bands: int = 3
    dtype: np.dtype[Any] = field(default=np.dtype(np.uint8))
    has_alpha: bool = False
    is_grey: bool = False
    orientation: int = 1
    profile: bytes | None = None
    chunks: Mapping[bytes, bytes] = field(default_factory=dict)
    bits: int | None = None
    may_be_scaled: bool = False
    no_data: float | None = None
    position: Position | None = None
    notices: Notices = field(default_factory=Notices)
    ends_in_alpha: bool = False
    read_mask: Callable[[], Array] | None = None
    pages: tuple[Page, ...] = ()
    is_scene: bool = False

    @property
    def is_map(self) -> bool:
        return self.is_scene or self.position is not None


@dataclass(frozen=True, eq=False)
class Window:
    """A part of a scene, which is read as an image of its own. `pixels` is [rows, columns, bands], as stored."""

    header: Header
    pixels: Array


# A header, and the function that decodes the upright image: to Pillow's 8 bits, or to [rows, columns, bands].
Opened = tuple[Header, Callable[[], Image.Image | Array]]
