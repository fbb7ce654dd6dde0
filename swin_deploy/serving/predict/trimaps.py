"""`predict --trimap`: pairing each image with its trimap."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from swin_deploy.errors import InputError
from swin_deploy.images.trimaps import ENDINGS, trimaps_named, without_trimaps
from swin_deploy.serving.predict.inputs import Item, identity


def with_trimaps(items: Iterable[Item], place: Path | None) -> list[Item]:
    """The items that are not trimaps themselves. `place` is a file for a single image, or a folder."""
    found = list(items)
    images = set(without_trimaps([item.path for item in found]))
    found = [item for item in found if item.path in images]
    if place is None:
        return [_with_one_beside(item) for item in found]
    if place.is_dir():
        found = [item for item in found if not Path(item.path).resolve().is_relative_to(place.resolve())]
        if not found:
            raise InputError(f"--trimap {place} holds the images themselves. Give a folder of trimaps, or remove it.")
        return [item._replace(trimap=_in_folder(item, place)) for item in found]
    if not place.exists():
        raise InputError(f"--trimap {place} does not exist. Give a file, or a folder of trimaps.")
    found = [item for item in found if identity(item.path) != identity(place)]
    if len(found) != 1:
        raise InputError(f"--trimap {place} is one file, and there are {len(found)} images. Give a folder of trimaps.")
    return [found[0]._replace(trimap=str(place))]


def _with_one_beside(item: Item) -> Item:
    """An image with none, or with several, gets an error row when it is read."""
    trimaps = trimaps_named(os.path.splitext(item.path)[0])
    return item._replace(trimap=trimaps[0]) if len(trimaps) == 1 else item


def _in_folder(item: Item, folder: Path) -> str:
    stem = os.path.splitext(item.short_name)[0]
    trimaps = trimaps_named(os.path.join(folder, stem), ("", *ENDINGS))
    if len(trimaps) != 1:
        raise InputError(
            f"{folder} has {len(trimaps) or 'no'} files named {stem}, for the image {item.name}. "
            "Give each image one trimap, under the same path."
        )
    return trimaps[0]
