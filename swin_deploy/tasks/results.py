"""What every result can do: give its JSON, and the bytes of its file. `predict`, Triton and `serve` all use these."""

from __future__ import annotations

import io
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any

from PIL import Image

from swin_deploy.errors import InputError
from swin_deploy.images.encode import SUFFIXES, Format, write_lossy
from swin_deploy.images.geotiff import Raster, write_geotiff
from swin_deploy.images.header import Header
from swin_deploy.images.notices import Notices
from swin_deploy.images.position import Position
from swin_deploy.support.arrays import Array, Size

Writer = Callable[[IO[bytes]], object]


class BaseResult(ABC):
    """The result for one image."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """The keys that it adds to the image's row."""

    def to_json(self) -> str:
        """`to_dict` as strict JSON."""
        try:
            return json.dumps(self.to_dict(), allow_nan=False)
        except ValueError as error:
            raise InputError("The result has a NaN or an infinity. Check what the original model gives.") from error

    def to_bytes(self, format: Format | None = None) -> bytes:
        """The file that `predict --save` writes, with this `--format`."""
        raise InputError(f"{type(self).__name__} have no file of their own. Use their JSON.")


@dataclass(frozen=True, eq=False)
class MapResult(BaseResult):
    """A result with a value for every pixel.

    header: that of its image, from which its files take what applies.
    missing: [rows, columns] of bool in the image's pixels, if some of those have no data.
    """

    header: Header | None = field(default=None, kw_only=True, repr=False)
    missing: Array | None = field(default=None, kw_only=True, repr=False)

    @property
    @abstractmethod
    def suffix(self) -> str:
        """That of the file that `write` writes."""

    @abstractmethod
    def write(self, file: IO[bytes]) -> None:
        """Write it without loss, and without its position."""

    @abstractmethod
    def raster(self) -> Raster:
        """It as a GeoTIFF holds it."""

    @property
    def size(self) -> Size:
        return self.raster().pixels.shape[:2]

    def for_lossy_file(self) -> Image.Image:
        """It in 8 bits, with any colour profile in the image's `info`."""
        raise InputError("JPEG and WebP would change this result's values. Ask for no format.")

    @property
    def position(self) -> Position | None:
        return self.header.position if self.header else None

    @property
    def notices(self) -> Notices:
        return Notices()

    def files(self, format: Format | None = None) -> dict[str, Writer]:
        """The function that writes each file, by its ending. The result comes first, and then any that place it."""
        suffix, write = self._own_file(format)
        side_files = self.position.side_files(suffix) if self.position else {}
        return {suffix: write} | {ending: partial(_write, data) for ending, data in side_files.items()}

    def to_bytes(self, format: Format | None = None) -> bytes:
        _, write = self._own_file(format)
        file = io.BytesIO()
        write(file)
        return file.getvalue()

    def _own_file(self, format: Format | None) -> tuple[str, Writer]:
        if format and format not in SUFFIXES:
            raise InputError(f"There is no format {format!r}. Choose from {', '.join(SUFFIXES)}.")
        if format == "png" and self.suffix != ".png":
            raise InputError(f"A PNG cannot hold this result, which needs a {self.suffix} file. Ask for no format.")
        if format and format != "png":
            image = self.for_lossy_file()
            return SUFFIXES[format], partial(write_lossy, image=image, format=format, notices=self.notices)
        header = self.header
        if not format and header and (header.is_scene or (header.position and self.suffix == ".tif")):
            return ".tif", partial(write_strips, [self], header)
        return self.suffix, self.write


def write_strips(strips: Iterable[MapResult], header: Header, file: IO[bytes]) -> None:
    """Write a GeoTIFF of a result that comes in strips of whole rows. `header` is that of the whole image."""
    write_geotiff(file, ((strip.raster(), strip.missing) for strip in strips), header.size, header.position)


def _write(data: bytes, file: IO[bytes]) -> None:
    file.write(data)
