"""Finds the images in a folder."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from swin_deploy.errors import InputError

SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
SUFFIXES |= {".ppm", ".pgm", ".pnm"}


@dataclass(frozen=True)
class Listing:
    """The images under a folder in a fixed order, and how many other entries there were of each kind."""

    images: list[Path]
    skipped: Counter[str]

    @property
    def notes(self) -> tuple[str, ...]:
        if not self.skipped:
            return ()
        kinds = ", ".join(f"{count} {kind}" for kind, count in self.skipped.most_common(5))
        return (f"Skipped {self.skipped.total()} entries that were not read as images: {kinds}.",)


def find_images(folder: Path) -> list[Path]:
    return list_images(folder).images


def list_images(folder: Path) -> Listing:
    names, skipped = list_names(folder)
    return Listing(list(map(Path, names)), skipped)


def list_names(folder: Path, dangling: bool = False) -> tuple[list[str], Counter[str]]:
    """The sorted paths of the images under a folder, and a count of the skipped entries of each kind.

    A part of the folder that cannot be read is an error, since a score on the rest would mislead. With `dangling`, a
    broken link with an image's suffix is listed instead. The paths are strings, at a quarter of a Path's memory.
    """
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give a folder of images.")

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Fix its permissions, or move it.") from error

    found = []
    matrices = []  # Two-dimensional .npy files.
    volumes = []  # Four-dimensional ones.
    visited = set()
    skipped = Counter[str]()
    for root, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        visited.add(os.path.realpath(root))
        visible = sorted(name for name in folders if name[0] != ".")
        skipped["hidden"] += len(folders) - len(visible)
        folders[:] = [name for name in visible if os.path.realpath(Path(root, name)) not in visited]
        skipped["links to folders already read"] += len(visible) - len(folders)
        for path in (Path(root, name) for name in names):
            suffix = path.suffix.lower()
            if path.name[0] == ".":
                skipped["hidden"] += 1
            elif dangling and suffix in SUFFIXES and not os.path.exists(path):
                found.append(str(path))
            elif not os.path.exists(path):
                raise InputError(f"{path} is a dangling link, or cannot be reached. Fix or remove it.")
            elif path.is_file() and (suffix in SUFFIXES or (suffix == ".npy" and _rank(path) == 3)):
                found.append(str(path))
            elif path.is_file() and suffix == ".npy" and _rank(path) == 2:
                matrices.append(str(path))
            elif path.is_file() and suffix == ".npy" and _rank(path) == 4:
                volumes.append(str(path))
            else:
                skipped[suffix or "with no suffix"] += 1
    if all(name.lower().endswith(".npy") for name in found):
        found += volumes
    else:  # Beside pictures, such an array is likelier a batch of them.
        skipped[".npy"] += len(volumes)
    if found:  # Beside images, a matrix is likelier a table of labels or embeddings.
        skipped[".npy"] += len(matrices)
    elif not matrices:
        raise InputError(f"{folder} holds no images. Give a folder with JPEG, PNG, TIFF, BMP, WebP or .npy files.")
    # The separator sorts before every character, which gives the order of sorted Path objects.
    images = sorted(found or matrices, key=lambda name: name.replace(os.sep, "\0"))
    return images, Counter({kind: count for kind, count in skipped.items() if count})


def _rank(path: Path) -> int:
    """The rank of a .npy file's array. A damaged file counts as an image, so that reading it reports the damage."""
    try:
        return np.load(path, mmap_mode="r").ndim
    except (OSError, ValueError, EOFError, AttributeError) as error:
        return 0 if "Python objects" in str(error) else 3
