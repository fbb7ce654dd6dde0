"""Cutting a large image into overlapping tiles, and putting the tiles' results together."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from PIL import Image

from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.bundle.signature import Signature
from swin_deploy.errors import InputError
from swin_deploy.images.placement import Placement
from swin_deploy.images.preprocess import on_scale_of_255, padded, size_of, unlike_padding
from swin_deploy.images.scaling import padded_size
from swin_deploy.support.arrays import Array, Size

_USUAL_OVERLAP = 32


@dataclass(frozen=True)
class Span:
    """Where one row or one column of tiles lies along an axis, which has `length` pixels.

    The tiles cover `start` to `start + side`. `own` is the part that is nearer to their middle than to a neighbour's.
    """

    start: int
    side: int
    own: range
    neighbours: tuple[int, ...]
    length: int

    @property
    def stop(self) -> int:
        """The end of what the tiles cover of the image."""
        return min(self.start + self.side, self.length)

    def weights(self, scale: int = 1) -> Array:
        """For each pixel of a result `scale` times as large, these tiles' share in it. The shares add up to 1."""
        places = (np.arange(self.start * scale, self.stop * scale) + 0.5) / scale

        def trust(start: int) -> Array:
            """A tile knows least near its edges, so its weight grows with the cube of the distance from them."""
            return np.minimum(places - start, start + self.side - places).clip(0) ** 3

        return (trust(self.start) / sum(map(trust, self.neighbours))).astype(np.float32)


@dataclass(frozen=True)
class Tile:
    """Only a tile of a volume has `slices`. The model also sees `border` pixels on every side of the spans.

    missing: [rows, columns] of bool within the spans, once the tile has been read, if some pixels have no data.
    """

    rows: Span
    columns: Span
    slices: Span | None = None
    border: int = 0
    missing: Array | None = field(default=None, compare=False)

    @property
    def spans(self) -> tuple[Span, ...]:
        """In the order of the axes."""
        return (self.slices, self.rows, self.columns) if self.slices else (self.rows, self.columns)

    @property
    def placement(self) -> Placement:
        """That of the part of the image which the tile covers, taken as an image of its own."""
        size = tuple(span.stop - span.start for span in self.spans)
        canvas = tuple(span.side + 2 * self.border for span in self.spans)
        return Placement(size, size, canvas, (self.border,) * len(size))

    @property
    def stretches(self) -> list[slice]:
        """What the model sees of the image along each axis."""
        return [slice(max(s.start - self.border, 0), min(s.stop + self.border, s.length)) for s in self.spans]

    @property
    def ends_row(self) -> bool:
        return _following(self.columns) is None

    def without_border(self, seen: Array) -> Array:
        """The part within the spans, of an array that covers `stretches`."""
        sides = zip(self.spans, self.stretches, strict=True)
        return seen[*(slice(span.start - stretch.start, span.stop - stretch.start) for span, stretch in sides)]

    def with_missing(self, seen: Array | None) -> Tile:
        return self if seen is None else replace(self, missing=self.without_border(seen))


def tiles_of(
    size: Size, signature: Signature, settings: Preprocessing, step: int, overlap: int | None, border: int = 0
) -> Iterator[Tile]:
    """The tiles of an image, row by row. They start at multiples of `step` where the overlap allows it."""
    whole = padded_size(size, settings) if settings.keeps_every_pixel else size
    sides = signature.size
    seen = tuple(side + 2 * border for side in whole)
    if signature.sizes and seen[0] <= signature.sizes.max[0] and seen[1] <= signature.sizes.max[1]:
        sides = signature.sizes.holding(seen)
    sides = tuple(side - 2 * border for side in sides)
    check_overlap(overlap, signature)
    spans = (_spans(*lengths, step, overlap) for lengths in zip(size, whole, sides, strict=True))
    return (
        Tile(rows, columns, next(iter(slices), None), border) for *slices, rows, columns in itertools.product(*spans)
    )


def check_overlap(overlap: int | None, signature: Signature) -> None:
    if overlap is not None and overlap > min(signature.size) // 2:
        raise InputError(f"--overlap {overlap} is more than half of a tile. Give at most {min(signature.size) // 2}.")


def cut(image: Image.Image | Array, tile: Tile, channels: int, settings: Preprocessing) -> Array:
    """A tile's pixels, on a scale of 0 to 255. Past the image's edge they are padding."""
    return filled(part_of(image, tile.stretches), tile, channels, settings)


def filled(part: Image.Image | Array, tile: Tile, channels: int, settings: Preprocessing) -> Array:
    """As `cut`, from the part of the image that the tile sees."""
    border = tile.border
    pixels = on_scale_of_255(part, settings)[..., :channels]
    if border:
        pixels = np.pad(pixels, [*((max(border - span.start, 0), 0) for span in tile.spans), (0, 0)], "reflect")
    return padded(unlike_padding(pixels, settings), tile.placement.canvas, settings)


def central_tile(image: Image.Image | Array, size: Size) -> Image.Image | Array:
    """The middle of an image or a volume, no larger than this."""
    sides = zip(size_of(image), size, strict=True)
    middle = [slice(max((whole - side) // 2, 0), min((whole + side) // 2, whole)) for whole, side in sides]
    return part_of(image, middle)


def part_of(image: Image.Image | Array, stretches: list[slice]) -> Image.Image | Array:
    if isinstance(image, Image.Image):
        rows, columns = stretches
        return image.crop((columns.start, rows.start, columns.stop, rows.stop))
    return image[tuple(stretches)]


def _spans(length: int, whole: int, side: int, step: int, overlap: int | None) -> list[Span]:
    if overlap is None:
        overlap = max(min(_USUAL_OVERLAP, side // 4), side // 8)
    overlap = min(overlap, side // 2)
    stride = (side - overlap) // step * step or side - overlap
    starts = [0] if length <= side else [*range(0, whole - side, stride), whole - side]
    borders = [0, *((first + side + second) // 2 for first, second in itertools.pairwise(starts)), length]
    spans = []
    for index, start in enumerate(starts):
        own = range(min(borders[index], length), min(borders[index + 1], length))
        neighbours = tuple(starts[bisect.bisect_right(starts, start - side) : bisect.bisect_left(starts, start + side)])
        spans.append(Span(start, side, own, neighbours, length))
    return [span for span in spans if span.start < length]


class Blender:
    """Blends the results of overlapping tiles, which must come row by row. It holds one row of tiles at a time.

    It fills `whole`, [rows, columns, channels] of this type and within these bounds, and leaves its spare bands unset.
    With `in_strips`, that has only the rows which the latest row of tiles has finished.
    """

    whole: Array
    _band: Array

    def __init__(
        self,
        dtype: DTypeLike = np.float32,
        bounds: tuple[float, float] = (-math.inf, math.inf),
        spare_bands: int = 0,
        in_strips: bool = False,
    ) -> None:
        self._dtype = dtype
        self._bounds = bounds
        self._spare_bands = spare_bands
        self._in_strips = in_strips

    def add(self, tile: Tile, pixels: Array) -> None:
        """Take a tile's [rows, columns, channels], which may be a whole multiple of its size."""
        rows = tile.rows
        columns = tile.columns
        height, _, channels = pixels.shape
        scale = height // (rows.stop - rows.start)
        if not (rows.start or columns.start):
            self._band = np.zeros((height, columns.length * scale, channels), np.float32)
        weights = rows.weights(scale)[:, None] * columns.weights(scale)
        self._band[:height, columns.start * scale : columns.stop * scale] += pixels * weights[..., None]
        if tile.ends_row:
            self._finish(rows, scale)

    def _finish(self, rows: Span, scale: int) -> None:
        """Move the rows that no later tile covers from the band to `whole`."""
        band = self._band
        _, width, channels = band.shape
        done = band[: ((_following(rows) or rows.stop) - rows.start) * scale]
        if self._in_strips or not rows.start:
            height = len(done) if self._in_strips else rows.length * scale
            self.whole = np.empty((height, width, channels + self._spare_bands), self._dtype)
        if self.whole.dtype.kind != "f":
            np.rint(done, out=done)
        top = 0 if self._in_strips else rows.start * scale
        self.whole[top : top + len(done), :, :channels] = done.clip(*self._bounds, out=done)
        for row in range(len(band)):  # One at a time, or NumPy would copy the band.
            band[row] = band[row + len(done)] if row + len(done) < len(band) else 0


class Mosaic:
    """Takes each pixel from the tile in which it is most central. The last axes of `whole` are those of the image.

    With `in_strips`, `whole` has only the rows in which the latest row of tiles is the most central.
    """

    whole: Array

    def __init__(self, dtype: DTypeLike, planes: tuple[int, ...] = (), in_strips: bool = False) -> None:
        self._dtype = dtype
        self._planes = planes
        self._in_strips = in_strips

    def add(self, tile: Tile, decode: Callable[[Placement], Array]) -> None:
        """`decode` is given the placement of the tile's own part, so that it spends nothing on the rest."""
        size = tuple(len(span.own) for span in tile.spans)
        place: list[Any] = [slice(span.own.start, span.own.stop) for span in tile.spans]
        if self._in_strips:
            place[0] = slice(None)
            if not tile.columns.start:
                self.whole = np.empty((*self._planes, size[0], tile.columns.length), self._dtype)
        elif not any(span.start for span in tile.spans):
            self.whole = np.empty((*self._planes, *(span.length for span in tile.spans)), self._dtype)
        if all(size):
            offset = tuple(tile.border + span.own.start - span.start for span in tile.spans)
            self.whole[..., *place] = decode(Placement(size, size, tile.placement.canvas, offset))


def _following(span: Span) -> int | None:
    """Where the next tiles along the axis start."""
    if span.stop == span.length and not any(span.start < other < span.length for other in span.neighbours):
        return None
    return min((other for other in span.neighbours if other > span.start), default=span.stop)
