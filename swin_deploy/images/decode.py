"""From a file to its pixels: upright, at their full bit depth, and with the model's number of channels."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from swin_deploy.errors import InputError, SwinDeployError, first_line
from swin_deploy.images.channels import with_channels, with_plain_bands
from swin_deploy.images.colour import deep_in_srgb, describes, in_srgb, profile_of
from swin_deploy.images.depth import stretched
from swin_deploy.images.header import Header
from swin_deploy.images.hidden import cover_hidden, missing_pixels
from swin_deploy.images.limits import check_size, lack_of_memory
from swin_deploy.images.opening import Source as Source
from swin_deploy.images.opening import open_image
from swin_deploy.images.png import is_scaled
from swin_deploy.support.arrays import Array


@dataclass(frozen=True, eq=False)
class Decoded:
    """An image as the model takes it, before any resizing.

    image: a Pillow image if it is an ordinary one of 8 bits, and otherwise an array of [rows, columns, bands].
    header: what is still true of it. The size is the upright one, and a profile that was applied is gone.
    missing: [rows, columns] of bool, if some pixels have no data.
    """

    image: Image.Image | Array
    header: Header
    missing: Array | None = None


def read_image(
    path: Source, channels: int, stretch: bool = True, name: object = None, keep_alpha: bool = False
) -> Image.Image | Array:
    """The values that a file, a file's bytes, or pixels in memory hold. Only CMYK goes through its colour profile.

    `stretch` means that the user gave no --full-scale, so a white level that the file states is scaled to 65535.
    With `keep_alpha`, an image that has alpha has one band more than `channels`. Messages call the image `name`.
    """
    name = path if name is None else name
    with _named_errors(name):
        stored = _stored(path, channels, stretch, name)
        return with_channels(stored.image, channels, name, stored.header.has_alpha, keep_alpha)


def read_for_model(
    source: Source,
    name: object,
    channels: int,
    full_scale: float | None,
    picture_channels: int | None = None,
    check: Callable[[Header], None] | None = None,
) -> Decoded:
    """An image in sRGB, which is what models are trained on. `check` may refuse it before it is decoded.

    Give `picture_channels` if the model makes a picture. The image then keeps its alpha, and its own colour space if
    the result can be in that too.
    """
    with _named_errors(name):
        decoded = _stored(source, channels, not full_scale, name, check)
        image = decoded.image
        header = decoded.header
        keeps_its_colours = channels == picture_channels and (channels != 1 or header.is_grey)
        if channels in (1, 3) and not keeps_its_colours:
            if profile := profile_of(header.chunks, header.profile, header.is_grey):
                if isinstance(image, Image.Image):
                    image = in_srgb(image, profile)
                else:
                    image = deep_in_srgb(image, white_level(image, full_scale, name), profile)
            header = replace(header, profile=None, chunks={})
        image = with_channels(image, channels, name, header.has_alpha, keep_alpha=bool(picture_channels))
        if picture_channels:
            image = _with_hidden_covered(image, channels, decoded.missing)
        return Decoded(image, header, decoded.missing)


def white_level(pixels: Array, full_scale: float | None, name: object) -> float:
    """The value that stands for white."""
    if pixels.dtype == np.uint8:
        return 255.0
    if full_scale:
        return full_scale
    if pixels.dtype.kind != "f":
        return 65535.0
    # The floats of a volume may have any range, as scans are often standardised.
    if pixels.ndim != 4 and not 0 <= pixels.min() <= pixels.max() <= 1:
        raise InputError(
            f"{name} has floating-point pixels from {pixels.min():g} to {pixels.max():g}. "
            "State the value of white with --full-scale."
        )
    return 1.0


@contextmanager
def _named_errors(name: object) -> Iterator[None]:
    try:
        yield
    except SwinDeployError:
        raise
    except MemoryError as error:
        raise lack_of_memory(name) from error
    except Exception as error:  # Each decoder raises errors of its own for a damaged file.
        cause = "it is in no known format" if isinstance(error, Image.UnidentifiedImageError) else first_line(error)
        raise InputError(f"Cannot read the image {name} ({cause}). Replace or remove it.") from error


def _stored(
    source: Source, channels: int, stretch: bool, name: object, check: Callable[[Header], None] | None = None
) -> Decoded:
    """The image with its own bands. Pixels with no data are black."""
    with open_image(source, channels, stretch, name) as (header, decode):
        check_size(header, channels)
        if check:
            check(header)
        image = decode()

    profile = header.profile
    if isinstance(image, Image.Image):
        if image.mode == "CMYK":
            image = in_srgb(image, profile)
            profile = None
        image = with_plain_bands(image)
    if isinstance(image, Image.Image) and header.no_data is not None:
        image = np.atleast_3d(np.array(image))
    if isinstance(image, Image.Image):
        size = (image.height, image.width)
        is_grey = image.mode in ("L", "LA")
    else:
        size = image.shape[:2]
        is_grey = image.shape[2] == (2 if header.has_alpha else 1)

    missing = None
    bits = None
    if isinstance(image, np.ndarray):
        if header.no_data is not None:
            missing = missing_pixels(image[..., :-1] if header.has_alpha else image, header.no_data)
            if missing.all():
                raise ValueError("none of its pixels has data")
            if missing.any():
                image = np.where(missing[..., None], image.dtype.type(0), image)
            else:
                missing = None
        if stretch and header.bits and not (header.may_be_scaled and is_scaled(image, header.bits)):
            image, bits = stretched(image, header.bits, header.has_alpha)

    header = replace(
        header,
        size=size,
        orientation=1,
        is_grey=is_grey,
        profile=profile if describes(profile, "L" if is_grey else "RGB") else None,
        bits=bits,
        no_data=None if missing is None else header.no_data,
    )
    return Decoded(image, header, missing)


def _with_hidden_covered(image: Image.Image | Array, channels: int, missing: Array | None) -> Image.Image | Array:
    hidden = missing
    if (alpha := alpha_of(image, channels)) is not None:
        hidden = alpha == 0 if missing is None else missing | (alpha == 0)
    if hidden is None or not hidden.any():
        return image
    pixels = np.array(image)
    cover_hidden(pixels[..., :channels], hidden)
    return pixels


def alpha_of(image: Image.Image | Array, channels: int) -> Array | None:
    """The band that comes after the model's channels, if there is one."""
    if isinstance(image, Image.Image):
        return np.asarray(image.getchannel("A")) if len(image.getbands()) > channels else None
    return image[..., -1] if image.shape[2] > channels else None
