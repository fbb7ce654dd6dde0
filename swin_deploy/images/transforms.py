"""Calling the user's own evaluation transform."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
from PIL import Image

from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.bundle.signature import INPUT_NAME
from swin_deploy.errors import InputError, first_line
from swin_deploy.support.arrays import Array, Size

# In levels of 255, root mean square. It leaves room for resizing in floats and not in bytes.
MOST_LEVELS = 1.0


@dataclass(frozen=True)
class Processor:
    """A folder's own image processor, and the settings with which we mean to reproduce it.

    inexact: what it does that those settings do not.
    size: the one that it gives every image, if there is one.
    """

    name: str
    call: Callable[[Any], Any] = field(repr=False)
    preprocessing: Preprocessing
    inexact: str | None = None
    size: Size | None = None


Transform = Callable[[Any], Any]


class WrongSize(InputError):
    """The transform does not give the bundle's input size."""


def transformed(transform: Transform, image: Image.Image | Array, channels: int | None = None) -> Array:
    """Apply the transform, and return its result as [channels, height, width]. By default, those are the image's.

    The transform gets a PIL image if Pillow can hold the pixels, and otherwise the array.
    """
    given = image.copy()
    if isinstance(given, np.ndarray) and given.shape[2] == 1 and given.dtype in (np.uint8, np.uint16, np.float32):
        given = Image.fromarray(given[..., 0])
    elif isinstance(given, np.ndarray) and given.shape[2] in (3, 4) and given.dtype == np.uint8:
        given = Image.fromarray(given)
    try:
        if type(transform).__name__.startswith("VitMatteImageProcessor") and isinstance(given, Image.Image):
            result = cast(Any, transform)(given.convert("RGB"), trimaps=given.getchannel("A"))
        else:
            result = transform(given)
        if isinstance(result, Mapping):  # A transformers processor returns a mapping.
            result = result[INPUT_NAME]
        tensor = np.asarray(result)
    except Exception as error:
        kind = f"a PIL image of mode {given.mode}" if isinstance(given, Image.Image) else f"an array of {given.shape}"
        raise InputError(
            f"Your transform fails on {kind} ({type(error).__name__}: {first_line(error)}). "
            "It must take one image and return one tensor."
        ) from error
    if tensor.ndim == 4 and len(tensor) == 1:
        tensor = tensor[0]
    channels = channels or (len(image.getbands()) if isinstance(image, Image.Image) else image.shape[2])
    if tensor.ndim != 3 or len(tensor) != channels or tensor.dtype.kind != "f":
        raise InputError(
            f"Your transform gives {tensor.dtype} of shape {tensor.shape}. "
            f"It must give the model's input for one image: floats of shape ({channels}, height, width)."
        )
    return tensor.astype(np.float32)


def at_centre(planes: Array) -> Array:
    return planes[:, planes.shape[1] // 2, planes.shape[2] // 2]


def levels_between(ours: Array, theirs: Array, settings: Preprocessing) -> float:
    """The root mean square difference of two normalised images, in levels of 255."""
    if ours.shape != theirs.shape:
        return math.inf
    spread = 255 * np.reshape(settings.std[settings.channel_order], (-1, 1, 1))
    return float(np.sqrt(np.mean(np.square((ours - theirs) * spread))))
