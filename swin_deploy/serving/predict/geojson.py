"""Writing detections as GeoJSON, in longitudes and latitudes."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.errors import InputError
from swin_deploy.images.crs import Polygon, Tag, on_earth
from swin_deploy.images.opening import header_of
from swin_deploy.serving.predict.inputs import Item
from swin_deploy.serving.predict.rows import Row
from swin_deploy.tasks.run_lengths import decode_patch

SUFFIX = ".geojson"
# The format allows members of our own. This one tells our results from a user's annotations.
_START = '{"type": "FeatureCollection", "generator": "swin-deploy", "features": ['
_AT_ONCE = 1024


class GeoJsonWriter:
    """It refuses an image that has no place on the Earth, before any is scored. One that cannot be read is left out."""

    def __init__(self, items: Iterable[Item], channels: int) -> None:
        self._channels = channels
        self._paths = {item.name: Path(item.path) for item in items}
        for name, path in self._paths.items():
            if path.is_fifo():
                raise _unplaced(name, "it is a pipe, which can be read only once")
            if header_of(path, channels):
                try:
                    with on_earth(self._tags(name)):
                        pass
                except ValueError as error:
                    raise _unplaced(name, str(error)) from error

    def __call__(self, path: Path, rows: Iterable[Row], manifest: Manifest, top: int) -> None:
        with path.open("w", encoding="utf-8", newline="\n") as file:
            file.write(_START)
            separator = "\n"
            for row in rows:
                for feature in self._features(row):
                    file.write(separator + json.dumps(feature, allow_nan=False))
                    separator = ",\n"
            file.write("\n]}\n")

    def _features(self, row: Row) -> Iterator[dict[str, Any]]:
        detections = row.get("detections", ())
        if not detections:
            return
        with on_earth(self._tags(row["image"])) as convert:
            for start in range(0, len(detections), _AT_ONCE):
                some = detections[start : start + _AT_ONCE]
                for detection, geometry in zip(some, convert(list(map(_shape, some))), strict=True):
                    properties = {"image": row["image"]} | {key: detection[key] for key in detection if key != "mask"}
                    yield {"type": "Feature", "properties": properties, "geometry": geometry}

    def _tags(self, name: str) -> list[Tag]:
        header = header_of(self._paths[name], self._channels)
        if not (header and header.position):
            raise _unplaced(name, "it states no position")
        return header.position.tiff_tags()


def is_ours(path: Path) -> bool:
    """Whether the file is empty, or was written here."""
    with path.open("rb") as file:
        return file.read(len(_START)) in (b"", _START.encode())


def _shape(detection: dict[str, Any]) -> list[Polygon]:
    """The outlines of its mask, or else its box."""
    if "mask" in detection and (patch := decode_patch(detection["mask"])).pixels.any():
        from rasterio import Affine
        from rasterio.features import shapes

        inside = np.ascontiguousarray(patch.pixels)
        found = shapes(inside.view(np.uint8), inside, transform=Affine.translation(patch.left, patch.top))
        return [[np.array(ring) for ring in polygon["coordinates"]] for polygon, _ in found]
    left, top, right, bottom = detection["box"]
    return [[np.array([(left, top), (left, bottom), (right, bottom), (right, top), (left, top)])]]


def _unplaced(name: str, cause: str) -> InputError:
    return InputError(
        f"GeoJSON needs longitudes and latitudes, and {name} gives none: {cause}. "
        "Give GeoTIFFs, or pictures with a world file and a .prj, or end --output in .jsonl."
    )
