"""Image files and folders as people keep them."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from swin_deploy.errors import InputError, first_line

_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
_SUFFIXES |= {".ppm", ".pgm", ".pnm"}
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def find_images(folder: Path) -> list[Path]:
    """Every image under a folder, in a fixed order. Hidden and other files are passed over."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give a folder of images.")
    found, visited = [], set()
    for root, folders, names in os.walk(folder, followlinks=True):
        visited.add(os.path.realpath(root))
        folders[:] = sorted(
            name for name in folders if name[0] != "." and os.path.realpath(Path(root, name)) not in visited
        )
        found += [Path(root, name) for name in names if name[0] != "." and Path(name).suffix.lower() in _SUFFIXES]
    if not found:
        raise InputError(f"{folder} holds no images. Give a folder with JPEG, PNG, TIFF, BMP or WebP files.")
    return sorted(found)


def open_image(path: Path, channels: int) -> Image.Image:
    """Decode an image upright, at 8 bits, with the model's channel count."""
    if channels not in _MODES:
        raise InputError(
            f"Image files give 1, 3 or 4 channels, and this model takes {channels}. "
            "Leave out the images, and pass arrays to runner.run."
        )
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
        if image.mode == "F":
            raise ValueError("floating-point pixels have no fixed range")
        if image.mode.startswith("I"):
            # Pillow's own conversion clips 16-bit values at 255 instead of scaling them.
            image = Image.fromarray(np.rint(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))
        return (image.convert("RGBA") if image.mode == "P" else image).convert(_MODES[channels])
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path} ({first_line(error)}). Replace or remove it.") from error
