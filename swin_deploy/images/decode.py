"""From a file to its pixels: upright, at their full depth, and with the model's channel count."""

from __future__ import annotations

import io
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from swin_deploy.errors import InputError, SwinDeployError, first_line, require
from swin_deploy.values.spec import Array

# A phone's 200 megapixels fit.
MAX_FILE_PIXELS = 2**28
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_ORIENTATION, _BITS, _SAMPLES = 274, 258, 277
_lifting = threading.RLock()


Source = Path | bytes | Image.Image | Array


def read_image(path: Source, channels: int, stretch: bool = True, name: object = None) -> Image.Image | Array:
    """An ordinary image as Pillow holds it. A deeper one, or one of other bands, is [rows, columns, bands].

    It comes from a file, a file's bytes, or pixels in memory. `stretch` lets a PGM's own white level become 65535.
    """
    name = path if name is None else name
    try:
        if isinstance(path, Image.Image):
            _check_size(path.size)
            return _converted(ImageOps.exif_transpose(path) or path, channels, name)
        if isinstance(path, np.ndarray):
            if stretch and path.dtype.kind == "i":  # A list of numbers gives these, whatever their depth.
                raise ValueError(f"{path.dtype} does not say what is white; convert it to uint8 or uint16")
            return _array(path, channels, name)
        if isinstance(path, bytes):
            if path.startswith(b"\x93NUMPY"):
                return _array(np.load(io.BytesIO(path)), channels, name)
        elif path.suffix.lower() == ".npy":
            return _array(np.load(path, mmap_mode="r"), channels, name)
        return _picture(path, channels, stretch, name)
    except SwinDeployError:
        raise
    except Exception as error:  # Each decoder has errors of its own for a damaged file.
        cause = "it is in no known format" if isinstance(error, Image.UnidentifiedImageError) else first_line(error)
        raise InputError(f"Cannot read the image {name} ({cause}). Replace or remove it.") from error


def white_level(pixels: Array, full_scale: float | None, name: object) -> float:
    """The value that stands for white."""
    if pixels.dtype == np.uint8:
        return 255.0
    if full_scale or pixels.dtype.kind != "f":
        return full_scale or 65535.0
    if not 0 <= pixels.min() <= pixels.max() <= 1:
        raise InputError(
            f"{name} has floating-point pixels from {pixels.min():g} to {pixels.max():g}. "
            "State the value of white with --full-scale."
        )
    return 1.0


def open_image(path: Path, channels: int) -> Image.Image:
    """An image at 8 bits, for showing it."""
    image = read_image(path, channels)
    if isinstance(image, Image.Image):
        return image
    if channels not in _MODES:
        raise InputError(f"A picture has 1, 3 or 4 channels, not {channels}. Use read_image.")
    pixels = np.rint(image * (255 / white_level(image, None, path))).clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if channels == 1 else pixels)


def _opened(source: Path | bytes) -> Path | io.BytesIO:
    return io.BytesIO(source) if isinstance(source, bytes) else source


def _picture(path: Path | bytes, channels: int, stretch: bool, name: object) -> Image.Image | Array:
    try:
        with _pillows_limit_lifted():
            file: Any = Image.open(_opened(path))
    except Image.UnidentifiedImageError:
        if not (path[:2] in (b"II", b"MM") if isinstance(path, bytes) else path.suffix.lower() in (".tif", ".tiff")):
            raise
        return _tiff(path, channels, name)
    with file, _pillows_limit_lifted() if math.prod(file.size) > 2**26 else nullcontext():
        _check_size(file.size)
        if file.format == "TIFF" and not _pillow_reads_all(file):
            return _tiff(path, channels, name)
        coding = file.tile[0][3] if file.tile else None
        if file.format == "PPM" and file.mode == "RGB" and isinstance(coding, tuple) and coding[-1] > 255:
            raise ValueError("colour PPM would be cut to 8 bits; save it as PNG or TIFF")
        if file.format == "PNG" and coding in ("RGB;16B", "RGBA;16B", "LA;16B"):
            return _matched(_deep_png(path, coding), channels, "A" in coding, name)
        image = ImageOps.exif_transpose(file)
        assert image is not None
        if file.format == "PPM" and image.mode == "I" and isinstance(coding, tuple) and not stretch:
            image = Image.fromarray(np.rint(np.asarray(image) * (coding[-1] / 65535)).astype(np.uint16))
        return _converted(image, channels, name)


def _converted(image: Image.Image, channels: int, name: object) -> Image.Image | Array:
    if image.mode == "F" or image.mode.startswith("I"):
        return _matched(np.asarray(image)[..., None], channels, False, name)
    if image.mode in ("P", "PA"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    if channels in (1, 3) or (image.mode, channels) == ("RGBA", 4):
        return image if image.mode == _MODES[channels] else image.convert(_MODES[channels])
    image = image if image.mode in ("L", "LA", "RGBA") else image.convert("RGB")
    return _matched(np.atleast_3d(np.asarray(image)), channels, False, name)


def _pillow_reads_all(file: Any) -> bool:
    """Without a word, Pillow drops a TIFF's extra bands and further pages, and cuts deep colour to 8 bits."""
    bands, bits = file.tag_v2.get(_SAMPLES, 1), max(file.tag_v2.get(_BITS, (1,)))
    size, stacked = file.size, False
    if file.is_animated:  # A smaller page is a thumbnail.
        file.seek(1)
        stacked = file.size == size
        file.seek(0)
    return bands == len(file.getbands()) and file.mode != "RGBX" and (bits <= 8 or bands == 1) and not stacked


def _deep_png(path: Path | bytes, coding: str) -> Array:
    """Pillow keeps only the high byte of 16-bit colour. Told that the bytes are swapped, it keeps the low one."""

    def decoded(as_if: str) -> Array:
        file: Any
        with Image.open(_opened(path)) as file:
            tile = file.tile[0]
            file.tile = [tile._replace(args=as_if) if hasattr(tile, "_replace") else (*tile[:3], as_if)]
            return np.asarray(ImageOps.exif_transpose(file), np.uint16)

    if coding == "LA;16B":  # Its four bytes pass for one 8-bit colour.
        both = decoded("RGBA")
        return both[..., ::2] << 8 | both[..., 1::2]
    return decoded(coding) << 8 | decoded(coding.replace("16B", "16L"))


def _tiff(path: Path | bytes, channels: int, name: object) -> Array:
    tifffile = require("tifffile", f"Reading {name}")
    with tifffile.TiffFile(_opened(path)) as file:
        series, page = file.series[0], file.pages[0]
        _check_size((page.imagewidth, page.imagelength))
        if page.compression not in tifffile.TIFF.DECOMPRESSORS:
            require("imagecodecs", f"The compression of {name}")
        if page.photometric.name not in ("MINISBLACK", "RGB"):
            raise ValueError(f"its {page.photometric.name} colours are read only from one page of 8 bits")
        shape = [length for length in series.shape if length > 1]
        bands_last = series.shape[2:] == (channels,) and series.shape[0] != channels and channels > 1
        if series.kind == "shaped" and bands_last and page.samplesperpixel == 1:
            # Unless told that they are bands, tifffile writes [rows, columns, bands] as one page for each row.
            _check_size(series.shape[1::-1])
            return _matched(series.asarray(), channels, False, name)
        if len(shape) > 3 or math.prod(shape) > page.imagewidth * page.imagelength * max(channels, 4):
            raise ValueError(f"it has the shape {series.shape}, and the model takes one image of {channels} channels")
        pixels = series.asarray()
        if page.samplesperpixel > 1 or len(shape) == 3:
            pixels = np.moveaxis(pixels, [series.axes.index(axis) for axis in "YX"], [0, 1])
        pixels = pixels.reshape(*pixels.shape[:2], -1)
        if page.samplesperpixel not in (1, pixels.shape[2]) or (
            page.samplesperpixel == 1 and pixels.shape[2] not in (1, channels)
        ):
            raise ValueError(f"it has {len(series.pages)} pages, and the model takes one image of {channels} channels")
        # Orientations 5 to 8 swap the axes; each group of four then flips none, the columns, both or the rows.
        turn = int(page.tags.valueof(_ORIENTATION, 1)) - 1
        pixels = np.flip(pixels.swapaxes(0, 1) if turn >= 4 else pixels, ((), (1,), (0, 1), (0,))[turn % 4])
        return _matched(pixels, channels, any(page.extrasamples), name)


def _array(pixels: Array, channels: int, name: object) -> Array:
    if pixels.ndim not in (2, 3) or not pixels.size:
        raise ValueError(f"its shape {pixels.shape} is not that of one image")
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif pixels.shape[0] == pixels.shape[2] == channels:
        raise ValueError(f"either end of its shape {pixels.shape} could be the channels; save it as TIFF")
    elif pixels.shape[2] != channels and (pixels.shape[0] == channels or pixels.shape[0] < pixels.shape[2]):
        pixels = pixels.transpose(1, 2, 0)
    _check_size(pixels.shape[1::-1])
    return _matched(np.array(pixels), channels, False, name)


def _matched(pixels: Array, channels: int, alpha: bool, name: object) -> Array:
    """Grey and colour stand in for each other, and alpha may go. No other band is made up or dropped."""
    if pixels.dtype.kind not in "uif" or (pixels.dtype.kind == "f" and not np.isfinite(pixels).all()):
        raise ValueError(f"its {pixels.dtype} pixels are not all finite numbers")
    if alpha and pixels.shape[2] in (2, 4) and channels in (1, 3):
        pixels = pixels[..., :-1]
    bands = pixels.shape[2]
    if (bands, channels) == (1, 3):
        return pixels.repeat(3, axis=2)
    if (bands, channels) == (3, 1):
        grey = pixels @ _LUMA[:, None]
        return (grey.clip(pixels.min(), pixels.max()) if pixels.dtype.kind == "f" else np.rint(grey)).astype(
            pixels.dtype
        )
    if bands != channels:
        raise InputError(
            f"{name} has {bands} channel{'s' * (bands > 1)}, and the model takes {channels}. "
            "Save the model's own bands, in its order, as TIFF or .npy."
        )
    return pixels


def _check_size(size: tuple[int, ...]) -> None:
    if math.prod(size) > MAX_FILE_PIXELS:
        raise ValueError(f"it is {size[0]}x{size[1]}, and the limit is {MAX_FILE_PIXELS:,} pixels")


@contextmanager
def _pillows_limit_lifted() -> Iterator[None]:
    """Pillow's limit is lower than ours and is the whole process's, so it is put back."""
    with _lifting:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit
