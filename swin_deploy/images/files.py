"""Finds the images in a folder."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from swin_deploy.errors import InputError

SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
SUFFIXES |= {".ppm", ".pgm", ".pnm"}


def find_images(folder: Path) -> list[Path]:
    return list(map(Path, list_names(folder)[0]))


def list_names(folder: Path, dangling: bool = False) -> tuple[list[str], tuple[str, ...]]:
    """The sorted paths of the images under a folder, and a note on the other entries, if there are any.

    A part of the folder that cannot be read is an error, since a score on the rest would mislead. With `dangling`, a
    broken link with an image's suffix is listed instead. The paths are strings, at a quarter of a Path's memory.
    """
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give a folder of images.")

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Fix its permissions, or move it.") from error

    found = []
    arrays = defaultdict(list)  # The other .npy files, by their rank.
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
            elif path.is_file() and suffix in SUFFIXES:
                found.append(str(path))
            elif path.is_file() and suffix == ".npy":
                arrays[_rank(path)].append(str(path))
            else:
                skipped[suffix or "with no suffix"] += 1
    # Beside pictures, four axes are likelier a batch than a volume. Beside any image, two are likelier a table.
    found += arrays.pop(3, []) + ([] if found else arrays.pop(4, []))
    found = found or arrays.pop(2, [])
    skipped[".npy"] += sum(map(len, arrays.values()))
    if not found:
        raise InputError(f"{folder} holds no images. Give a folder with JPEG, PNG, TIFF, BMP, WebP or .npy files.")
    # The separator sorts before every character, which gives the order of sorted Path objects.
    found.sort(key=lambda name: name.replace(os.sep, "\0"))
    kinds = ", ".join(f"{count} {kind}" for kind, count in skipped.most_common(5) if count)
    return found, (f"Skipped {skipped.total()} entries that were not read as images: {kinds}.",) if kinds else ()


def _rank(path: Path) -> int:
    """The rank of a .npy file's array. A damaged file counts as an image, so that reading it reports the damage."""
    try:
        return np.load(path, mmap_mode="r").ndim
    except (OSError, ValueError, EOFError, AttributeError) as error:
        return 0 if "Python objects" in str(error) else 3
