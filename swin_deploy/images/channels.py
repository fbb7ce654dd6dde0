"""Gives a decoded image the number of channels that the model takes."""

from __future__ import annotations

import numpy as np
from PIL import Image

from swin_deploy.errors import InputError
from swin_deploy.values.spec import Array

PILLOW_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# The weights of red, green and blue in grey, as in Pillow's own conversion.
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def match_image(image: Image.Image, channels: int, name: object, keep_alpha: bool = False) -> Image.Image | Array:
    """As `match_array`, for a Pillow image. An 8-bit grey, RGB or RGBA result stays a Pillow image."""
    if image.mode == "F" or image.mode.startswith("I"):
        return match_array(np.asarray(image)[..., None], channels, name)
    if keep_alpha and channels in (1, 3) and image.has_transparency_data:
        return image.convert("LA" if channels == 1 else "RGBA")
    if image.mode in ("P", "PA"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    if channels in (1, 3) or (image.mode, channels) == ("RGBA", 4):
        mode = PILLOW_MODES[channels]
        return image if image.mode == mode else image.convert(mode)
    if image.mode not in ("L", "LA", "RGBA"):
        image = image.convert("RGB")
    return match_array(np.atleast_3d(np.asarray(image)), channels, name)


def match_array(pixels: Array, channels: int, name: object, has_alpha: bool = False, keep_alpha: bool = False) -> Array:
    """Convert [rows, columns, bands] between grey and colour. No band is added or dropped, other than alpha.

    With `keep_alpha`, any alpha that the model does not take comes after the channels that it does.
    """
    is_float = pixels.dtype.kind == "f"
    if pixels.dtype.kind not in "uif" or (is_float and not np.isfinite(pixels).all()):
        raise ValueError(f"its {pixels.dtype} pixels are not all finite numbers")
    if has_alpha and pixels.shape[2] in (2, 4) and channels in (1, 3):
        colours = match_array(pixels[..., :-1], channels, name)
        return np.concatenate([colours, pixels[..., -1:]], axis=2) if keep_alpha else colours
    bands = pixels.shape[2]
    if (bands, channels) == (1, 3):
        return pixels.repeat(3, axis=2)
    if (bands, channels) == (3, 1):
        grey = pixels @ _LUMA[:, None]
        # Floats are clipped, or rounding could push a white of 1.0 above 1.
        grey = grey.clip(pixels.min(), pixels.max()) if is_float else np.rint(grey)
        return grey.astype(pixels.dtype)
    if bands != channels:
        noun = "channel" if bands == 1 else "channels"
        raise InputError(
            f"{name} has {bands} {noun}, and the model takes {channels}. "
            "Save the bands that the model was trained on, in the same order, as TIFF or .npy."
        )
    return pixels
