"""Where a picture lies in the model's input: the rules of `images/scaling.py`, for a size that the graph reads."""

from __future__ import annotations

import math
from dataclasses import dataclass

from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.bundle.sizes import SizeRange
from swin_deploy.making.portable.numbers import Number, where
from swin_deploy.support.arrays import Size

Sides = tuple[Number, ...]


@dataclass(frozen=True)
class Axis:
    """One axis of a `Placement`."""

    image: Number
    scaled: Number
    canvas: Number
    offset: Number

    @property
    def on_canvas(self) -> tuple[Number, Number]:
        """Where the scaled picture starts and stops on the canvas."""
        return self.offset.at_least(0), (self.offset + self.scaled).at_most(self.canvas)

    @property
    def seen(self) -> tuple[Number, Number]:
        """The first of the picture's pixels that the model sees, and their number."""
        ratio = self.image / self.scaled
        start, stop = (((end - self.offset) * ratio).round() for end in self.on_canvas)
        start = start.at_most(self.image - 1)
        return start, (stop - start).at_least(1)


Axes = tuple[Axis, ...]


def axes_of(image: Sides, scaled: Sides | Size, canvas: Sides | Size, offset: Sides | Size = (0, 0)) -> Axes:
    g = image[0].g
    return tuple(Axis(*(Number.of(g, sides[axis]) for sides in (image, scaled, canvas, offset))) for axis in (0, 1))


def at_size(image: Sides, canvas: Size, settings: Preprocessing) -> Axes:
    if settings.resize == "squash":
        return axes_of(image, canvas, canvas)
    if settings.resize == "fit":
        return axes_of(image, _fitted(image, canvas), canvas)
    if settings.resize == "square":
        return _in_square(image, canvas)
    if settings.resize == "edges":
        return axes_of(image, _by_edges_within(image, canvas, settings), canvas)
    if settings.keeps_every_pixel:
        return axes_of(image, _shrunk_to_fit(image, canvas), canvas)
    if settings.resize == "thumbnail":
        scaled = _thumbnail(by_shorter_side(image, min(canvas)), canvas)
        offset = tuple(((whole - side) / 2).floor() for whole, side in zip(canvas, scaled, strict=True))
        return axes_of(image, scaled, canvas, offset)
    return _cropped(image, canvas, settings)


def in_range(image: Sides, sizes: SizeRange, settings: Preprocessing) -> Axes:
    if settings.keeps_every_pixel:
        scaled = _shrunk_to_fit(image, sizes.max)
        return axes_of(image, scaled, holding(padded_size(scaled, settings), sizes))
    scaled = _scaled_into_range(_processor_size(image, settings), sizes)
    return axes_of(image, scaled, holding(scaled, sizes))


def holding(size: Sides, sizes: SizeRange) -> Sides:
    """As `SizeRange.holding`."""
    if sizes.square:
        size = (size[0].at_least(size[1]),) * 2
    bounds = zip(_rounded_up(size, sizes.multiple), sizes.min, sizes.max, strict=True)
    return tuple(side.at_least(least).at_most(most) for side, least, most in bounds)


def padded_size(size: Sides, settings: Preprocessing) -> Sides:
    if settings.resize == "mirror":
        size = (size[0] + 1, size[1] + 1)
    return _rounded_up(size, settings.size_divisor)


def by_shorter_side(size: Sides, side: int) -> Sides:
    short, long = _sorted(size)
    return _oriented(Number.of(short.g, side), (long * side / short).floor(), size)


def fits(size: Sides, canvas: Size) -> Number:
    return (size[0] <= canvas[0]) * (size[1] <= canvas[1])


def _chosen(condition: Number, then: Sides, otherwise: Sides) -> Sides:
    return tuple(where(condition, first, second) for first, second in zip(then, otherwise, strict=True))


def _sorted(size: Sides) -> Sides:
    return size[0].at_most(size[1]), size[0].at_least(size[1])


def _oriented(short: Number, long: Number, like: Sides) -> Sides:
    return _chosen(like[0] <= like[1], (short, long), (long, short))


def _within(size: Sides, canvas: Size) -> Sides:
    return size[0].at_most(canvas[0]), size[1].at_most(canvas[1])


def _processor_size(size: Sides, settings: Preprocessing) -> Sides:
    short, long = _sorted(size)
    shortest = settings.shortest_edge
    longest = settings.longest_edge
    if settings.round_down and shortest and longest:
        return tuple((side * shortest / short).at_most(side * longest / long).floor().at_least(1) for side in size)
    exact = Number.of(short.g, shortest or short)
    if longest:
        exact = where(long / short * exact > longest, short * longest / long, exact)
    resized = (exact.round().at_least(1), (exact * long / short).floor())
    short, long = _chosen(exact.round().equals(short), (short, long), resized)
    return _rounded_up(_oriented(short, long, size), settings.size_divisor)


def _fitted(size: Sides, canvas: Size) -> Sides:
    factor = (canvas[0] / size[0]).at_most(canvas[1] / size[1])
    return tuple((side * factor + 0.5).floor().at_least(1) for side in size)


def _in_square(image: Sides, canvas: Size) -> Axes:
    side = image[0].at_least(image[1])
    starts = tuple(((side - own) / 2).floor() * whole / side for own, whole in zip(image, canvas, strict=True))
    lengths = tuple(own * whole / side for own, whole in zip(image, canvas, strict=True))
    return axes_of(image, lengths, canvas, starts)


def _shrunk_to_fit(size: Sides, canvas: Size) -> Sides:
    return _chosen(fits(size, canvas), size, _fitted(size, canvas))


def _rounded_up(size: Sides, step: int | None) -> Sides:
    return tuple((side / step).ceil() * step for side in size) if step else size


def _by_edges_within(image: Sides, canvas: Size, settings: Preprocessing) -> Sides:
    size = _processor_size(image, settings)
    fills = fits(size, canvas) * (size[0].equals(canvas[0]) + size[1].equals(canvas[1]))
    return _chosen(fills, size, _within(_rounded_up(_fitted(image, canvas), settings.size_divisor), canvas))


def _thumbnail(size: Sides, canvas: Size) -> Sides:
    height, width = _within(size, canvas)
    shrunk = (
        where(size[1] > size[0], (size[0] * width / size[1]).floor(), height).at_least(1),
        where(size[0] > size[1], (size[1] * height / size[0]).floor(), width).at_least(1),
    )
    return _chosen(fits(size, canvas), size, shrunk)


def _scaled_into_range(size: Sides, sizes: SizeRange) -> Sides:
    to_reach_min = (sizes.min[0] / size[0]).at_least(sizes.min[1] / size[1])
    to_reach_max = (sizes.max[0] / size[0]).at_most(sizes.max[1] / size[1])
    factor = to_reach_min.at_least(1).at_most(to_reach_max)
    return tuple((side * factor).round().at_least(1) for side in size)


def _cropped(image: Sides, canvas: Size, settings: Preprocessing) -> Axes:
    height, width = image
    rows = Number.of(height.g, math.floor(canvas[0] / settings.crop_fraction + 1e-6))
    columns = Number.of(height.g, math.floor(canvas[1] / (settings.width_fraction or settings.crop_fraction) + 1e-6))
    scaled: Sides = (rows, columns)
    if settings.resize == "border":
        ratio = (height / rows).at_least(width / columns)
        scaled = tuple((side / ratio).round().at_least(1) for side in image)
    elif settings.resize == "crop":
        by_rows = (rows, (rows * width / height).floor())
        by_columns = ((columns * height / width).floor(), columns)
        scaled = _chosen(rows * width >= columns * height, by_rows, by_columns)
    to_integer = Number.round if settings.crop_offset == "round" else Number.floor

    def offset(margin: Number) -> Number:
        return where(margin >= 0, (margin / 2).floor(), -to_integer(-margin / 2))

    return axes_of(image, scaled, canvas, (offset(canvas[0] - scaled[0]), offset(canvas[1] - scaled[1])))
