"""Reading each image's class from the name of its folder."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from swin_deploy.support.names import CLASS_RULES, Names


def classes_of(images: Sequence[Path], root: Path, classes: int, labels: Sequence[str]) -> tuple[list[int] | None, str]:
    """The class of every image and how it was read, or None and the reason."""
    names, table, how = _reading(images, root, classes, labels)
    if not table:
        return None, f"No accuracy: {how}."
    return [table[name] for name in names], f"Classes were read from folder names as {how}."


def labelled_among(images: Sequence[Path], root: Path, classes: int, labels: Sequence[str]) -> list[Path]:
    """The images that are in class folders, if most are. A stray file must not keep the others from being judged."""
    in_folders = [image for image in images if image.parent != root]
    choices = [in_folders]
    for level in (0, -1):
        names = [image.relative_to(root).parts[:-1][level] for image in in_folders]
        known = _known(sorted(set(names)), labels)
        choices.append([image for image, name in zip(in_folders, names, strict=True) if name in known])
    usable = (each for each in choices if 2 * len(each) > len(images) and _reading(each, root, classes, labels)[1])
    return next(usable, list(images))


def in_text_order(images: Sequence[Path], root: Path, classes: int, labels: Sequence[str]) -> list[int] | None:
    """The classes that ImageFolder would give numbered folders, where it may have been used and would differ."""
    names, table, _ = _reading(images, root, classes, labels)
    numbers = sorted(map(str, range(classes)))
    if not table or not table.keys() <= set(numbers) or _by_label(list(table), labels):
        return None
    if are_named(labels) and len(table) < classes:  # Training had names, so these are not its folders.
        return None
    order = {name: index for index, name in enumerate(numbers)}
    return [order[name] for name in names] if any(order[name] != index for name, index in table.items()) else None


def named_by_labels(images: Sequence[Path], root: Path, labels: Sequence[str]) -> bool:
    names, table, _ = _reading(images, root, len(labels), labels)
    return bool(table) and _by_label(sorted(set(names)), labels)


def _reading(
    images: Sequence[Path], root: Path, classes: int, labels: Sequence[str]
) -> tuple[list[str], dict[str, int] | None, str]:
    """Each image's folder, the class of each folder, and how that was found or why it was not."""
    folders = [image.relative_to(root).parts[:-1] for image in images]
    if not all(folders):
        return [], None, "not every image is in a class folder"
    levels = [[parts[level] for parts in folders] for level in (0, -1)]
    readings = [(names, *_table(sorted(set(names)), classes, labels)) for names in levels]
    if found := next((reading for reading in readings if reading[1]), None):
        return found
    if not are_named(labels) and len(distinct := sorted(set(levels[0]))) == classes and levels[0] == levels[1]:
        return levels[0], {name: index for index, name in enumerate(distinct)}, "ImageFolder would, in sorted order"
    return readings[0]


def are_named(labels: Sequence[str]) -> bool:
    """transformers makes up LABEL_0 and so on for a model that has no names."""
    return any(label != f"LABEL_{index}" for index, label in enumerate(labels))


def _by_label(names: list[str], labels: Sequence[str]) -> bool:
    return len(_known(names, labels)) == len(names)


def _known(names: list[str], labels: Sequence[str]) -> dict[str, int]:
    """The class of each name that is one label, or else the part of one label before its first comma."""
    whole = Names(((label, index) for index, label in enumerate(labels)), *CLASS_RULES)
    first = Names(((label.partition(",")[0], index) for index, label in enumerate(labels)), *CLASS_RULES)
    found = {name: whole.find(name) or first.find(name) for name in names}
    return {name: indices[0] for name, indices in found.items() if len(indices) == 1}


def _table(names: list[str], classes: int, labels: Sequence[str]) -> tuple[dict[str, int] | None, str]:
    known = _known(names, labels)
    if len(known) == len(names):
        return known, "labels"
    if all(name.isdecimal() and int(name) < classes for name in names):
        return {name: int(name) for name in names}, "class indices"
    if all(re.fullmatch(r"n\d{8}", name) for name in names):
        if len(names) == classes:
            return {name: index for index, name in enumerate(names)}, "synsets in sorted order"
        return None, f"synset folders give a class only if all {classes} are present, and there are {len(names)}"
    odd = next((name for name in names if name not in known), names[0])
    return None, f"the folder {odd!r} is not one label, and the folders are not all class indices below {classes}"
