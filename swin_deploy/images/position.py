"""Where an image lies on the Earth, as a GeoTIFF's tags or a world file state it."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from swin_deploy.support.arrays import Array

# One of tifffile's `extratags`: the code, the type, the count and the value.
Tag = tuple[int, Any, int, Any]

_PIXEL_SCALE = 33550
_TIE_POINTS = 33922
_TRANSFORMATION = 34264
_KEY_DIRECTORY = 34735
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

    matrix: takes such a point to the map's (X, Y, 1). It is None if the file has only control points.
    points: the control points, each as (x, y, 0, X, Y, Z).
    system: the GeoTIFF tags that describe the coordinate system.
    """

    matrix: Array | None
    points: Array | None = None
    system: tuple[Tag, ...] = ()

    @classmethod
    def of_tiff(cls, tags: Any) -> Position | None:
        """From the tags of one of tifffile's pages."""
        system = []
        for code, kind in _SYSTEM_TAGS.items():
            if (value := tags.valueof(code)) is not None:
                system.append((code, kind, np.size(value), value.encode() if isinstance(value, str) else value))
        points = np.reshape(tags.valueof(_TIE_POINTS, ()), (-1, 6))
        matrix = None
        if _TRANSFORMATION in tags:
            matrix = np.reshape(tags.valueof(_TRANSFORMATION), (4, 4))[np.ix_([0, 1, 3], [0, 1, 3])]
        elif not len(points):
            return None
        elif _PIXEL_SCALE in tags:
            across, down = tags.valueof(_PIXEL_SCALE)[:2]
            x, y, _, east, north, _ = points[0]
            matrix = np.array([[across, 0, east - x * across], [0, -down, north + y * down], [0, 0, 1]])
        position = cls(matrix, points if matrix is None else None, tuple(system))
        return position.through(_shift(-position._origin))

    @classmethod
    def beside(cls, image: Path) -> Position | None:
        """From the image's world file, if it has one. That of `a.png` is `a.pgw`, `a.pngw` or `a.wld`."""
        stem, own = os.path.splitext(image)
        for suffix in (f"{own[:2]}{own[-1:]}w", f"{own}w", ".wld") if own else (".wld",):
            for file in filter(os.path.isfile, (stem + suffix.lower(), stem + suffix.upper())):
                with suppress(OSError, ValueError):
                    numbers = np.array(Path(file).read_text("utf-8-sig").replace(",", ".").split(), float)
                    return cls(np.vstack([numbers.reshape(3, 2).T, [0, 0, 1]])).through(_shift(-0.5))
        return None

    def through(self, change: Array) -> Position:
        """The position of another image, whose points `change` takes to this one's."""
        if self.points is None:
            return replace(self, matrix=self.matrix @ change)
        back = np.linalg.inv(change)
        points = self.points.astype(float)
        points[:, :2] = points[:, :2] @ back[:2, :2].T + back[:2, 2]
        return replace(self, points=points)

    def enlarged(self, scale: float) -> Position:
        return self.through(np.diag([1 / scale, 1 / scale, 1]))

    def tiff_tags(self) -> list[Tag]:
        stored = self.through(_shift(self._origin))
        if stored.matrix is None:
            numbers = {_TIE_POINTS: np.asarray(stored.points).ravel().tolist()}
        else:
            (a, b, east), (c, d, north), _ = stored.matrix.tolist()
            numbers = {_TRANSFORMATION: [a, b, 0, east, c, d, 0, north, 0, 0, 0, 0, 0, 0, 0, 1]}
            if b == c == 0 and d < 0 < a:  # North is up, and more programs read this form.
                numbers = {_PIXEL_SCALE: [a, -d, 0], _TIE_POINTS: [0, 0, 0, east, north, 0]}
        return [*((code, "d", len(values), values) for code, values in numbers.items()), *self.system]

    def side_files(self, suffix: str) -> dict[str, bytes]:
        """Those of `side_endings` that have something to state, by their endings."""
        if not side_endings(suffix):
            return {}
        world_file, gdal_file = side_endings(suffix)
        files = {}
        if (matrix := self.through(_shift(0.5)).matrix) is not None:
            files[world_file] = "".join(f"{number!r}\n" for number in matrix[:2].T.ravel().tolist()).encode()
        code = self._keys.get(_PROJECTED_KEY, self._keys.get(_GEOGRAPHIC_KEY, 0))
        system = f"EPSG:{code}" if 0 < code < _USER_DEFINED else ""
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


def _shift(pixels: float) -> Array:
    return np.array([[1, 0, pixels], [0, 1, pixels], [0, 0, 1]])
