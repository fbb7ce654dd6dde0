"""Depth estimation: a number for every pixel, in the model's own units."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Any, ClassVar

import numpy as np
from PIL import Image

from swin_deploy.images.encode import write_tiff
from swin_deploy.images.geotiff import Raster
from swin_deploy.images.header import Header
from swin_deploy.images.placement import Placement
from swin_deploy.images.resample import Resampler
from swin_deploy.images.tiles import Blender, Tile
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.tasks.base import Stitcher, Task
from swin_deploy.tasks.drawing import in_false_colour
from swin_deploy.tasks.results import MapResult

# The relative error that the picture of a difference shows as the brightest.
_LARGEST_SHOWN_ERROR = 0.1
# A tile has a scale of its own if changing that leaves under this share of its difference from its neighbours.
_LEFT_BY_ALIGNING = 0.5


@dataclass(frozen=True, eq=False)
class DepthMap(MapResult):
    """`depth` is [rows, columns] of float32. Pixels for which the model gave nothing are NaN."""

    depth: Array

    def to_dict(self) -> dict[str, Any]:
        return _range_of(self.depth)

    @property
    def suffix(self) -> str:
        return ".tif"

    def write(self, file: IO[bytes]) -> None:
        write_tiff(file, self.depth)

    def raster(self) -> Raster:
        return Raster(self.depth[..., None], no_data=np.nan)


class Depth(Task[DepthMap]):
    name = "depth"
    columns: ClassVar[dict[str, Any]] = {"depth": {"min": float, "max": float}}
    limit_keywords = ("max_error",)
    default_limits: ClassVar = {"relative_error": 3}

    def decode(self, outputs: Arrays, placement: Placement) -> DepthMap:
        return DepthMap(self._depth(outputs, placement))

    def stitcher(
        self, image: Image.Image | Array, channels: int, header: Header | None = None, in_strips: bool = False
    ) -> Stitcher[DepthMap]:
        """Many models give each input a scale and a zero of its own. Each tile gets those of the tiles before it."""
        blender = Blender(in_strips=in_strips)
        earlier: list[tuple[Tile, Array]] = []

        def add(tile: Tile, outputs: Arrays) -> None:
            depth = self._depth(outputs, tile.placement)
            if tile.missing is not None:
                depth[tile.missing] = np.nan
            earlier[:] = [each for each in earlier if each[0].rows.stop > tile.rows.start]
            near = [each for each in earlier if abs(each[0].columns.start - tile.columns.start) < tile.columns.side]
            if near:
                own = np.concatenate([_shared(depth, tile, other) for other, _ in near])
                theirs = np.concatenate([_shared(plane, other, tile) for other, plane in near])
                if (has_data := ~np.isnan(own)).any():
                    depth = _aligned(depth, own[has_data], theirs[has_data])
            earlier.append((tile, depth))
            blender.add(tile, depth[..., None])

        return Stitcher(add, lambda: DepthMap(blender.whole[..., 0]))

    def without_missing(self, result: DepthMap, missing: Array) -> DepthMap:
        result.depth[missing] = np.nan
        return result

    def joined(self, strips: Sequence[tuple[dict[str, Any], int]]) -> dict[str, Any]:
        return _range_of(np.array([list(row["depth"].values()) for row, _ in strips]))

    def describe(self, row: dict[str, Any]) -> list[str]:
        return [f"depth from {row['depth']['min']:.4g} to {row['depth']['max']:.4g}"]

    @property
    def suffix(self) -> str:
        return ".tif"

    def draw(self, result: DepthMap, photograph: Image.Image) -> Image.Image:
        lowest = np.nanmin(result.depth)
        spread = (np.nanmax(result.depth) - lowest) or 1
        return Image.blend(photograph, in_false_colour((result.depth - lowest) / spread), 0.85)

    def difference(self, reference: DepthMap, result: DepthMap) -> Array:
        usual = np.nanmean(np.abs(reference.depth)) or 1
        return np.abs(result.depth - reference.depth) / (usual * _LARGEST_SHOWN_ERROR)

    def compare_results(self, reference: DepthMap, result: DepthMap) -> Array:
        seen = ~(np.isnan(reference.depth) | np.isnan(result.depth))
        return depth_errors(reference.depth[seen], result.depth[seen])

    def measures(self, counts: Array) -> dict[str, float]:
        error, total = counts
        return {"relative_error": float(100 * error / total)} if total else {}

    def _depth(self, outputs: Arrays, placement: Placement) -> Array:
        (plane,), placement = self.placed_map(outputs, placement)
        return Resampler(plane.shape, placement, "bicubic")(plane, unseen=np.nan)


def _range_of(depth: Array) -> dict[str, Any]:
    """Unlike `nanmin`, these give no warning for a strip that has no data."""
    return {"depth": {"min": float(np.fmin.reduce(depth, None)), "max": float(np.fmax.reduce(depth, None))}}


def _shared(plane: Array, tile: Tile, other: Tile) -> Array:
    """A tile's values at the pixels that another tile covers too."""
    spans = zip(tile.spans, other.spans, strict=True)
    return plane[*(slice(max(b.start - a.start, 0), b.stop - a.start) for a, b in spans)].ravel()


def _aligned(depth: Array, own: Array, theirs: Array) -> Array:
    """`depth`, scaled and shifted so that `own` has the mean and spread of `theirs`, if that explains their gap."""
    factor = theirs.std() / own.std() if min(own.std(), theirs.std()) > 1e-4 * np.abs(theirs).mean() else 1
    shift = theirs.mean() - factor * own.mean()
    if np.abs(factor * own + shift - theirs).mean() < _LEFT_BY_ALIGNING * np.abs(own - theirs).mean():
        return factor * depth + shift
    return depth


def depth_errors(wanted: Array, found: Array) -> Array:
    """The sums of the error and of the depth. Their ratio stays finite where a model gives 0, as for the sky."""
    return np.array([np.abs(found - wanted).sum(dtype=np.float64), np.abs(wanted).sum(dtype=np.float64)])
