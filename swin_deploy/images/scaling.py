"""The size that each rule of resizing gives an image, and where it lays it. Each rounds as its library does."""

from __future__ import annotations

import math
from fractions import Fraction

from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.bundle.sizes import SizeRange
from swin_deploy.images.placement import Placement
from swin_deploy.support.arrays import Size


def at_size(image: Size, canvas: Size, settings: Preprocessing) -> Placement:
    """The placement on the input of a graph that takes one size."""
    if settings.resize == "squash":
        return Placement(image, canvas, canvas)
    if settings.resize == "fit":
        return Placement(image, _fitted(image, canvas), canvas)
    if settings.resize == "square":
        return _in_square(image, canvas)
    if settings.resize == "edges":
        return Placement(image, _by_edges_within(image, canvas, settings), canvas)
    if settings.keeps_every_pixel:
        return Placement(image, image if _fits(image, canvas) else _fitted(image, canvas), canvas)
    if settings.resize == "thumbnail":
        scaled = _thumbnail(by_shorter_side(image, min(canvas)), canvas)
        return Placement(image, scaled, canvas, ((canvas[0] - scaled[0]) // 2, (canvas[1] - scaled[1]) // 2))
    return _cropped(image, canvas, settings)


def in_range(image: Size, sizes: SizeRange, settings: Preprocessing) -> Placement:
    """The placement for a graph that takes a range. An image that is too long for it is padded, never stretched."""
    if settings.keeps_every_pixel:
        scaled = image if _fits(image, sizes.max) else _fitted(image, sizes.max)
        return Placement(image, scaled, sizes.holding(padded_size(scaled, settings)))
    scaled = _scaled_into_range(processor_size(image, settings), sizes)
    return Placement(image, scaled, sizes.holding(scaled))


def processor_size(size: Size, settings: Preprocessing) -> Size:
    """The size that a transformers image processor would resize to, or else a torchvision detector."""
    if settings.round_down and settings.shortest_edge and settings.longest_edge:
        factor = min(Fraction(settings.shortest_edge, min(size)), Fraction(settings.longest_edge, max(size)))
        return max(int(size[0] * factor), 1), max(int(size[1] * factor), 1)
    short, long = sorted(size)
    exact = float(settings.shortest_edge or short)
    if settings.longest_edge and long / short * exact > settings.longest_edge:
        exact = settings.longest_edge * short / long
    if round(exact) != short:
        long = int(exact * long / short)
        short = max(round(exact), 1)
    return _rounded_up((short, long) if size[0] <= size[1] else (long, short), settings)


def padded_size(size: Size, settings: Preprocessing) -> Size:
    """The size that the model's library mirrors an image out to."""
    if settings.resize == "mirror":
        size = (size[0] + 1, size[1] + 1)
    return _rounded_up(size, settings)


def by_shorter_side(size: Size, side: int) -> Size:
    long = int(side * max(size) / min(size))
    return (side, long) if size[0] <= size[1] else (long, side)


def _fits(size: Size, canvas: Size) -> bool:
    return size[0] <= canvas[0] and size[1] <= canvas[1]


def _fitted(size: Size, canvas: Size) -> Size:
    factor = min(canvas[0] / size[0], canvas[1] / size[1])
    return max(int(size[0] * factor + 0.5), 1), max(int(size[1] * factor + 0.5), 1)


def _in_square(image: Size, canvas: Size) -> Placement:
    side = max(image)
    starts = []
    lengths = []
    remainders = []
    for own, whole in zip(image, canvas, strict=True):
        start = (side - own) // 2 * whole / side
        length = own * whole / side
        starts.append(min(round(start), whole - 1))
        lengths.append(max(round(start + length) - starts[-1], 1))
        remainders.append((start - starts[-1], length - lengths[-1]))
    return Placement(image, tuple(lengths), canvas, tuple(starts), tuple(remainders))


def _rounded_up(size: Size, settings: Preprocessing) -> Size:
    step = settings.size_divisor or 1
    return tuple(math.ceil(side / step) * step for side in size)


def _by_edges_within(image: Size, canvas: Size, settings: Preprocessing) -> Size:
    """The processor's own size if that fills the canvas one way, and otherwise the nearest that does."""
    size = processor_size(image, settings)
    if _fits(size, canvas) and (size[0] == canvas[0] or size[1] == canvas[1]):
        return size
    height, width = map(min, _rounded_up(_fitted(image, canvas), settings), canvas)
    return height, width


def _thumbnail(size: Size, canvas: Size) -> Size:
    height, width = map(min, size, canvas)
    if (height, width) == size:
        return size
    if size[0] > size[1]:
        width = int(size[1] * height / size[0])
    elif size[1] > size[0]:
        height = int(size[0] * width / size[1])
    return max(height, 1), max(width, 1)


def _scaled_into_range(size: Size, sizes: SizeRange) -> Size:
    """Scale a size as little as possible, keeping its aspect ratio. If MIN and MAX conflict, MAX wins."""
    to_reach_min = max(sizes.min[0] / size[0], sizes.min[1] / size[1])
    to_reach_max = min(sizes.max[0] / size[0], sizes.max[1] / size[1])
    factor = min(max(to_reach_min, 1), to_reach_max)
    return max(round(size[0] * factor), 1), max(round(size[1] * factor), 1)


def _cropped(image: Size, canvas: Size, settings: Preprocessing) -> Placement:
    """Resize to a frame that is larger than the canvas, and keep its centre."""
    rows = math.floor(canvas[0] / settings.crop_fraction + 1e-6)
    columns = math.floor(canvas[1] / (settings.width_fraction or settings.crop_fraction) + 1e-6)
    if settings.resize == "border":
        ratio = max(image[0] / rows, image[1] / columns)
        scaled = (max(round(image[0] / ratio), 1), max(round(image[1] / ratio), 1))
    elif settings.resize == "squash-crop":
        scaled = (rows, columns)
    elif rows * image[1] >= columns * image[0]:
        scaled = (rows, rows * image[1] // image[0])
    else:
        scaled = (columns * image[0] // image[1], columns)
    to_integer = round if settings.crop_offset == "round" else math.floor

    def offset(margin: int) -> int:
        return margin // 2 if margin >= 0 else -to_integer(-margin / 2)

    return Placement(image, scaled, canvas, (offset(canvas[0] - scaled[0]), offset(canvas[1] - scaled[1])))
