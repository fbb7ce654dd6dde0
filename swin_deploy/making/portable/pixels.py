"""From a picture's bytes to the model's input, as `images/preprocess.py` and `images/tiles.py` do it."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.bundle.sizes import size_text
from swin_deploy.exporters.builder import Graph
from swin_deploy.images.preprocess import fill_colour, padding_of
from swin_deploy.making.portable import placing
from swin_deploy.making.portable.numbers import Number, checked, integers, length_of, taken, where
from swin_deploy.making.portable.placing import Axes, Sides
from swin_deploy.making.portable.resampling import antialiased, interpolated
from swin_deploy.support.arrays import Array, Size


def model_input(g: Graph, image: str, manifest: Manifest) -> tuple[str, Axes]:
    """One image in the layout and type that the bundle's graph takes, and where the picture lies in it."""
    height, width = _sides(g, image)
    image = checked(g, image, height.at_most(width) > 0, "the picture must have at least one pixel")
    pixels, axes = _as_one_tile(g, image, manifest) if manifest.task == "image" else _placed(g, image, manifest)
    if manifest.signature.input_type == "uint8":
        return g.op("Cast", g.op("Round", pixels), to=ir.DataType.UINT8), axes
    settings = manifest.preprocessing
    mean, std = (255 * np.array(part, np.float32).reshape(-1, 1, 1) for part in (settings.mean, settings.std))
    planes = g.op("Div", g.op("Sub", g.op("Transpose", pixels, perm=[2, 0, 1]), mean), std)
    return g.op("Gather", planes, [2, 1, 0]) if settings.bgr else planes, axes


def largest_picture(manifest: Manifest) -> Size | None:
    """A model that gives pictures never shrinks its input. It takes what `results` would run as a single tile."""
    if manifest.task != "image":
        return None
    assert manifest.decoding
    settings = manifest.preprocessing
    sides = tuple(side - 2 * manifest.decoding.border for side in manifest.signature.largest_size)
    if not (manifest.signature.sizes and settings.keeps_every_pixel):
        return sides
    always_added = 1 if settings.resize == "mirror" else 0
    return tuple(side - side % (settings.size_divisor or 1) - always_added for side in sides)


def _sides(g: Graph, image: str) -> Sides:
    return length_of(g, image, 0), length_of(g, image, 1)


def _placed(g: Graph, image: str, manifest: Manifest) -> tuple[str, Axes]:
    signature = manifest.signature
    settings = manifest.preprocessing
    if signature.sizes:
        axes = placing.in_range(_sides(g, image), signature.sizes, settings)
        return _laid_out(g, _resized(g, image, axes, settings), axes, settings), axes
    if settings.turn:
        image = _turned_like(g, image, signature.size)
    size = _sides(g, image)
    axes = placing.at_size(size, signature.size, settings)
    if settings.resize == "square":
        return _squared(g, image, signature.size, settings), axes
    if settings.resize != "thumbnail":
        return _laid_out(g, _resized(g, image, axes, settings), axes, settings), axes
    between = placing.by_shorter_side(size, min(signature.size))
    scaled = tuple(axis.scaled for axis in axes)
    for before, after in ((size, between), (between, scaled)):
        image = _resized(g, image, placing.axes_of(before, after, after), settings)
    return _laid_out(g, image, axes, settings), axes


def _squared(g: Graph, image: str, canvas: Size, settings: Preprocessing) -> str:
    size = _sides(g, image)
    side = size[0].at_least(size[1])
    places = [side.range() - ((side - own) / 2).floor() for own in size]
    pixels = _filled(g, image, places, fill_colour(settings), np.uint8)
    narrow = (side, Number.of(g, canvas[1]))  # Pixels are rounded after each axis, so the columns must come first.
    pixels = _resized(g, pixels, placing.axes_of((side, side), narrow, narrow), settings)
    pixels = _resized(g, pixels, placing.axes_of(narrow, canvas, canvas), settings)
    return g.op("Cast", pixels, to=ir.DataType.FLOAT)


def _as_one_tile(g: Graph, image: str, manifest: Manifest) -> tuple[str, Axes]:
    largest = largest_picture(manifest)
    assert largest
    assert manifest.decoding
    settings = manifest.preprocessing
    border = manifest.decoding.border
    rule = f"the picture must be at most {size_text(largest)}, as this model never shrinks one"
    image = checked(g, image, placing.fits(_sides(g, image), largest), rule)
    size = _sides(g, image)
    canvas: Sides | Size = manifest.signature.size
    if sizes := manifest.signature.sizes:
        whole = placing.padded_size(size, settings) if settings.keeps_every_pixel else size
        canvas = placing.holding(tuple(side + 2 * border for side in whole), sizes)
    axes = placing.axes_of(size, size, canvas, (border, border))
    pixels = g.op("Cast", image, to=ir.DataType.FLOAT)
    if border:
        for index, side in enumerate(size):
            pixels = taken(g, pixels, _mirrored((side + border).range() - border, side, repeats_edge=False), index)
    return _padded(g, _unlike_padding(g, pixels, settings), axes, settings), axes


def _turned_like(g: Graph, image: str, canvas: Size) -> str:
    """The picture, turned clockwise if its longer side lies the other way than the canvas's."""
    height, width = _sides(g, image)
    turns = (height - width) * (canvas[0] - canvas[1]) < 0
    turned = g.op("Transpose", taken(g, image, height - 1 - height.range(), 0), perm=[1, 0, 2])
    values = g.op("Where", turns.is_true(), g.op("Reshape", turned, [-1]), g.op("Reshape", image, [-1]))
    return g.op("Reshape", values, integers(g, where(turns, width, height), where(turns, height, width), -1))


def _resized(g: Graph, image: str, axes: Axes, settings: Preprocessing) -> str:
    return antialiased(g, image, axes, settings.interpolation) if settings.antialias else interpolated(g, image, axes)


def _laid_out(g: Graph, pixels: str, axes: Axes, settings: Preprocessing) -> str:
    """The floats of the whole canvas, from the part of the scaled picture that lies on it."""
    pixels = _unlike_padding(g, g.op("Cast", pixels, to=ir.DataType.FLOAT), settings)
    if settings.keeps_every_pixel or settings.padding:
        return _padded(g, pixels, axes, settings)
    return _filled(g, pixels, [axis.canvas.range() - axis.on_canvas[0] for axis in axes], fill_colour(settings))


def _padded(g: Graph, pixels: str, axes: Axes, settings: Preprocessing) -> str:
    """ONNX's Pad has no `symmetric`, and mirrors only once."""
    way = padding_of(settings)
    places = [axis.canvas.range() for axis in axes]
    if way in ("mean", "black"):
        return _filled(g, pixels, places, 255 * np.array(settings.mean if way == "mean" else 0, np.float32))
    for index, own in enumerate(places):
        if way != "edge":
            own = _mirrored(own, length_of(g, pixels, index), repeats_edge=way == "symmetric")
        pixels = taken(g, pixels, own, index)
    return pixels


def _mirrored(places: Number, length: Number, repeats_edge: bool) -> Number:
    """The pixel that each place shows, where an axis and its mirror image alternate for ever."""
    period = length * 2 if repeats_edge else (length * 2 - 2).at_least(1)
    phase = places - (places / period).floor() * period
    return where(phase < length, phase, period - phase - int(repeats_edge))


def _filled(g: Graph, pixels: str, places: list[Number], colour: Array, dtype: DTypeLike = np.float32) -> str:
    """The pixels at these rows and columns, which are of this colour outside the picture."""
    rows, columns = ((own >= 0) * (own < side) for own, side in zip(places, _sides(g, pixels), strict=True))
    inside = _at_pixels(rows, columns)
    return g.op("Where", inside, taken(g, taken(g, pixels, places[0], 0), places[1], 1), colour.astype(dtype))


def _at_pixels(rows: Number, columns: Number) -> str:
    """[rows, columns, 1] of bool: where both conditions hold."""
    return rows.g.op("And", rows.reshaped(-1, 1, 1).is_true(), columns.reshaped(-1, 1).is_true())


def _unlike_padding(g: Graph, pixels: str, settings: Preprocessing) -> str:
    if not settings.masks_padding:
        return pixels
    fill = fill_colour(settings).astype(np.float32)
    last = g.op("Gather", g.op("Gather", pixels, np.array(-1)), np.array(-1))
    is_like = Number.of(g, g.op("ReduceMax", g.op("Abs", g.op("Sub", last, fill)), keepdims=0)) <= 0.75
    moved = g.op("ScatterElements", last, [0], np.rint(fill[:1]) + (1 if fill[0] < 128 else -1))
    rows, columns = ((side.range() >= side - 1) * is_like for side in _sides(g, pixels))
    return g.op("Where", _at_pixels(rows, columns), moved, pixels)
