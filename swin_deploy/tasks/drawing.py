"""Colours, and drawing on a photograph."""

from __future__ import annotations

import colorsys

import numpy as np
from PIL import Image

from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.images.preprocess import on_scale_of_255
from swin_deploy.support.arrays import Array

Colour = tuple[int, int, int]
Box = tuple[float, float, float, float]

# Steps of this share of a turn keep neighbouring classes far apart in hue.
_GOLDEN_RATIO = 0.618034
_RAMP = ((13, 8, 90), (140, 25, 160), (235, 110, 70), (250, 245, 120))


def bright_colour_of(index: int) -> Colour:
    red, green, blue = colorsys.hsv_to_rgb((0.55 + index * _GOLDEN_RATIO) % 1, 0.85, 0.95 - 0.2 * (index // 8 % 2))
    return round(255 * red), round(255 * green), round(255 * blue)


def palette() -> list[int]:
    """Class 0 is black, as it is most often the background."""
    return [0, 0, 0, *(level for index in range(1, 256) for level in bright_colour_of(index))]


def photograph_of(image: Image.Image | Array, settings: Preprocessing) -> Image.Image:
    """A new RGB image of 8 bits: the first three bands, or the first in grey."""
    if isinstance(image, Image.Image):
        return image.convert("RGB")
    bands = image[..., :3] if image.shape[2] >= 3 else image[..., :1]
    pixels = np.rint(on_scale_of_255(bands, settings)).clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0]).convert("RGB")


def in_false_colour(shares: Array) -> Image.Image:
    """Values from 0 to 1, from dark blue to yellow."""
    image = Image.fromarray((255 * np.nan_to_num(shares).clip(0, 1)).astype(np.uint8))
    stops = np.linspace(0, 255, len(_RAMP))
    ramp = np.stack([np.interp(range(256), stops, channel) for channel in zip(*_RAMP, strict=True)], axis=1)
    image.putpalette(ramp.astype(np.uint8).tobytes())
    return image.convert("RGB")


def tint(photograph: Image.Image, mask: Array, colour: Colour, corner: tuple[int, int] = (0, 0)) -> None:
    """`corner` is the x and the y at which the mask starts."""
    photograph.paste(colour, corner, mask=Image.fromarray(mask.astype(np.uint8) * np.uint8(128)))


def draw_box(photograph: Image.Image, box: Box, text: str, colour: Colour) -> None:
    from PIL import ImageDraw, ImageFont  # Their libraries take memory that most processes can do without.

    pen = ImageDraw.Draw(photograph)
    side = min(photograph.size)
    left, right = sorted(box[::2])
    top, bottom = sorted(box[1::2])
    pen.rectangle((left, top, right, bottom), outline=colour, width=max(side // 200, 1))
    font = ImageFont.load_default(max(side // 30, 9))
    text = " ".join(text.encode(errors="replace").decode().split())
    _, _, width, height = pen.textbbox((0, 0), text, font)
    left = max(min(left, photograph.width - width - 4), 0)
    top = max(top - height - 2, 0)
    pen.rectangle((left, top, left + width + 3, top + height + 1), fill=colour)
    pen.text((left + 2, top), text, "black", font)
