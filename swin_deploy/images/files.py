"""Folders of images as people keep them."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from swin_deploy.errors import InputError
from swin_deploy.images.decode import open_image as open_image

SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
SUFFIXES |= {".ppm", ".pgm", ".pnm"}


@dataclass(frozen=True)
class Listing:
    """The images under a folder in a fixed order, and how many other entries there were of each kind."""

    images: list[Path]
    skipped: Counter[str]

    @property
    def notes(self) -> tuple[str, ...]:
        kinds = ", ".join(f"{count} {kind}" for kind, count in self.skipped.most_common(5))
        return (f"Skipped {self.skipped.total()} entries that were not read as images: {kinds}.",) * bool(kinds)


def find_images(folder: Path) -> list[Path]:
    return list_images(folder).images


def list_images(folder: Path) -> Listing:
    names, skipped = list_names(folder)
    return Listing(list(map(Path, names)), skipped)


def list_names(folder: Path, dangling: bool = False) -> tuple[list[str], Counter[str]]:
    """A part of the folder that cannot be seen is an error, since a score on the rest would mislead.

    The paths are strings, which take a quarter of the memory. `dangling` lets an image's broken link count as one.
    """
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give a folder of images.")

    def refuse(error: OSError) -> None:
        raise InputError(
            f"Cannot read {error.filename}: {error.strerror}. Mend its permissions, or move it."
        ) from error

    found, planes, visited, skipped = [], [], set(), Counter[str]()
    for root, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        visited.add(os.path.realpath(root))
        shown = sorted(name for name in folders if name[0] != ".")
        skipped["hidden"] += len(folders) - len(shown)
        folders[:] = [name for name in shown if os.path.realpath(Path(root, name)) not in visited]
        skipped["links to folders already read"] += len(shown) - len(folders)
        for path in (Path(root, name) for name in names):
            suffix = path.suffix.lower()
            if path.name[0] == ".":
                skipped["hidden"] += 1
            elif dangling and suffix in SUFFIXES and not os.path.exists(path):
                found.append(str(path))
            elif not os.path.exists(path):
                raise InputError(f"{path} is a dangling link, or cannot be reached. Mend or remove it.")
            elif path.is_file() and (suffix in SUFFIXES or (suffix == ".npy" and _axes(path) == 3)):
                found.append(str(path))
            elif path.is_file() and suffix == ".npy" and _axes(path) == 2:
                planes.append(str(path))
            else:
                skipped[suffix or "with no suffix"] += 1
    if found:  # Beside images, a matrix is likelier a table of labels or embeddings.
        skipped[".npy"] += len(planes)
    elif not planes:
        raise InputError(f"{folder} holds no images. Give a folder with JPEG, PNG, TIFF, BMP, WebP or .npy files.")
    return sorted(found or planes, key=lambda name: name.replace(os.sep, "\0")), +skipped


def _axes(path: Path) -> int:
    """An array's rank. A damaged one counts as an image, so that reading it names the fault."""
    try:
        return np.load(path, mmap_mode="r").ndim
    except (OSError, ValueError, EOFError, AttributeError) as error:
        return 0 if "Python objects" in str(error) else 3
