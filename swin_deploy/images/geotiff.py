"""Writing a tiled, compressed GeoTIFF a strip at a time.

tifffile writes it. So it needs no extra, its coordinate system is the input's tag for tag, and a full disk raises an
error, which GDAL only logs when it closes a file.
"""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from swin_deploy.errors import require
from swin_deploy.images.crs import Tag
from swin_deploy.images.position import Position
from swin_deploy.images.tiff import NO_DATA_TAG
from swin_deploy.support.arrays import Array, Size

_SIDE = 256
# A classic TIFF ends at 4 GiB, and noise grows a little when it is compressed.
_MOST_CLASSIC_BYTES = 3.9e9
_MASK_SUBFILE = 4


@dataclass(frozen=True, eq=False)
class Raster:
    """A result as a TIFF holds it. `pixels` is [rows, columns, bands].

    no_data: the value of the pixels with no data. If neither that nor alpha marks them, the file gets a mask.
    palette: the red, green and blue of each value in turn.
    """

    pixels: Array
    no_data: float | None = None
    is_rgb: bool = False
    has_alpha: bool = False
    palette: Sequence[int] = ()
    tags: Sequence[Tag] = ()
    dpi: tuple[float, float] | None = None


# Some whole rows of a result, and where the image has no data in those rows, if anywhere.
Strip = tuple[Raster, Array | None]


def write_geotiff(file: IO[bytes], strips: Iterable[Strip], size: Size, position: Position | None) -> None:
    """`size` and `position` are those of the image. The result may be a whole multiple of it."""
    remaining = iter(strips)
    first, first_missing = next(remaining)
    scale = first.pixels.shape[1] // size[1]
    result_size = (size[0] * scale, size[1] * scale)
    layout = _layout(first, result_size, position.enlarged(scale) if position else None)
    is_big = math.prod(layout["shape"]) * first.pixels.itemsize > _MOST_CLASSIC_BYTES
    cutter = _Cutter(result_size)
    mask = _Mask(result_size, scale)
    is_marked = first.no_data is not None or first.has_alpha

    def tiles(strips: Iterable[Strip]) -> Iterator[Array]:
        for raster, missing in strips:
            if not is_marked:
                mask.add(missing, len(raster.pixels))
            yield from cutter.tiles(raster.pixels)

    pending = tiles(itertools.chain(iter([(first, first_missing)]), remaining))
    del first, first_missing
    options = {"tile": (_SIDE, _SIDE), "compression": "zlib", "metadata": None, "maxworkers": 1}
    with require("tifffile", "Writing a TIFF").TiffWriter(file, bigtiff=is_big) as tiff:
        tiff.write(pending, compressionargs={"level": 1}, **layout, **options)
        next(pending, None)  # Whatever makes the strips may still have an error to raise.
        if mask.has_gaps:
            kind = {"dtype": bool, "photometric": "mask", "subfiletype": _MASK_SUBFILE}
            tiff.write(iter(mask.tiles), shape=result_size, **kind, **options)


def _layout(raster: Raster, size: Size, position: Position | None) -> dict[str, Any]:
    """tifffile's keywords for the whole result, of which `raster` is a part."""
    bands = raster.pixels.shape[2]
    tags = [*raster.tags, *(position.tiff_tags() if position else ())]
    if raster.no_data is not None:
        tags.append((NO_DATA_TAG, "s", 0, f"{raster.no_data:.17g}"))
    layout: dict[str, Any] = {
        "shape": (*size, bands) if bands > 1 else size,
        "dtype": raster.pixels.dtype,
        "photometric": "rgb" if raster.is_rgb else "minisblack",
        "planarconfig": "contig" if bands > 1 else None,
        "extrasamples": ["unassalpha"] if raster.has_alpha else None,
        "predictor": raster.is_rgb and raster.pixels.dtype in (np.uint8, np.uint16),
        "extratags": tags,
        "resolution": raster.dpi,
    }
    if raster.palette:
        layout |= {"photometric": "palette", "colormap": 257 * np.array(raster.palette, np.uint16).reshape(-1, 3).T}
    return layout


class _Cutter:
    """Cuts strips of any height into the file's tiles."""

    def __init__(self, size: Size) -> None:
        self._size = size
        self._done = 0

    def tiles(self, strip: Array) -> Iterator[Array]:
        """Those that this strip completes."""
        height, width = self._size
        while len(strip):
            top = self._done % _SIDE
            if not top:
                self._row = np.zeros((_SIDE, math.ceil(width / _SIDE) * _SIDE, strip.shape[2]), strip.dtype)
            taken, strip = np.split(strip, [_SIDE - top])
            self._row[top : top + len(taken), :width] = taken
            self._done += len(taken)
            if self._done % _SIDE == 0 or self._done == height:
                yield from (self._row[:, left : left + _SIDE].copy() for left in range(0, width, _SIDE))


class _Mask:
    """GDAL's mask of the pixels that have data. Its page comes after the image's, so its tiles wait, compressed."""

    def __init__(self, size: Size, scale: int) -> None:
        self._cutter = _Cutter(size)
        self._width = size[1]
        self._scale = scale
        self.tiles: list[bytes] = []
        self.has_gaps = False

    def add(self, missing: Array | None, rows: int) -> None:
        has_data = np.broadcast_to(True, (rows, self._width))
        if missing is not None:
            self.has_gaps = True
            has_data = (~missing).repeat(self._scale, axis=0).repeat(self._scale, axis=1)
        self.tiles += [zlib.compress(np.packbits(tile).tobytes()) for tile in self._cutter.tiles(has_data[..., None])]
