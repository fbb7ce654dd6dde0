"""From a file to its pixels: upright, at their full bit depth, and with the model's number of channels."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from swin_deploy.errors import InputError, SwinDeployError, first_line
from swin_deploy.images.channels import laid_on, with_bands, with_channels, with_plain_bands
from swin_deploy.images.colour import deep_in_srgb, describes, in_srgb, profile_of
from swin_deploy.images.depth import stretched
from swin_deploy.images.header import Header, Window
from swin_deploy.images.hidden import cover_hidden, missing_pixels
from swin_deploy.images.limits import check_size, lack_of_memory
from swin_deploy.images.opening import Source as Source
from swin_deploy.images.opening import open_image
from swin_deploy.images.png import is_scaled
from swin_deploy.support.arrays import Array

NO_DATA_AT_ALL = "none of its pixels has data"


@dataclass(frozen=True, eq=False)
class Decoded:
    """An image as the model takes it, before any resizing.

    image: a Pillow image if it is an ordinary one of 8 bits, and otherwise an array of [rows, columns, bands].
    header: what is still true of it. The size is the upright one, and a profile that was applied is gone.
    missing: [rows, columns] of bool, if some pixels have no data. Those pixels are black.
    """

    image: Image.Image | Array
    header: Header
    missing: Array | None = None

    def covered(self) -> Image.Image | Array:
        """The image for a model, with the colours around its missing pixels spread over them."""
        if self.missing is None or not self.missing.any():
            return self.image
        pixels = np.array(self.image)
        cover_hidden(pixels, self.missing)
        return pixels


def read_image(
    path: Source, channels: int, stretch: bool = True, name: object = None, keep_alpha: bool = False
) -> Image.Image | Array:
    """The values that a file, a file's bytes, or pixels in memory hold. Only CMYK goes through its colour profile.

    `stretch` means that the user gave no --full-scale, so a white level that the file states is scaled to 65535.
    With `keep_alpha`, an image that has alpha has one band more than `channels`. Messages call the image `name`.
    """
    name = path if name is None else name
    with named_errors(name):
        stored = _stored(path, channels, stretch, name)
        return with_channels(stored.image, channels, name, stored.header.has_alpha, keep_alpha)


def read_for_model(
    source: Source,
    name: object,
    channels: int,
    full_scale: float | None,
    picture_channels: int | None = None,
    check: Callable[[Header], None] | None = None,
    bands: Sequence[int] | None = None,
    background: Sequence[float] | None = None,
) -> Decoded:
    """An image in sRGB, which is what models are trained on. `check` may refuse it before it is decoded.

    Give `picture_channels` if the model makes a picture. The image then keeps its alpha, and its own colour space if
    the result can be in that too. `bands` are those to take, in order, and count from 1. Transparent pixels are laid
    on `background`, if that is given.
    """
    with named_errors(name):
        decoded = _stored(source, channels, not full_scale, name, check, bands)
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
        image = with_channels(image, channels, name, header.has_alpha, keep_alpha=bool(picture_channels or background))
        if background and alpha_of(image, channels) is not None:
            white = 255 if isinstance(image, Image.Image) else white_level(image[..., :-1], full_scale, name)
            image = laid_on(image, background, white)
        if picture_channels and not header.is_map:  # A map's transparent pixels are among its missing ones.
            image = _with_transparent_covered(image, channels)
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
def named_errors(name: object) -> Iterator[None]:
    """Turns the errors of reading an image into ours."""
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
    source: Source,
    channels: int,
    stretch: bool,
    name: object,
    check: Callable[[Header], None] | None = None,
    bands: Sequence[int] | None = None,
) -> Decoded:
    """The image with its own bands, or with these. Pixels with no data are black."""
    with open_image(source, channels, stretch, name) as (header, decode):
        _check_size(header, channels, source)
        if check:
            check(header)
        image = decode()
        gaps = [~header.read_mask()] if header.read_mask else []

    if isinstance(image, Image.Image):
        if image.mode == "P" and header.no_data is not None:  # The value is then an index into the palette.
            gaps.append(np.asarray(image) == header.no_data)
            header = replace(header, no_data=None)
        if image.mode == "CMYK":
            image = in_srgb(image, header.profile)
            header = replace(header, profile=None)
        image = with_plain_bands(image)
    if bands:
        image, header = with_bands(image, header, bands, channels, name)
    if (alpha := _alpha_of_map(image, header, channels)) is not None:
        gaps.append(alpha == 0)
        if channels not in (1, 3):  # Only grey and colour keep their alpha.
            image = np.asarray(image)[..., :-1]
            header = replace(header, has_alpha=False)
    if header.no_data is not None:
        image = np.atleast_3d(np.asarray(image))
        gaps.append(missing_pixels(image[..., :-1] if header.has_alpha else image, header.no_data))

    missing = np.any(gaps, axis=0) if any(gap.any() for gap in gaps) else None
    is_whole = not isinstance(source, Window)
    if missing is not None:
        if is_whole and missing.all():
            raise ValueError(NO_DATA_AT_ALL)
        pixels = np.atleast_3d(np.asarray(image))
        image = np.where(missing[..., None], pixels.dtype.type(0), pixels)

    bits = None
    if isinstance(image, Image.Image):
        size = (image.height, image.width)
        is_grey = image.mode in ("L", "LA")
    else:
        size = image.shape[:2]
        is_grey = image.shape[2] == (2 if header.has_alpha else 1)
        if stretch and header.bits and not (header.may_be_scaled and is_scaled(image, header.bits)):
            image, bits = stretched(image, header.bits, header.has_alpha)
            if not (bits or is_whole):  # Earlier windows have been scaled already.
                raise ValueError(f"it states {header.bits} bits, and has higher values; give --full-scale")

    header = replace(
        header,
        size=size,
        orientation=1,
        is_grey=is_grey,
        profile=header.profile if describes(header.profile, "L" if is_grey else "RGB") else None,
        bits=bits,
        no_data=None if is_whole and missing is None else header.no_data,
        read_mask=None,
        pages=(),
    )
    return Decoded(image, header, missing)


def _check_size(header: Header, channels: int, source: Source) -> None:
    try:
        check_size(header, channels)
    except ValueError as error:
        if header.pages and isinstance(source, Path):
            raise InputError(
                f"The image {source} is too large to read whole: {error}. "
                "`predict --tile` reads it by windows, if it has no --overlay or --format."
            ) from error
        raise


def _alpha_of_map(image: Image.Image | Array, header: Header, channels: int) -> Array | None:
    """On a map, alpha marks the pixels with no data. A band that the model takes is not alpha."""
    if not header.is_map:
        return None
    if isinstance(image, Image.Image):
        return np.asarray(image.getchannel("A")) if image.mode.endswith("A") and channels in (1, 3) else None
    is_spare = header.has_alpha if channels in (1, 3) else header.ends_in_alpha and image.shape[2] == channels + 1
    return image[..., -1] if is_spare else None


def _with_transparent_covered(image: Image.Image | Array, channels: int) -> Image.Image | Array:
    alpha = alpha_of(image, channels)
    if alpha is None or alpha.all():
        return image
    pixels = np.array(image)
    cover_hidden(pixels[..., :channels], alpha == 0)
    return pixels


def alpha_of(image: Image.Image | Array, channels: int) -> Array | None:
    """The band that comes after the model's channels, if there is one."""
    if isinstance(image, Image.Image):
        return np.asarray(image.getchannel("A")) if len(image.getbands()) > channels else None
    return image[..., -1] if image.shape[2] > channels else None
