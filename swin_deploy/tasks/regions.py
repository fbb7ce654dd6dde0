"""Regions that may overlap, such as a tumour and its core: each has a score of its own at every pixel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Any, ClassVar

import numpy as np
from PIL import Image

from swin_deploy.bundle.decoding import HALF_WAY
from swin_deploy.errors import require
from swin_deploy.images.geotiff import Raster
from swin_deploy.images.header import Header
from swin_deploy.images.placement import Placement
from swin_deploy.images.resample import Resampler
from swin_deploy.images.tiles import Mosaic, Tile
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.tasks.base import WITHOUT_TIES, Stitcher, Task
from swin_deploy.tasks.drawing import bright_colour_of, tint
from swin_deploy.tasks.results import MapResult
from swin_deploy.tasks.segmentation import NEAR_TIE, SMALLEST_JUDGED_SHARE, joined_shares, seen_part, share_entry
from swin_deploy.tasks.winners import LOWEST_SCORE


@dataclass(frozen=True, eq=False)
class Regions(MapResult):
    """`planes` is [regions, rows, columns] of 0 and 1, or for a volume [regions, slices, rows, columns]."""

    planes: Array
    labels: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        shares = [float(np.count_nonzero(plane) / plane.size) for plane in self.planes]
        return {"shares": [share_entry(index, self.labels, share) for index, share in enumerate(shares)]}

    @property
    def suffix(self) -> str:
        return ".npy" if self.planes.ndim == 4 else ".tif"

    def write(self, file: IO[bytes]) -> None:
        if self.suffix == ".npy":
            np.save(file, self.planes)
        else:
            bands = "separate" if len(self.planes) > 1 else None
            tifffile = require("tifffile", "Writing a TIFF")
            tifffile.imwrite(file, self.planes, photometric="minisblack", planarconfig=bands)

    def raster(self) -> Raster:
        return Raster(self.planes.transpose(1, 2, 0))


class RegionFinding(Task[Regions]):
    name = "regions"
    columns: ClassVar[dict[str, Any]] = {"shares": [{"index": int, "label": str, "share": float}]}
    default_limits: ClassVar = {"lowest_iou" + WITHOUT_TIES: 90}

    def decode(self, outputs: Arrays, placement: Placement) -> Regions:
        leads, placement = self._leads(outputs, placement)
        if self.takes_volumes:
            inside = seen_part(leads, placement) > 0
        else:
            inside = Resampler(leads.shape[1:], placement).above(leads, 0)
        return Regions(inside.view(np.uint8), self.labels)

    def stitcher(
        self, image: Image.Image | Array, channels: int, header: Header | None = None, in_strips: bool = False
    ) -> Stitcher[Regions]:
        mosaic = Mosaic(np.uint8, (self.decoding.classes,), in_strips)

        def add(tile: Tile, outputs: Arrays) -> None:
            mosaic.add(tile, lambda placement: self.decode(outputs, placement).planes)

        return Stitcher(add, lambda: Regions(mosaic.whole, self.labels))

    def without_missing(self, result: Regions, missing: Array) -> Regions:
        result.planes[:, missing] = 0
        return result

    def joined(self, strips: Sequence[tuple[dict[str, Any], int]]) -> dict[str, Any]:
        return {"shares": joined_shares(strips, self.labels)}

    def describe(self, row: dict[str, Any]) -> list[str]:
        return [f"{entry['share']:6.1%}  {entry['label']}" for entry in row["shares"]]

    @property
    def suffix(self) -> str:
        return ".npy" if self.takes_volumes else ".tif"

    def draw(self, result: Regions, photograph: Image.Image) -> Image.Image:
        for index, plane in enumerate(result.planes):
            tint(photograph, plane, bright_colour_of(index))
        return photograph

    def difference(self, reference: Regions, result: Regions) -> Array:
        return (reference.planes != result.planes).any(axis=0)

    def compare(self, reference: Arrays, outputs: Arrays, placement: Placement) -> Array:
        """[with near ties or without, 3, regions], as `region_overlaps` counts them, at the scores' resolution."""
        leads, found = (seen_part(*self._leads(side, placement)) for side in (reference, outputs))
        distance = np.abs(leads)
        is_tie = distance <= NEAR_TIE * distance.mean(where=leads > LOWEST_SCORE)
        return np.stack([region_overlaps(leads > 0, side > 0) for side in (found, np.where(is_tie, leads, found))])

    def compare_results(self, reference: Regions, result: Regions) -> Array:
        return np.stack([region_overlaps(reference.planes > 0, result.planes > 0)] * 2)

    def measures(self, counts: Array) -> dict[str, float]:
        judged = region_measures(counts[1], self.labels, SMALLEST_JUDGED_SHARE)["lowest_iou"]
        return region_measures(counts[0], self.labels) | {"lowest_iou" + WITHOUT_TIES: judged}

    def _leads(self, outputs: Arrays, placement: Placement) -> tuple[Array, Placement]:
        """How far each score is above that of a probability of one half, and where the image lies on the scores."""
        scores, placement = self.placed_map(outputs, placement)
        return np.maximum(scores - np.float32(HALF_WAY[self.decoding.scale]), LOWEST_SCORE), placement


def region_overlaps(wanted: Array, found: Array) -> Array:
    """[3, regions], from planes of bool: the pixels that both sides have, those that either has, and all of them."""
    counts = [(np.count_nonzero(a & b), np.count_nonzero(a | b), a.size) for a, b in zip(wanted, found, strict=True)]
    return np.array(counts).T


def region_measures(counts: Array, labels: Sequence[str], smallest_share: float = 0) -> dict[str, float]:
    """The lowest IoU, and then that of each region which either side has on more than this share of the pixels."""
    each = {}
    for index, (both, either, pixels) in enumerate(counts.T.tolist()):
        if either > smallest_share * pixels:
            each[f"iou_of_{labels[index] if labels else index}"] = 100 * both / either
    return {"lowest_iou": min(each.values(), default=100.0)} | each
