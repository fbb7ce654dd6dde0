"""Depth estimation: a number for every pixel, in the model's own units."""

from __future__ import annotations

from dataclasses import dataclass
from typing import IO, Any, ClassVar

import numpy as np
from PIL import Image

from swin_deploy.images.encode import write_tiff
from swin_deploy.images.preprocess import size_of
from swin_deploy.images.resample import Resampler
from swin_deploy.tasks.base import Limit, Task
from swin_deploy.tasks.drawing import in_false_colour
from swin_deploy.tasks.stitching import PlaneStitcher
from swin_deploy.values.options import Limits
from swin_deploy.values.placement import Placement
from swin_deploy.values.spec import Array, Arrays

# The relative error that the picture of a difference shows as the brightest.
_LARGEST_SHOWN_ERROR = 0.1


@dataclass(frozen=True, eq=False)
class DepthMap:
    """`depth` is [rows, columns] of float32. Pixels for which the model gave nothing are NaN."""

    depth: Array


class Depth(Task[DepthMap]):
    name = "depth"
    columns: ClassVar[dict[str, Any]] = {"depth": {"min": float, "max": float}}
    limit_keywords = ("max_error",)

    def decode(self, outputs: Arrays, placement: Placement) -> DepthMap:
        return DepthMap(self._depth(outputs, placement))

    def stitcher(self, image: Image.Image | Array, channels: int) -> PlaneStitcher[DepthMap]:
        return PlaneStitcher(size_of(image), self._depth, DepthMap)

    def row(self, result: DepthMap) -> dict[str, Any]:
        return {"depth": {"min": float(np.nanmin(result.depth)), "max": float(np.nanmax(result.depth))}}

    def describe(self, row: dict[str, Any]) -> list[str]:
        return [f"depth from {row['depth']['min']:.4g} to {row['depth']['max']:.4g}"]

    @property
    def suffix(self) -> str:
        return ".tif"

    def write(self, result: DepthMap, file: IO[bytes]) -> None:
        write_tiff(file, result.depth)

    def draw(self, result: DepthMap, photograph: Image.Image) -> Image.Image:
        lowest = np.nanmin(result.depth)
        spread = (np.nanmax(result.depth) - lowest) or 1
        return Image.blend(photograph, in_false_colour((result.depth - lowest) / spread), 0.85)

    def difference(self, reference: DepthMap, result: DepthMap) -> Array:
        usual = np.nanmean(np.abs(reference.depth)) or 1
        return np.abs(result.depth - reference.depth) / (usual * _LARGEST_SHOWN_ERROR)

    def compare(self, reference: Arrays, outputs: Arrays, placement: Placement) -> Array:
        wanted, found = (self._depth(side, placement) for side in (reference, outputs))
        seen = ~np.isnan(wanted)
        return depth_errors(wanted[seen], found[seen])

    def measures(self, counts: Array) -> dict[str, float]:
        error, total = counts
        return {"relative_error": float(100 * error / total)} if total else {}

    def limits(self, asked: Limits) -> list[Limit]:
        return [Limit("relative_error", 3 if asked.max_error is None else asked.max_error, "--max-error", at_most=True)]

    def _depth(self, outputs: Arrays, placement: Placement) -> Array:
        (plane,), placement = self.placed_map(outputs, placement)
        return Resampler(plane.shape, placement, "bicubic")(plane, unseen=np.nan)


def depth_errors(wanted: Array, found: Array) -> Array:
    """The sums of the error and of the depth. Their ratio stays finite where a model gives 0, as for the sky."""
    return np.array([np.abs(found - wanted).sum(dtype=np.float64), np.abs(wanted).sum(dtype=np.float64)])
