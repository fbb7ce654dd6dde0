"""Gives a decoded image the number of channels that the model takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.errors import InputError
from swin_deploy.images.header import Header
from swin_deploy.support.arrays import Array

_PILLOW_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# The weights of red, green and blue in grey, as in Pillow's own conversion.
LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def with_plain_bands(image: Image.Image) -> Image.Image | Array:
    """An image in one of the modes L, LA, RGB and RGBA or, if it has more than 8 bits, as an array."""
    if image.mode == "F" or image.mode.startswith("I"):
        return np.asarray(image)[..., None]
    is_grey = image.mode in ("1", "L", "LA", "La")
    if image.mode in ("P", "PA"):
        palette = np.reshape(image.getpalette() or (), (-1, 3))
        used = palette[np.flatnonzero(image.histogram()[: len(palette)])]
        is_grey = bool((used == used[:, :1]).all()) and not image.info.get("icc_profile")  # That would be for RGB.
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    mode = ("L" if is_grey else "RGB") + ("A" if image.has_transparency_data else "")
    return image if image.mode == mode else image.convert(mode)


def check_bands(settings: Preprocessing, channels: int) -> None:
    """One band will also do for a model that takes colour."""
    wanted = channels - 1 if settings.trimap else channels
    if settings.bands and len(settings.bands) != wanted and (len(settings.bands), wanted) != (1, 3):
        raise InputError(f"--bands names {len(settings.bands)} bands, and the model takes {wanted}. Name as many.")


def with_bands(
    image: Image.Image | Array, header: Header, bands: Sequence[int], channels: int, name: object
) -> tuple[Array, Header]:
    """These bands, which count from 1. Alpha follows them, unless it is one of them or would serve nothing."""
    pixels = np.atleast_3d(np.asarray(image))
    count = pixels.shape[2]
    if max(bands) > count:
        raise InputError(f"--bands asks for band {max(bands)}, and {name} has only {count}. Bands count from 1.")
    has_alpha = (header.has_alpha or header.ends_in_alpha) and count not in bands
    has_alpha = has_alpha and (channels in (1, 3) or header.is_map)
    taken = [band - 1 for band in bands] + ([count - 1] if has_alpha else [])
    if taken != list(range(count)):  # A profile describes the bands as they were.
        header = replace(header, profile=None, chunks={})
    return pixels[..., taken], replace(header, has_alpha=has_alpha, ends_in_alpha=has_alpha)


def laid_on(image: Image.Image | Array, colour: Sequence[float], white: float) -> Image.Image | Array:
    """An image whose last band is alpha, on a colour from 0 to 1. `white` is the level of white in the image."""
    if isinstance(image, Image.Image):
        result = Image.new(image.mode.removesuffix("A"), image.size, tuple(round(255 * share) for share in colour))
        result.paste(image.convert(result.mode), mask=image.getchannel("A"))
        return result
    alpha = image[..., -1:]
    # Alpha may fill its type although the colours do not.
    opaque = 1 if image.dtype.kind == "f" else np.iinfo(image.dtype).max
    shares = (alpha / np.float32(white if opaque > 1 and alpha.max() <= white else opaque)).clip(0, 1)
    blend = image[..., :-1] * shares + white * np.array(colour, np.float32) * (1 - shares)
    return (blend if image.dtype.kind == "f" else np.rint(blend)).astype(image.dtype)


def with_channels(
    image: Image.Image | Array, channels: int, name: object, has_alpha: bool, keep_alpha: bool
) -> Image.Image | Array:
    """Convert between grey and colour. No band is added or dropped, other than alpha.

    With `keep_alpha`, any alpha that the model does not take comes after the channels that it does.
    A Pillow image must have plain bands. It stays a Pillow image if the result is grey, RGB or RGBA.
    """
    if isinstance(image, Image.Image):
        has_alpha = image.mode.endswith("A")
        if channels in (1, 3) or (channels == 4 and has_alpha):
            mode = _PILLOW_MODES[channels] + ("A" if keep_alpha and has_alpha and channels != 4 else "")
            return image if image.mode == mode else image.convert(mode)
    pixels = np.atleast_3d(np.asarray(image))
    is_float = pixels.dtype.kind == "f"
    if pixels.dtype.kind not in "uif" or (is_float and not np.isfinite(pixels).all()):
        raise ValueError(f"its {pixels.dtype} pixels are not all finite numbers")
    if has_alpha and pixels.shape[2] in (2, 4) and channels in (1, 3):
        colours = with_channels(pixels[..., :-1], channels, name, has_alpha=False, keep_alpha=False)
        return np.concatenate([colours, pixels[..., -1:]], axis=2) if keep_alpha else colours
    bands = pixels.shape[2]
    if (bands, channels) == (1, 3):
        return pixels.repeat(3, axis=2)
    if (bands, channels) == (3, 1):
        grey = pixels @ LUMA[:, None]
        # Floats are clipped, or rounding could push a white of 1.0 above 1.
        grey = grey.clip(pixels.min(), pixels.max()) if is_float else np.rint(grey)
        return grey.astype(pixels.dtype)
    if bands != channels:
        noun = "channel" if bands == 1 else "channels"
        raise InputError(
            f"{name} has {bands} {noun}, and the model takes {channels}. "
            "Save the bands that the model was trained on, in the same order, or pick them with --bands."
        )
    return pixels
