"""From users' images to a graph's input."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.bundle.signature import Signature
from swin_deploy.errors import InputError
from swin_deploy.images.decode import Decoded, Source, read_for_model, white_level
from swin_deploy.images.depth import Levels
from swin_deploy.images.header import Header
from swin_deploy.images.opening import WithTrimap
from swin_deploy.images.preprocess import normalise, size_of
from swin_deploy.images.trimaps import with_trimap
from swin_deploy.images.volumes import read_volume
from swin_deploy.support.arrays import Array

OneImage = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | Array
Images = OneImage | Iterable[OneImage | Source]


def listed(images: Images, batch_rank: int = 4) -> list[Source]:
    """One image or several, as a list. An array holds several if it is a batch, or has one axis of paths."""
    is_one_array = getattr(images, "ndim", 1) not in (1, batch_rank)
    is_one = is_one_array or isinstance(images, (str, bytes, bytearray, memoryview))
    several = images if isinstance(images, Iterable) and not is_one else [images]
    found: list[Source] = []
    for image in several:
        if isinstance(image, (str, os.PathLike)):
            found.append(Path(image))
        elif isinstance(image, (bytes, bytearray, memoryview)):
            found.append(bytes(image))
        elif isinstance(image, (Image.Image, np.ndarray, WithTrimap)):
            found.append(image)
        else:
            kind = type(image).__name__
            raise InputError(
                f"Image {len(found)} is a {kind}. Give a path, encoded bytes, a PIL image or a NumPy array."
            )
    if not found:
        raise InputError("There are no images. Give at least one.")
    return found


def read_input(
    source: Source,
    name: object,
    signature: Signature,
    settings: Preprocessing,
    levels: Levels,
    picture_channels: int | None = None,
    check: Callable[[Header], None] | None = None,
) -> Decoded:
    """An image or a volume before any resizing. If an image has more than 8 bits, its brightness is added to `levels`.

    The last two arguments are those of `read_for_model`.
    """
    if signature.takes_volumes:
        volume = read_volume(source, name, signature, settings)
        return Decoded(volume, Header(size_of(volume)))
    channels = signature.channels - 1 if settings.trimap else signature.channels
    decoded = read_for_model(
        source, name, channels, settings.full_scale, picture_channels, check, settings.bands, settings.background
    )
    image = decoded.image
    if isinstance(image, np.ndarray) and image.dtype != np.uint8:
        if signature.input_type == "uint8" and image.min() < 0:
            raise InputError(
                f"The image {name} has negative values, and this bundle takes bytes. Export without --input-type uint8."
            )
        levels.add(image[..., :channels], white_level(image, settings.full_scale, name))
    return with_trimap(decoded, source, name, settings.full_scale) if settings.trimap else decoded


def as_input(pixels: Array, signature: Signature, settings: Preprocessing) -> Array:
    """Pixels of the input's size, in the graph's layout and type."""
    if signature.input_type == "uint8":
        return as_bytes(pixels)
    return normalise(pixels[None], settings)[0]


def as_bytes(pixels: Array) -> Array:
    if pixels.dtype == np.uint8:
        return pixels
    return np.rint(pixels).clip(0, 255).astype(np.uint8)


def joined(parts: Sequence[Array], what: str) -> Array:
    """Concatenate batches. `what` names them in the error for batches of different shapes."""
    shapes = {part.shape[1:] for part in parts}
    if len(shapes) > 1:
        raise InputError(
            f"These images give {what} of {len(shapes)} shapes, as this bundle keeps each image's own size. "
            "Pass images of one size together."
        )
    return np.concatenate(parts)
