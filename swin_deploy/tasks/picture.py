"""Upscaling and restoration: a picture from a picture."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import IO, Any, ClassVar

import numpy as np
from PIL import Image

from swin_deploy.images.decode import white_level
from swin_deploy.images.encode import write_png, write_tiff
from swin_deploy.images.preprocess import size_of
from swin_deploy.images.resample import Resampler, blended
from swin_deploy.images.tiles import Blender, Tile
from swin_deploy.tasks.base import Limit, Task, as_planes, sigmoid
from swin_deploy.values.measures import decibels
from swin_deploy.values.options import Limits
from swin_deploy.values.placement import Placement
from swin_deploy.values.spec import Array, Arrays

# The error, as a share of white, that the picture of a difference shows as the brightest.
_LARGEST_SHOWN_ERROR = 16 / 255
_MOST_PNG_BANDS = 4


@dataclass(frozen=True, eq=False)
class Picture:
    """`pixels` is [rows, columns, bands] of 8 or 16 bits, with any alpha last. `white` is the value of white.

    `profile` is the input's ICC colour profile, without which a viewer would show other colours.
    """

    pixels: Array
    white: float = 255
    has_alpha: bool = False
    profile: bytes | None = None

    @property
    def colours(self) -> Array:
        """The bands other than alpha, as floats from 0 to 1."""
        return (self.pixels[..., :-1] if self.has_alpha else self.pixels) / np.float32(self.white)


class Restoration(Task[Picture]):
    name = "image"
    columns: ClassVar[dict[str, Any]] = {"size": {"height": int, "width": int}}
    limit_keywords = ("min_psnr",)
    suits_synthetic_images = True

    def decode(self, outputs: Arrays, placement: Placement) -> Picture:
        return Picture(np.rint(255 * self.colours(outputs, placement)).astype(np.uint8))

    def stitcher(self, image: Image.Image | Array, channels: int) -> _Stitcher:
        return _Stitcher(self, image, channels)

    def row(self, result: Picture) -> dict[str, Any]:
        return {"size": {"height": result.pixels.shape[0], "width": result.pixels.shape[1]}}

    def describe(self, row: dict[str, Any]) -> list[str]:
        return [f"{row['size']['width']} wide and {row['size']['height']} high"]

    @property
    def suffix(self) -> str:
        return ".png" if self.decoding.classes in (1, 3, _MOST_PNG_BANDS) else ".tif"

    def write(self, result: Picture, file: IO[bytes]) -> None:
        if self.suffix == ".png":
            write_png(file, result.pixels, result.profile)
        else:
            write_tiff(file, result.pixels)

    def draw(self, result: Picture, photograph: Image.Image) -> Image.Image:
        pixels = np.rint(255 * result.colours).astype(np.uint8)
        return Image.fromarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]).convert("RGB")

    def difference(self, reference: Picture, result: Picture) -> Array:
        return np.abs(result.colours - reference.colours).max(axis=2) / _LARGEST_SHOWN_ERROR

    def compare(self, reference: Arrays, outputs: Arrays, placement: Placement) -> Array:
        return squared_errors(self.colours(reference, placement), self.colours(outputs, placement))

    def measures(self, counts: Array) -> dict[str, float]:
        error, values = counts
        return {"psnr": decibels(values, error)}

    def limits(self, asked: Limits) -> list[Limit]:
        return [Limit("psnr", 40 if asked.min_psnr is None else asked.min_psnr, "--min-psnr")]

    def colours(self, outputs: Arrays, placement: Placement) -> Array:
        """[rows, columns, channels] from 0 to 1, for the part of the input that is not padding."""
        planes = as_planes(self.output(outputs, "map"))
        scale = planes.shape[1] // placement.canvas[0]
        seen = placement.within_canvas
        top, left = (scale * start for start in seen.offset)
        pixels = planes[:, top : top + scale * seen.image[0], left : left + scale * seen.image[1]].transpose(1, 2, 0)
        if self.decoding.scale == "logits":
            pixels = sigmoid(pixels)
        elif self.decoding.scale == "input":
            pixels = pixels * np.array(self.preprocessing.std, np.float32) + np.array(
                self.preprocessing.mean, np.float32
            )
        return pixels.clip(0, 1)


class _Stitcher:
    """Blends tiles straight into pixels of the image's own depth. The model never sees alpha, which is resampled."""

    def __init__(self, task: Restoration, image: Image.Image | Array, channels: int) -> None:
        self._task = task
        self._size = size_of(image)
        self._alpha = _alpha_of(image, channels) if task.decoding.classes in (1, 3) else None
        self._profile = _rgb_profile(image) if task.decoding.classes == channels == 3 else None
        self._white = 255.0
        self._dtype: type[np.unsignedinteger[Any]] = np.uint8
        if isinstance(image, np.ndarray) and image.dtype != np.uint8:
            input_white = white_level(image, task.preprocessing.full_scale, "An image")
            keeps_its_levels = image.dtype.kind != "f" and input_white <= 65535
            self._white = input_white if keeps_its_levels else 65535.0
            self._dtype = np.uint16
        self._blender: Blender | None = None
        self._pixels = np.empty((0, 0, 0), self._dtype)

    def add(self, tile: Tile, outputs: Arrays) -> None:
        colours = self._task.colours(outputs, tile.placement)
        channels = colours.shape[2]
        if self._blender is None:
            scale = len(colours) // tile.placement.image[0]
            bands = channels if self._alpha is None else channels + 1
            self._blender = Blender(scale, channels)
            self._pixels = np.empty((scale * self._size[0], scale * self._size[1], bands), self._dtype)
        for rows, done in self._blender.add(tile, colours):
            self._pixels[rows, :, :channels] = np.rint(done * np.float32(self._white)).clip(0, math.floor(self._white))

    def result(self) -> Picture:
        if self._alpha is not None:
            self._add_alpha(self._alpha)
        return Picture(self._pixels, self._white, self._alpha is not None, self._profile)

    def _add_alpha(self, alpha: Array) -> None:
        """Alpha in whole numbers spans their type, whatever the white level of the colours."""
        opaque = np.iinfo(self._dtype).max
        factor = opaque / (1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max)
        resampler = Resampler(alpha.shape, Placement.filling(size_of(self._pixels)), "bicubic")
        for rows, columns in resampler.blocks():
            block = blended(alpha[rows.source, columns.source].astype(np.float32), rows, columns)
            self._pixels[rows.target, columns.target, -1] = np.rint(block * factor).clip(0, opaque)


def _rgb_profile(image: Image.Image | Array) -> bytes | None:
    """A profile's header names its colour space. One for grey or CMYK does not describe the converted pixels."""
    profile = image.info.get("icc_profile") if isinstance(image, Image.Image) else None
    return profile if isinstance(profile, bytes) and profile[16:20] == b"RGB " else None


def _alpha_of(image: Image.Image | Array, channels: int) -> Array | None:
    if isinstance(image, Image.Image):
        return np.asarray(image.getchannel("A")) if len(image.getbands()) > channels else None
    return image[..., -1] if image.shape[2] > channels else None


def squared_errors(wanted: Array, found: Array) -> Array:
    return np.array([np.square(found - wanted).sum(dtype=np.float64), wanted.size])
