"""Reading each image's class from the name of its folder."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path


def classes_of(images: Sequence[Path], root: Path, classes: int, labels: Sequence[str]) -> tuple[list[int] | None, str]:
    """The class of every image and how it was read, or None and the reason."""
    folders = [image.relative_to(root).parts[:-1] for image in images]
    if not all(folders):
        return None, "No accuracy: not every image is in a class folder."
    reasons = []
    for level in (0, -1):
        names = [parts[level] for parts in folders]
        table, how = _table(sorted(set(names)), classes, labels)
        if table:
            return [table[name] for name in names], f"Classes were read from folder names as {how}."
        reasons.append(how)
    return None, f"No accuracy: {reasons[0]}."


def _table(names: list[str], classes: int, labels: Sequence[str]) -> tuple[dict[str, int] | None, str]:
    known = _unique([label.partition(",")[0] for label in labels]) | _unique(labels)
    if all(_plain(name) in known for name in names):
        return {name: known[_plain(name)] for name in names}, "labels"
    if all(name.isdecimal() and int(name) < classes for name in names):
        return {name: int(name) for name in names}, "class indices"
    if all(re.fullmatch(r"n\d{8}", name) for name in names):
        if len(names) == classes:
            return {name: index for index, name in enumerate(names)}, "synsets in sorted order"
        return None, f"synset folders give a class only if all {classes} are present, and there are {len(names)}"
    odd = next((name for name in names if _plain(name) not in known), names[0])
    return None, f"the folder {odd!r} is not one label, and the folders are not all class indices below {classes}"


def _unique(labels: Sequence[str]) -> dict[str, int]:
    counts = Counter(map(_plain, labels))
    return {_plain(label): index for index, label in enumerate(labels) if counts[_plain(label)] == 1}


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("_", " ").strip().casefold()
