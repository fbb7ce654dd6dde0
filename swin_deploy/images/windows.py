"""Reading a page of a TIFF by windows, with rasterio.

GDAL, on which rasterio is built, follows whatever a name or a file points to: a URL, a VRT, a file beside it. So it
gets only a file that is already open here, may read that only as a TIFF, and is shown no folder.
"""

from __future__ import annotations

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import IO, Any

from swin_deploy.errors import UnavailableError, first_line
from swin_deploy.support.arrays import Array, Size
from swin_deploy.support.extras import require_extra

# By default, GDAL keeps the blocks that it has read until they fill a twentieth of the machine's memory.
_SETTINGS = {"GDAL_CACHEMAX": 2**25, "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR", "GDAL_PAM_ENABLED": False}
# How many columns of a tiled file are read at once. A file of strips can be read only in whole rows.
_COLUMNS_AT_ONCE = 4096


def require_rasterio(purpose: str) -> ModuleType:
    return require_extra("rasterio", purpose, "maps")


def has_rasterio() -> bool:
    try:
        require_rasterio("A map")
    except UnavailableError:
        return False
    return True


@dataclass(frozen=True)
class Page:
    """One page of a TIFF file that is open."""

    file: IO[bytes]
    index: int = 0


class Windows:
    """The pixels of one page. It reads ahead to the right, as windows come row by row."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._held: tuple[slice, range, Array] | None = None

    @property
    def block(self) -> Size:
        """The size of the tiles or the strips in which the file is stored."""
        return tuple(self._dataset.block_shapes[0])

    def whole(self) -> Array:
        return self._read(slice(0, self._dataset.height), range(self._dataset.width))

    def part(self, rows: slice, columns: slice) -> Array:
        """A copy, as [rows, columns, bands]."""
        if not self._holds(rows, columns):
            self._held = None  # So that two are never in memory at once.
            width = self._dataset.width
            wanted = range(columns.start, min(columns.stop + _COLUMNS_AT_ONCE, width))
            if self.block[1] >= width:
                wanted = range(width)
            self._held = (rows, wanted, self._read(rows, wanted))
        assert self._held
        _, held, pixels = self._held
        return pixels[:, columns.start - held.start : columns.stop - held.start].copy("K")

    def _holds(self, rows: slice, columns: slice) -> bool:
        if not self._held:
            return False
        held_rows, held_columns, _ = self._held
        return held_rows == rows and columns.start in held_columns and columns.stop - 1 in held_columns

    def _read(self, rows: slice, columns: range) -> Array:
        with _gdal():
            bands = self._dataset.read(window=((rows.start, rows.stop), (columns.start, columns.stop)))
        return bands.transpose(1, 2, 0)


@contextmanager
def open_windows(page: Page) -> Iterator[Windows]:
    with open_dataset(page, GEOREF_SOURCES="NONE") as dataset:
        yield Windows(dataset)


@contextmanager
def open_dataset(page: Page, **options: str) -> Iterator[Any]:
    """The page as rasterio's dataset. `options` are those of GDAL's TIFF driver."""
    with ExitStack() as stack:
        with _gdal() as rasterio, warnings.catch_warnings():
            warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
            if isinstance(page.file, io.BytesIO):
                name = stack.enter_context(rasterio.MemoryFile(page.file.getvalue())).name
            else:
                name = f"/dev/fd/{page.file.fileno()}" if os.name == "posix" else os.path.abspath(page.file.name)
            dataset = rasterio.open(f"GTIFF_DIR:{page.index + 1}:{name}", driver="GTiff", **options)
            stack.callback(dataset.close)
            if dataset.get_tag_item("OVERVIEW_FILE", "OVERVIEWS"):
                raise ValueError("it names another file as its overviews, and no other file is opened")
        yield dataset


@contextmanager
def _gdal() -> Iterator[ModuleType]:
    """rasterio, under our settings. The message of one of its errors only points to GDAL's, which is the cause."""
    rasterio = require_rasterio("Reading a map")
    try:
        with rasterio.Env(**_SETTINGS):
            yield rasterio
    except rasterio.errors.RasterioError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ValueError(first_line(cause)) from error
