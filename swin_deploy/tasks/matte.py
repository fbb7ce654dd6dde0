"""Matting and background removal: how much of each pixel is the foreground."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Any, ClassVar

import numpy as np
from PIL import Image

from swin_deploy.images.encode import write_png
from swin_deploy.images.geotiff import Raster
from swin_deploy.images.header import Header
from swin_deploy.images.placement import Placement
from swin_deploy.images.resample import Resampler
from swin_deploy.images.tiles import Blender, Tile
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.tasks.base import Stitcher, Task, from_0_to_1
from swin_deploy.tasks.results import MapResult

_BACKDROP = (0, 177, 64)
# The error of alpha that the picture of a difference shows as the brightest.
_LARGEST_SHOWN_ERROR = 0.1


@dataclass(frozen=True, eq=False)
class Matte(MapResult):
    """`alpha` is [rows, columns] of float32, from 0 for the background to 1. Pixels that a crop left out are 0."""

    alpha: Array

    def to_dict(self) -> dict[str, Any]:
        return {"foreground": float(self.alpha.mean(dtype=np.float64))}

    @property
    def suffix(self) -> str:
        return ".png"

    def write(self, file: IO[bytes]) -> None:
        write_png(file, _as_image(self))

    def raster(self) -> Raster:
        return Raster(np.asarray(_as_image(self))[..., None])

    def for_lossy_file(self) -> Image.Image:
        return _as_image(self)


class Matting(Task[Matte]):
    name = "matte"
    columns: ClassVar[dict[str, Any]] = {"foreground": float}
    may_be_lossy = True
    limit_keywords = ("max_error",)
    default_limits: ClassVar = {"alpha_error": 1}

    def decode(self, outputs: Arrays, placement: Placement) -> Matte:
        return Matte(self._alpha(outputs, placement))

    def stitcher(
        self, image: Image.Image | Array, channels: int, header: Header | None = None, in_strips: bool = False
    ) -> Stitcher[Matte]:
        blender = Blender(bounds=(0, 1), in_strips=in_strips)

        def add(tile: Tile, outputs: Arrays) -> None:
            blender.add(tile, self._alpha(outputs, tile.placement)[..., None])

        return Stitcher(add, lambda: Matte(blender.whole[..., 0]))

    def without_missing(self, result: Matte, missing: Array) -> Matte:
        result.alpha[missing] = 0
        return result

    def joined(self, strips: Sequence[tuple[dict[str, Any], int]]) -> dict[str, Any]:
        total = sum(pixels for _, pixels in strips)
        return {"foreground": sum(row["foreground"] * pixels for row, pixels in strips) / total}

    def describe(self, row: dict[str, Any]) -> list[str]:
        return [f"{row['foreground']:6.1%}  foreground"]

    def draw(self, result: Matte, photograph: Image.Image) -> Image.Image:
        return Image.composite(photograph, Image.new("RGB", photograph.size, _BACKDROP), _as_image(result))

    def difference(self, reference: Matte, result: Matte) -> Array:
        return np.abs(result.alpha - reference.alpha) / _LARGEST_SHOWN_ERROR

    def compare_results(self, reference: Matte, result: Matte) -> Array:
        return alpha_errors(reference.alpha, result.alpha)

    def measures(self, counts: Array) -> dict[str, float]:
        error, pixels = counts
        return {"alpha_error": float(100 * error / pixels)}

    def _alpha(self, outputs: Arrays, placement: Placement) -> Array:
        planes, placement = self.placed_map(outputs, placement)
        (plane,) = from_0_to_1(planes, self.decoding.scale, self.preprocessing)
        return Resampler(plane.shape, placement)(plane).clip(0, 1)


def alpha_errors(wanted: Array, found: Array) -> Array:
    return np.array([np.abs(found - wanted).sum(dtype=np.float64), wanted.size])


def _as_image(matte: Matte) -> Image.Image:
    levels = matte.alpha * np.float32(255)
    return Image.fromarray(np.rint(levels, out=levels).astype(np.uint8))
