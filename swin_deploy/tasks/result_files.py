"""The files that hold one image's result. They depend on the image: on its values, and on any position that it has."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any

from swin_deploy.images.header import Header
from swin_deploy.images.opening import header_of
from swin_deploy.images.position import SIDE_FILES
from swin_deploy.tasks.base import Task
from swin_deploy.tasks.picture import Picture, Restoration

Writer = Callable[[IO[bytes]], object]


def possible_endings(task: Task[Any], path: Path) -> list[str]:
    """Every ending that `writers` may give for this image, as far as its header tells."""
    suffixes = [task.suffix]
    has_position = False
    if path.is_fifo():  # Reading a pipe would empty it.
        suffixes = [".png", ".tif"] if task.name == "image" else suffixes
        has_position = True
    elif header := header_of(path, len(task.preprocessing.mean)):
        suffixes = task.possible_suffixes(header) if isinstance(task, Restoration) else suffixes
        has_position = header.position is not None
    return [*suffixes, *SIDE_FILES] if has_position and ".png" in suffixes else suffixes


def writers(task: Task[Any], result: Any, header: Header | None) -> dict[str, Writer]:
    """For a dense task, the function that writes each file, by its ending. The result itself comes first."""
    position = header.position if header else None
    suffix = task.suffix
    if isinstance(result, Picture):
        suffix = result.suffix
        if header and position:
            position = position.enlarged(len(result.pixels) / header.size[0])
    if position and suffix == ".tif":
        return {suffix: partial(task.write, result, tags=position.tiff_tags())}
    side_files = position.side_files() if position and suffix == ".png" else {}
    return {suffix: partial(task.write, result)} | {end: partial(_write, data) for end, data in side_files.items()}


def _write(data: bytes, file: IO[bytes]) -> None:
    file.write(data)
