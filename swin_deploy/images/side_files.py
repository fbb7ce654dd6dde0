"""What the files beside an image state about it: a world file, a .prj, and GDAL's .aux.xml.

They are read here, as GDAL would follow what they point to. The .aux.xml overrides the image's own tags, and those
override the other two, as in GDAL.
"""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from swin_deploy.errors import InputError
from swin_deploy.images.header import Header
from swin_deploy.images.hidden import no_data_of
from swin_deploy.images.position import Position, shift
from swin_deploy.support.arrays import Array
from swin_deploy.support.textfiles import read_text

# The endings of files that place an image, and that are not read: MapInfo's, and two of satellites' coefficients.
_UNREAD = (".tab", ".rpb", "_rpc.txt")


def with_side_files(header: Header, image: Path) -> Header:
    """A file that cannot be used leaves a position with a `fault`, as only saving a result needs one."""
    position = header.position or Position()
    stem, suffix = os.path.splitext(image)
    try:
        if file := _first(str(image), ".aux.xml"):
            root = read_text(file, ElementTree.fromstring)
            header = _with_no_data(header, root)
            position = _with_gdal_file(position, root, file)
        world_endings = (f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w") if suffix else ()
        if not position.is_placed and (file := _first(stem, *world_endings, ".wld")):
            position = replace(position, matrix=read_text(file, _world_matrix))
        if position.is_placed and not position.has_system and (file := _first(stem, ".prj")):
            position = replace(position, system_text=read_text(file, str.strip))
        if not position.is_placed and header.pages and (file := _first(stem, *_UNREAD)):
            raise _unread(file)
    except InputError as error:
        position = replace(position, fault=str(error))
    return replace(header, position=position)


def mask_beside(image: Path) -> Path | None:
    return _first(str(image), ".msk")


def _first(stem: str, *endings: str) -> Path | None:
    names = (stem + spelling for ending in endings for spelling in (ending.lower(), ending.upper()))
    return next((Path(name) for name in names if os.path.isfile(name)), None)


def _world_matrix(text: str) -> Array:
    """A world file places the middle of the first pixel."""
    numbers = np.array(text.replace(",", ".").split(), float)
    if len(numbers) != 6 or not np.isfinite(numbers).all():
        raise ValueError("a world file has six numbers")
    return np.vstack([numbers.reshape(3, 2).T, [0, 0, 1]]) @ shift(-0.5)


def _with_no_data(header: Header, root: ElementTree.Element) -> Header:
    stated = no_data_of(root.findtext("PAMRasterBand/NoDataValue", ""), header.dtype)
    return header if stated is None else replace(header, no_data=stated)


def _with_gdal_file(position: Position, root: ElementTree.Element, file: Path) -> Position:
    system = root.findtext("SRS", "")
    try:
        if text := root.findtext("GeoTransform"):
            rows = np.array(text.split(","), float).reshape(2, 3)
            position = replace(position, matrix=np.vstack([rows[:, [1, 2, 0]], [0, 0, 1]]), points=None)
        elif (listed := root.find("GCPList")) is not None and len(listed):
            stated = [{"Z": "0"} | point.attrib for point in listed]
            points = [[each["Pixel"], each["Line"], 0, each["X"], each["Y"], each["Z"]] for each in stated]
            position = replace(position, matrix=None, points=np.array(points, float))
            system = listed.get("Projection", system)
        elif root.find(".//GeodataXform/SourceGCPs") is not None:  # ArcGIS's own control points.
            raise _unread(file)
    except (ValueError, KeyError) as error:
        raise InputError(f"The position in {file} is damaged. Fix or remove that file.") from error
    return replace(position, system=(), system_text=system.strip()) if system.strip() else position


def _unread(file: Path) -> InputError:
    return InputError(
        f"The image's position is in {file}, in a form that is not read. Put it into the image with gdal_translate."
    )
