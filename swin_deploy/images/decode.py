"""From a file to its pixels: upright, at their full bit depth, and with the model's number of channels."""

from __future__ import annotations

import io
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin

from swin_deploy.errors import InputError, SwinDeployError, first_line
from swin_deploy.images.channels import match_array, match_image
from swin_deploy.images.limits import check_size, open_with_pillow
from swin_deploy.images.tiff import read_tiff
from swin_deploy.values.spec import Array

Source = Path | bytes | Image.Image | Array


def read_image(
    path: Source, channels: int, stretch: bool = True, name: object = None, keep_alpha: bool = False
) -> Image.Image | Array:
    """Decode a file, a file's bytes, or pixels in memory. Messages call the image `name`.

    An ordinary 8-bit image is returned as a Pillow image, and any other as an array of [rows, columns, bands].
    `stretch` means that the user gave no --full-scale, so a PGM's own maximum value is scaled to 65535.
    With `keep_alpha`, an image that has alpha has one band more than `channels`.
    """
    name = path if name is None else name
    try:
        return _read(path, channels, stretch, name, keep_alpha)
    except SwinDeployError:
        raise
    except Exception as error:  # Each decoder raises errors of its own for a damaged file.
        cause = "it is in no known format" if isinstance(error, Image.UnidentifiedImageError) else first_line(error)
        raise InputError(f"Cannot read the image {name} ({cause}). Replace or remove it.") from error


def white_level(pixels: Array, full_scale: float | None, name: object) -> float:
    """The value that stands for white."""
    if pixels.dtype == np.uint8:
        return 255.0
    if full_scale:
        return full_scale
    if pixels.dtype.kind != "f":
        return 65535.0
    if not 0 <= pixels.min() <= pixels.max() <= 1:
        raise InputError(
            f"{name} has floating-point pixels from {pixels.min():g} to {pixels.max():g}. "
            "State the value of white with --full-scale."
        )
    return 1.0


def _read(source: Source, channels: int, stretch: bool, name: object, keep_alpha: bool) -> Image.Image | Array:
    if isinstance(source, Image.Image):
        check_size(*source.size)
        return match_image(ImageOps.exif_transpose(source) or source, channels, name, keep_alpha)
    if isinstance(source, np.ndarray):
        if stretch and source.dtype.kind == "i":  # np.array makes these from a list, whatever the image's bit depth.
            raise ValueError(f"{source.dtype} does not say what is white; convert it to uint8 or uint16")
        return _read_array(source, channels, name)
    if isinstance(source, bytes):
        if source.startswith(b"\x93NUMPY"):
            return _read_array(np.load(io.BytesIO(source)), channels, name)
        return _read_file(io.BytesIO(source), channels, stretch, name, keep_alpha)
    if source.suffix.lower() == ".npy":
        return _read_array(np.load(source, mmap_mode="r"), channels, name)
    with source.open("rb") as file:
        seekable: IO[bytes] = file if file.seekable() else io.BytesIO(file.read())  # It may be a pipe.
        return _read_file(seekable, channels, stretch, name, keep_alpha)


def _read_file(file: IO[bytes], channels: int, stretch: bool, name: object, keep_alpha: bool) -> Image.Image | Array:
    if file.read(4) in TiffImagePlugin.PREFIXES:
        return read_tiff(file, channels, name, keep_alpha)
    with open_with_pillow(file) as opened:
        # The arguments of Pillow's decoder: a PNG's raw mode, or a tuple that ends in a PNM's maximum value.
        decoder_arguments = opened.tile[0][3] if opened.tile else None
        if opened.format == "PNG" and decoder_arguments in ("RGB;16B", "RGBA;16B", "LA;16B"):
            pixels = _read_16_bit_png(file, decoder_arguments)
            return match_array(pixels, channels, name, has_alpha="A" in decoder_arguments, keep_alpha=keep_alpha)
        pnm_maximum = None
        if opened.format == "PPM" and isinstance(decoder_arguments, tuple):
            pnm_maximum = decoder_arguments[-1]
        if pnm_maximum and opened.mode == "RGB" and pnm_maximum > 255:
            raise ValueError("a colour PPM of more than 8 bits is not supported; save it as PNG or TIFF")
        image = opened
        image.load()
        ImageOps.exif_transpose(image, in_place=True)  # A copy would double the memory that a large image needs.
        if pnm_maximum and image.mode == "I" and not stretch:  # Undo Pillow's scaling to 65535.
            image = Image.fromarray(np.rint(np.asarray(image) * (pnm_maximum / 65535)).astype(np.uint16))
        return match_image(image, channels, name, keep_alpha)


def _read_16_bit_png(file: IO[bytes], raw_mode: str) -> Array:
    """Pillow keeps only the high byte of 16-bit colour. Told that the bytes are swapped, it keeps the low one."""

    def decode_as(mode: str) -> Array:
        with open_with_pillow(file) as image:
            tile = image.tile[0]
            image.tile = [tile._replace(args=mode) if hasattr(tile, "_replace") else (*tile[:3], mode)]
            return np.asarray(ImageOps.exif_transpose(image), np.uint16)

    if raw_mode == "LA;16B":  # The four bytes of a grey and alpha pixel can be read as one 8-bit RGBA pixel.
        all_bytes = decode_as("RGBA")
        high, low = all_bytes[..., ::2], all_bytes[..., 1::2]
    else:
        high, low = decode_as(raw_mode), decode_as(raw_mode.replace("16B", "16L"))
    return high << 8 | low


def _read_array(pixels: Array, channels: int, name: object) -> Array:
    """The channels may be the first axis or the last."""
    if pixels.ndim not in (2, 3) or not pixels.size:
        raise ValueError(f"its shape {pixels.shape} is not that of one image")
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    else:
        first, _, last = pixels.shape
        if first == last == channels:
            raise ValueError(f"either end of its shape {pixels.shape} could be the channels; save it as TIFF")
        if last != channels and (first == channels or first < last):
            pixels = pixels.transpose(1, 2, 0)
    check_size(pixels.shape[1], pixels.shape[0])
    return match_array(np.array(pixels), channels, name)
