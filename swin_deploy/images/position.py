"""Where an image lies on the Earth, and how a GeoTIFF's tags or the files beside a picture state that."""

from __future__ import annotations

import io
from dataclasses import dataclass, replace
from typing import Any
from xml.etree import ElementTree

import numpy as np

from swin_deploy.errors import InputError, require
from swin_deploy.images.crs import Tag as Tag
from swin_deploy.images.crs import text_of, tiff_in
from swin_deploy.images.orientation import to_stored
from swin_deploy.support.arrays import Array, Size

_PIXEL_SCALE = 33550
_TIE_POINTS = 33922
_TRANSFORMATION = 34264
_KEY_DIRECTORY = 34735
_COEFFICIENTS = 50844
# Where among those the offsets of the row and the column are, and where their scales are.
_OFFSETS = slice(2, 4)
_SCALES = slice(7, 9)
# The tags that describe the coordinate system, with their types.
_SYSTEM_TAGS = {_KEY_DIRECTORY: "H", 34736: "d", 34737: "s"}
_RASTER_TYPE_KEY = 1025
_PIXEL_IS_POINT = 2
_GEOGRAPHIC_KEY = 2048
_PROJECTED_KEY = 3072
_USER_DEFINED = 32767


@dataclass(frozen=True, eq=False)
class Position:
    """A point of the image is (x, y, 1), measured in pixels from its top left corner.

    matrix: takes such a point to the map's (X, Y, 1).
    points: the control points, each as (x, y, 0, X, Y, Z), if there is no matrix.
    system: the GeoTIFF tags that describe the coordinate system.
    system_text: an EPSG code or WKT, if a side file describes it instead.
    coefficients: those of a satellite's camera, its RPCs, as their tag holds them.
    fault: why the position that the image states cannot be passed on.
    """

    matrix: Array | None = None
    points: Array | None = None
    system: tuple[Tag, ...] = ()
    system_text: str = ""
    coefficients: Array | None = None
    fault: str = ""

    @classmethod
    def of_tiff(cls, tags: Any) -> Position:
        """From the tags of one of tifffile's pages."""
        system = []
        for code, kind in _SYSTEM_TAGS.items():
            if (value := tags.valueof(code)) is not None:
                system.append((code, kind, np.size(value), value.encode() if isinstance(value, str) else value))
        points = np.reshape(tags.valueof(_TIE_POINTS, ()), (-1, 6))
        matrix = None
        if _TRANSFORMATION in tags:
            matrix = np.reshape(tags.valueof(_TRANSFORMATION), (4, 4))[np.ix_([0, 1, 3], [0, 1, 3])]
        elif len(points) and _PIXEL_SCALE in tags:
            across, down = tags.valueof(_PIXEL_SCALE)[:2]
            x, y, _, east, north, _ = points[0]
            matrix = np.array([[across, 0, east - x * across], [0, -down, north + y * down], [0, 0, 1]])
        position = cls(matrix, points if len(points) and matrix is None else None, tuple(system))
        if _COEFFICIENTS in tags:
            position = replace(position, coefficients=np.reshape(tags.valueof(_COEFFICIENTS), 92))
        return position._through(shift(-position._origin))

    @property
    def is_placed(self) -> bool:
        return any(part is not None for part in (self.matrix, self.points, self.coefficients))

    @property
    def has_system(self) -> bool:
        return bool(self.system_text or self._keys.keys() - {_RASTER_TYPE_KEY})

    def upright(self, size: Size, orientation: int) -> Position:
        """From that of the stored pixels, which have this size."""
        if orientation != 1 and self.coefficients is not None:
            return replace(self, fault="The image is stored turned, and its RPCs cannot follow. Save it upright.")
        return self._through(to_stored(size, orientation))

    def enlarged(self, scale: float) -> Position:
        position = self._through(np.diag([1 / scale, 1 / scale, 1]))
        if self.coefficients is None:
            return position
        coefficients = self.coefficients.copy()
        coefficients[_OFFSETS] = (coefficients[_OFFSETS] + 0.5) * scale - 0.5  # They count from a pixel's middle.
        coefficients[_SCALES] *= scale
        return replace(position, coefficients=coefficients)

    def tiff_tags(self) -> list[Tag]:
        if self.fault:
            raise InputError(self.fault)
        if self.system_text:
            with require("tifffile", "Writing a TIFF").TiffFile(io.BytesIO(tiff_in(self.system_text))) as tiff:
                system = Position.of_tiff(tiff.pages[0].tags).system
            return replace(self, system=system, system_text="").tiff_tags()
        stored = self._through(shift(self._origin))
        numbers = {}
        if stored.points is not None:
            numbers = {_TIE_POINTS: stored.points.ravel().tolist()}
        elif stored.matrix is not None:
            (a, b, east), (c, d, north), _ = stored.matrix.tolist()
            numbers = {_TRANSFORMATION: [a, b, 0, east, c, d, 0, north, 0, 0, 0, 0, 0, 0, 0, 1]}
            if b == c == 0 and d < 0 < a:  # North is up, and more programs read this form.
                numbers = {_PIXEL_SCALE: [a, -d, 0], _TIE_POINTS: [0, 0, 0, east, north, 0]}
        if self.coefficients is not None:
            numbers[_COEFFICIENTS] = self.coefficients.tolist()
        return [*((code, "d", len(values), values) for code, values in numbers.items()), *self.system]

    def side_files(self, suffix: str) -> dict[str, bytes]:
        """Those of `side_endings` that have something to state, by their endings."""
        if not side_endings(suffix):
            return {}
        if self.fault or (self.matrix is None and self.points is None):
            raise InputError(self.fault or "Only a TIFF holds this image's position, its RPCs. Ask for no format.")
        world_file, gdal_file = side_endings(suffix)
        files = {}
        if (matrix := self._through(shift(0.5)).matrix) is not None:
            files[world_file] = "".join(f"{number!r}\n" for number in matrix[:2].T.ravel().tolist()).encode()
        code = self._keys.get(_PROJECTED_KEY, self._keys.get(_GEOGRAPHIC_KEY, 0))
        system = f"EPSG:{code}" if 0 < code < _USER_DEFINED else self.system_text
        if self.has_system and not system:
            system = text_of(self.tiff_tags())
        root = ElementTree.Element("PAMDataset")
        if self.points is not None:
            listed = ElementTree.SubElement(root, "GCPList", Projection=system)
            for x, y, _, east, north, height in self.points.astype(str).tolist():
                ElementTree.SubElement(listed, "GCP", Pixel=x, Line=y, X=east, Y=north, Z=height)
        elif system:
            ElementTree.SubElement(root, "SRS").text = system
        if len(root):
            files[gdal_file] = ElementTree.tostring(root)
        return files

    def _through(self, change: Array) -> Position:
        """The position of another image, whose points `change` takes to this one's."""
        if self.points is None:
            return self if self.matrix is None else replace(self, matrix=self.matrix @ change)
        back = np.linalg.inv(change)
        points = self.points.astype(float)
        points[:, :2] = points[:, :2] @ back[:2, :2].T + back[:2, 2]
        return replace(self, points=points)

    @property
    def _keys(self) -> dict[int, int]:
        """After the directory's heading, each key has four numbers. The last is a simple key's value."""
        directory = next((value for code, _, _, value in self.system if code == _KEY_DIRECTORY), ())
        return dict(zip(directory[4::4], directory[7::4], strict=False))

    @property
    def _origin(self) -> float:
        """Where in the first pixel the GeoTIFF's own coordinates start."""
        return 0.5 if self._keys.get(_RASTER_TYPE_KEY) == _PIXEL_IS_POINT else 0


def side_endings(suffix: str) -> tuple[str, ...]:
    """The endings of the files that place a picture with this suffix: its world file, and GDAL's file for the rest."""
    return () if suffix in (".tif", ".npy") else (f"{suffix[:2]}{suffix[-1]}w", f"{suffix}.aux.xml")


def shift(pixels: float) -> Array:
    return np.array([[1, 0, pixels], [0, 1, pixels], [0, 0, 1]])
