"""Upscaling and restoration: a picture from a picture."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import IO, Any, ClassVar

import numpy as np
from PIL import Image

from swin_deploy.errors import InputError
from swin_deploy.images.channels import LUMA
from swin_deploy.images.colour import profile_of
from swin_deploy.images.decode import alpha_of, white_level
from swin_deploy.images.encode import write_png, write_tiff
from swin_deploy.images.geotiff import Raster
from swin_deploy.images.header import Header
from swin_deploy.images.hidden import missing_pixels
from swin_deploy.images.inputs import as_bytes
from swin_deploy.images.notices import Notices
from swin_deploy.images.placement import Placement
from swin_deploy.images.png import COLOUR_CHUNKS
from swin_deploy.images.position import Position
from swin_deploy.images.preprocess import size_of
from swin_deploy.images.resample import Resampler, blended
from swin_deploy.images.tiff import NO_DATA_TAG, PROFILE_TAG, WHITE_TAG
from swin_deploy.images.tiles import Blender, Tile
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.support.sqnr import decibels
from swin_deploy.tasks.base import Stitcher, Task, from_0_to_1
from swin_deploy.tasks.results import MapResult

# The error, as a share of white, that the picture of a difference shows as the brightest.
_LARGEST_SHOWN_ERROR = 16 / 255
_GREY_OR_RGB = (1, 3)


@dataclass(frozen=True, eq=False)
class Picture(MapResult):
    """`pixels` is [rows, columns, bands], with any alpha last. `white` is the value of white.

    The pixels have 8 or 16 bits, or the input's own type if those cannot hold its values.
    `profile` is the input's ICC colour profile and `chunks` are a PNG's colour chunks, without which a viewer would
    show other colours. `no_data` is the value of the pixels at which the input had no data, if there are any.
    """

    pixels: Array
    white: float = 255
    has_alpha: bool = False
    profile: bytes | None = None
    chunks: Mapping[bytes, bytes] = field(default_factory=dict)
    no_data: float | None = None

    @property
    def colour_bands(self) -> int:
        return self.pixels.shape[2] - 1 if self.has_alpha else self.pixels.shape[2]

    @property
    def suffix(self) -> str:
        """A PNG holds neither negative values nor missing ones, and takes a second or a fourth band for alpha."""
        has_gaps = self.no_data is not None or (self.missing is not None and not self.has_alpha)
        is_plain = self.pixels.dtype in (np.uint8, np.uint16) and not has_gaps
        return ".png" if is_plain and self.colour_bands in _GREY_OR_RGB else ".tif"

    @property
    def colours(self) -> Array:
        """The bands other than alpha, as floats from 0 to 1. Pixels with no data are black."""
        bands = self.pixels[..., : self.colour_bands]
        colours = bands / np.float32(self.white)
        if self.no_data is not None:
            colours[missing_pixels(bands, self.no_data)] = 0
        return colours

    @property
    def position(self) -> Position | None:
        header = self.header
        return header.position.enlarged(len(self.pixels) / header.size[0]) if header and header.position else None

    @property
    def notices(self) -> Notices:
        return self.header.notices if self.header else Notices()

    def to_dict(self) -> dict[str, Any]:
        return {"size": {"height": self.pixels.shape[0], "width": self.pixels.shape[1]}}

    def write(self, file: IO[bytes]) -> None:
        if self.suffix == ".png":
            write_png(file, self.pixels, self.profile, {**self.chunks, **self.notices.png_chunks()})
            return
        raster = self.raster()
        tags = list(raster.tags)
        if self.no_data is not None:
            tags.append((NO_DATA_TAG, "s", 0, f"{self.no_data:.17g}"))
        write_tiff(file, self.pixels, tags, raster.is_rgb, self.has_alpha, raster.dpi)

    def raster(self) -> Raster:
        tags = self.notices.tiff_tags()
        if self.profile:
            tags.append((PROFILE_TAG, 7, len(self.profile), self.profile))
        if self.header and self.header.bits:
            bands = self.pixels.shape[2]
            tags.append((WHITE_TAG, "H", bands, [int(self.white)] * bands))
        is_rgb = self.colour_bands == 3
        return Raster(self.pixels, self.no_data, is_rgb, self.has_alpha, tags=tags, dpi=self.notices.dpi)

    def for_lossy_file(self) -> Image.Image:
        if self.suffix != ".png":
            raise InputError("Only a TIFF holds this picture's bands, range or missing pixels. Ask for no format.")
        pixels = self.pixels
        if pixels.dtype != np.uint8:
            whites = [self.white] * self.colour_bands + ([65535] if self.has_alpha else [])
            pixels = as_bytes(pixels * (255 / np.array(whites, np.float32)))
        image = Image.fromarray(pixels if pixels.shape[2] > 1 else pixels[..., 0])
        chunks = {name: data for name, data in self.chunks.items() if name in COLOUR_CHUNKS}
        try:
            image.info["icc_profile"] = profile_of(chunks, self.profile, self.colour_bands == 1)
        except ValueError as error:
            raise InputError("Only a PNG states this picture's HDR or video colours. Ask for png.") from error
        return image


class Restoration(Task[Picture]):
    name = "image"
    columns: ClassVar[dict[str, Any]] = {"size": {"height": int, "width": int}}
    may_be_lossy = True
    limit_keywords = ("min_psnr",)
    default_limits: ClassVar = {"psnr": 40}
    suits_synthetic_images = True

    def decode(self, outputs: Arrays, placement: Placement) -> Picture:
        return Picture(np.rint(255 * self.colours(outputs, placement)).astype(np.uint8))

    def stitcher(
        self, image: Image.Image | Array, channels: int, header: Header | None = None, in_strips: bool = False
    ) -> Stitcher[Picture]:
        """Tiles are blended straight into pixels of the image's own depth. The model never sees alpha.

        With `in_strips`, the caller fills in alpha.
        """
        header = header or Header(size_of(image))
        classes = self.decoding.classes
        alpha = alpha_of(image, channels) if classes in _GREY_OR_RGB else None
        # A model of four channels may take alpha as one of them. Its fourth output is then alpha too.
        has_alpha = alpha is not None or (header.has_alpha and classes == channels == 4)
        keeps_its_colours = classes == channels and (classes in _GREY_OR_RGB or has_alpha)
        profile, chunks = (header.profile, header.chunks) if keeps_its_colours else (None, {})
        dtype, white, bounds = _levels(image, channels, self.preprocessing.full_scale, header)
        blender = Blender(dtype, bounds, spare_bands=0 if alpha is None else 1, in_strips=in_strips)

        def add(tile: Tile, outputs: Arrays) -> None:
            colours = (self.shares_of_white(outputs, tile.placement) * np.float32(white)).clip(*bounds)
            blender.add(tile, colours @ LUMA[:, None] if header.is_grey and classes == channels == 3 else colours)

        def result() -> Picture:
            if alpha is not None and not in_strips:
                add_alpha = repeat_alpha if header.is_map else _resample_alpha
                add_alpha(alpha, blender.whole)
            picture = Picture(blender.whole, white, has_alpha, profile, chunks, header.no_data)
            if header.no_data is not None:
                _keep_apart(picture.pixels[..., : picture.colour_bands], header.no_data)
            if header.bits:  # The result states its white level, as the image did.
                bits = [header.bits] * picture.colour_bands + ([16] if has_alpha else [])
                picture = replace(picture, chunks={**chunks, b"sBIT": bytes(bits)})
            return picture

        return Stitcher(add, result)

    def without_missing(self, result: Picture, missing: Array) -> Picture:
        """They get the image's own no-data value, or else black."""
        scale = len(result.pixels) // len(missing)
        blocks = result.pixels.reshape(len(missing), scale, -1, scale, result.pixels.shape[2])
        colours = blocks[..., : result.colour_bands]
        np.copyto(colours, result.no_data or 0, casting="unsafe", where=missing[:, None, :, None, None])
        return result

    def joined(self, strips: Sequence[tuple[dict[str, Any], int]]) -> dict[str, Any]:
        sizes = [row["size"] for row, _ in strips]
        return {"size": sizes[0] | {"height": sum(size["height"] for size in sizes)}}

    def describe(self, row: dict[str, Any]) -> list[str]:
        return [f"{row['size']['width']} wide and {row['size']['height']} high"]

    @property
    def suffix(self) -> str:
        return ".png" if self.decoding.classes in _GREY_OR_RGB else ".tif"

    def possible_suffixes(self, header: Header) -> list[str]:
        """Those that this image's result may have. For some types, its values decide."""
        if self.suffix == ".tif" and not (header.has_alpha and self.decoding.classes == 4):
            return [".tif"]
        is_plain = header.no_data is None and np.can_cast(header.dtype, np.uint16)
        return [".png"] if is_plain and self.suffix == ".png" else [".png", ".tif"]

    def draw(self, result: Picture, photograph: Image.Image) -> Image.Image:
        pixels = np.rint(255 * result.colours).astype(np.uint8)
        return Image.fromarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]).convert("RGB")

    def difference(self, reference: Picture, result: Picture) -> Array:
        return np.abs(result.colours - reference.colours).max(axis=2) / _LARGEST_SHOWN_ERROR

    def compare(self, reference: Arrays, outputs: Arrays, placement: Placement) -> Array:
        return squared_errors(self.colours(reference, placement), self.colours(outputs, placement))

    def compare_results(self, reference: Picture, result: Picture) -> Array:
        if reference.pixels.shape != result.pixels.shape:
            raise InputError("The two bundles give pictures of different sizes. Compare bundles of one scale.")
        return squared_errors(reference.colours, result.colours)

    def measures(self, counts: Array) -> dict[str, float]:
        error, values = counts
        return {"psnr": decibels(values, error)}

    def colours(self, outputs: Arrays, placement: Placement) -> Array:
        """[rows, columns, channels] from 0 to 1, for the part of the input that is not padding."""
        return self.shares_of_white(outputs, placement).clip(0, 1)

    def shares_of_white(self, outputs: Arrays, placement: Placement) -> Array:
        """As `colours`, with any values below black or above white."""
        planes, placement = self.placed_map(outputs, placement)
        scale = planes.shape[1] // placement.canvas[0]
        seen = placement.within_canvas
        top, left = (scale * start for start in seen.offset)
        part = planes[:, top : top + scale * seen.image[0], left : left + scale * seen.image[1]]
        return from_0_to_1(part, self.decoding.scale, self.preprocessing).transpose(1, 2, 0)


def _keep_apart(colours: Array, no_data: float) -> None:
    """Move by the least step whatever the model has given the no-data value, or it would be taken for a gap."""
    for row in colours:
        clashes = missing_pixels(row[None], no_data)[0, :, None] & (row == no_data)
        if row.dtype.kind == "f":
            row[clashes] = np.nextafter(row[clashes], 0 if no_data else 1)
        else:
            row[clashes] = no_data - 1 if no_data > 0 else no_data + 1


def repeat_alpha(alpha: Array, pixels: Array) -> None:
    """Put a map's alpha into the last band. It marks which pixels have data, so its edges stay sharp."""
    scale = len(pixels) // len(alpha)
    pixels[..., -1] = alpha.repeat(scale, axis=0).repeat(scale, axis=1)


def _resample_alpha(alpha: Array, pixels: Array) -> None:
    """Resample it into the last band. Alpha in whole numbers spans their type, whatever the white of the colours."""
    opaque, opaque_before = (1 if each.dtype.kind == "f" else np.iinfo(each.dtype).max for each in (pixels, alpha))
    for rows, columns in Resampler(alpha.shape, Placement.filling(size_of(pixels)), "bicubic").blocks():
        block = blended(alpha[rows.source, columns.source].astype(np.float32), rows, columns)
        block = (block * (opaque / opaque_before)).clip(0, opaque)
        pixels[rows.target, columns.target, -1] = block if pixels.dtype.kind == "f" else np.rint(block)


def _levels(
    image: Image.Image | Array, channels: int, full_scale: float | None, header: Header
) -> tuple[np.dtype[Any], float, tuple[float, float]]:
    """The type of a result's pixels, their white, and the range that they are held to. It takes in the image's own.

    A map keeps its type, whatever its values.
    """
    if isinstance(image, Image.Image) or image.dtype == np.uint8:
        return np.dtype(np.uint8), 255.0, (0, 255)
    if header.bits:
        return np.dtype(np.uint16), 2**header.bits - 1, (0, 2**header.bits - 1)
    white = white_level(image, full_scale, "An image")
    lowest = float(image[..., :channels].min())
    highest = max(float(image[..., :channels].max()), white)
    is_float = image.dtype.kind == "f"
    if lowest >= 0 and header.no_data is None and not header.is_map:
        if not is_float and highest <= 65535:
            return np.dtype(np.uint16), white, (0, math.floor(highest))
        if highest == white:
            return np.dtype(np.uint16), 65535.0, (0, 65535)
    if is_float:
        return np.promote_types(image.dtype, np.float32), white, (-math.inf, math.inf)
    limits = np.iinfo(image.dtype)
    # Blending is in float32, which rounds the largest 32-bit numbers up.
    return image.dtype, white, (limits.min, math.floor(limits.max * (1 - 2**-23) + 0.5))


def squared_errors(wanted: Array, found: Array) -> Array:
    return np.array([np.square(found - wanted).sum(dtype=np.float64), wanted.size])
