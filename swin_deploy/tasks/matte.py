"""Matting and background removal: how much of each pixel is the foreground."""

from __future__ import annotations

from dataclasses import dataclass
from typing import IO, Any, ClassVar

import numpy as np
from PIL import Image

from swin_deploy.bundle.limits import Limits
from swin_deploy.images.encode import write_png
from swin_deploy.images.placement import Placement
from swin_deploy.images.preprocess import size_of
from swin_deploy.images.resample import Resampler
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.tasks.base import Limit, Task, from_0_to_1
from swin_deploy.tasks.stitching import PlaneStitcher

_BACKDROP = (0, 177, 64)
# The error of alpha that the picture of a difference shows as the brightest.
_LARGEST_SHOWN_ERROR = 0.1


@dataclass(frozen=True, eq=False)
class Matte:
    """`alpha` is [rows, columns] of float32, from 0 for the background to 1. Pixels that a crop left out are 0."""

    alpha: Array


class Matting(Task[Matte]):
    name = "matte"
    columns: ClassVar[dict[str, Any]] = {"foreground": float}
    limit_keywords = ("max_error",)

    def decode(self, outputs: Arrays, placement: Placement) -> Matte:
        return Matte(self._alpha(outputs, placement))

    def stitcher(self, image: Image.Image | Array, channels: int) -> PlaneStitcher[Matte]:
        return PlaneStitcher(size_of(image), self._alpha, lambda alpha: Matte(alpha.clip(0, 1, out=alpha)))

    def row(self, result: Matte) -> dict[str, Any]:
        return {"foreground": float(result.alpha.mean(dtype=np.float64))}

    def describe(self, row: dict[str, Any]) -> list[str]:
        return [f"{row['foreground']:6.1%}  foreground"]

    def write(self, result: Matte, file: IO[bytes]) -> None:
        write_png(file, _as_image(result))

    def draw(self, result: Matte, photograph: Image.Image) -> Image.Image:
        return Image.composite(photograph, Image.new("RGB", photograph.size, _BACKDROP), _as_image(result))

    def difference(self, reference: Matte, result: Matte) -> Array:
        return np.abs(result.alpha - reference.alpha) / _LARGEST_SHOWN_ERROR

    def compare(self, reference: Arrays, outputs: Arrays, placement: Placement) -> Array:
        return alpha_errors(self._alpha(reference, placement), self._alpha(outputs, placement))

    def measures(self, counts: Array) -> dict[str, float]:
        error, pixels = counts
        return {"alpha_error": float(100 * error / pixels)}

    def limits(self, asked: Limits) -> list[Limit]:
        return [Limit("alpha_error", 1 if asked.max_error is None else asked.max_error, "--max-error", at_most=True)]

    def _alpha(self, outputs: Arrays, placement: Placement) -> Array:
        planes, placement = self.placed_map(outputs, placement)
        (plane,) = from_0_to_1(planes, self.decoding.scale, self.preprocessing)
        return Resampler(plane.shape, placement)(plane).clip(0, 1)


def alpha_errors(wanted: Array, found: Array) -> Array:
    return np.array([np.abs(found - wanted).sum(dtype=np.float64), wanted.size])


def _as_image(matte: Matte) -> Image.Image:
    levels = matte.alpha * np.float32(255)
    return Image.fromarray(np.rint(levels, out=levels).astype(np.uint8))
