"""Coordinate systems, through rasterio: from text to a GeoTIFF's tags and back, and from pixels to the Earth."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from swin_deploy.errors import InputError, first_line, require
from swin_deploy.images.windows import Page, open_dataset, require_rasterio
from swin_deploy.support.arrays import Array

# One of tifffile's `extratags`: the code, the type, the count and the value.
Tag = tuple[int, Any, int, Any]
# A closed line, as [points, 2] of x and y. A polygon is its outline and then those of its holes.
Polygon = Sequence[Array]
# GeoJSON's own form.
Geometry = dict[str, Any]

_LONGITUDE_AND_LATITUDE = "EPSG:4326"
# About a millimetre.
_DECIMALS = 8


def tiff_in(system: str) -> bytes:
    """A GeoTIFF of one pixel, whose tags describe the system that this EPSG code or WKT does."""
    rasterio = require_rasterio("Putting the coordinate system of a side file into a GeoTIFF")
    layout = {"driver": "GTiff", "width": 1, "height": 1, "count": 1, "dtype": "uint8"}
    with rasterio.Env(), rasterio.MemoryFile() as memory:
        try:
            # rasterio's reader of any text would also follow a URL or a file's name.
            code = re.fullmatch(r"EPSG:(\d+)", system, re.IGNORECASE)
            crs = rasterio.CRS.from_epsg(int(code[1])) if code else rasterio.CRS.from_wkt(system)
        except rasterio.errors.CRSError as error:
            raise InputError(
                f"The coordinate system in the image's .prj or .aux.xml file cannot be read ({first_line(error)}). "
                "Write it as WKT, or remove that file."
            ) from error
        memory.open(**layout, crs=crs, transform=rasterio.Affine.scale(2)).close()
        return bytes(memory.read())


def text_of(tags: Sequence[Tag]) -> str:
    """The WKT of the system that a GeoTIFF's tags describe, or nothing if they describe none."""
    require_rasterio("Putting this map's coordinate system beside a picture that is no TIFF")
    with _dataset_with(tags) as dataset:
        crs = dataset.crs or dataset.gcps[1]
        return crs.to_wkt() if crs else ""


@contextmanager
def on_earth(tags: Sequence[Tag]) -> Iterator[Callable[[Sequence[Sequence[Polygon]]], list[Geometry]]]:
    """For an image with these GeoTIFF tags, the function that takes shapes to longitudes and latitudes.

    A shape is one or more polygons in the image's pixels. It raises ValueError if the tags do not say enough.
    """
    rasterio = require_rasterio("GeoJSON")
    from rasterio.warp import transform_geom

    with _dataset_with(tags) as dataset, rasterio.Env(), ExitStack() as stack:
        points, crs = dataset.gcps
        height = 0
        if dataset.rpcs and not points and dataset.transform.is_identity:
            source = dataset.rpcs
            crs = rasterio.CRS.from_string(_LONGITUDE_AND_LATITUDE)
            height = source.height_off  # The mean height of the scene's ground.
        else:
            source = points or dataset.transform
            crs = crs or dataset.crs
        if not (crs and (crs.is_projected or crs.is_geographic)):
            raise ValueError("it states no coordinate system of the Earth")

        def on_map(ring: Array) -> list[list[float]]:
            heights = np.full(len(ring), height)
            return np.transpose(transformer.xy(ring[:, 1], ring[:, 0], heights, offset="ul")).tolist()

        def convert(shapes: Sequence[Sequence[Polygon]]) -> list[Geometry]:
            placed = [_geometry([list(map(on_map, polygon)) for polygon in shape]) for shape in shapes]
            # This also cuts a shape in two where it crosses the 180th meridian.
            found = transform_geom(crs, _LONGITUDE_AND_LATITUDE, placed, precision=_DECIMALS) if placed else []
            return list(map(_standard, found))

        try:
            transformer = stack.enter_context(rasterio.transform.get_transformer(source)())
            convert([[[np.array([[0, 0], [1, 0], [1, 1], [0, 0]])]]])
        except Exception as error:  # rasterio's classes for GDAL's errors are private.
            raise ValueError(first_line(error)) from error
        yield convert


def _geometry(polygons: list[Any]) -> Geometry:
    if len(polygons) == 1:
        return {"type": "Polygon", "coordinates": polygons[0]}
    return {"type": "MultiPolygon", "coordinates": polygons}


def _standard(geometry: Geometry) -> Geometry:
    """GeoJSON's outlines run anticlockwise and its holes clockwise. Some maps' longitudes run up to 360."""

    def turned(ring: list[Any], is_hole: bool) -> list[Any]:
        if min(longitude for longitude, _ in ring) >= 180:
            ring = np.subtract(ring, (360, 0)).round(_DECIMALS).tolist()
        x, y = np.subtract(ring, ring[0]).T
        is_clockwise = x[:-1] @ y[1:] < x[1:] @ y[:-1]
        return ring if is_clockwise == is_hole else ring[::-1]

    polygons = [geometry["coordinates"]] if geometry["type"] == "Polygon" else geometry["coordinates"]
    return _geometry([[turned(ring, index > 0) for index, ring in enumerate(polygon)] for polygon in polygons])


@contextmanager
def _dataset_with(tags: Sequence[Tag]) -> Iterator[Any]:
    file = io.BytesIO()
    require("tifffile", "Reading a map").imwrite(file, np.zeros((1, 1), np.uint8), extratags=tags)
    with open_dataset(Page(file)) as dataset:
        yield dataset
