"""The files that hold one image's result. They depend on the image: on its values, and on any position that it has."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from swin_deploy.images.encode import write_tiff
from swin_deploy.images.header import Header
from swin_deploy.images.opening import open_image
from swin_deploy.images.position import world_suffix
from swin_deploy.tasks.base import Task
from swin_deploy.tasks.depth import DepthMap
from swin_deploy.tasks.picture import Picture, Restoration, write_picture

Writer = Callable[[IO[bytes]], object]


def possible_endings(task: Task[Any], path: Path) -> list[str]:
    """Every ending that `writers` may give for this image, as far as its header tells."""
    suffixes = [task.suffix]
    has_position = False
    if path.is_fifo():  # Reading a pipe would empty it.
        suffixes = [".png", ".tif"] if task.name == "image" else suffixes
        has_position = True
    elif path.is_file():
        # An image that cannot be read gets its error row later.
        with suppress(Exception), open_image(path, len(task.preprocessing.mean), False, path) as (header, _):
            suffixes = task.possible_suffixes(header) if isinstance(task, Restoration) else suffixes
            has_position = header.position is not None
    endings = []
    for suffix in suffixes:
        endings.append(suffix)
        if has_position and not (task.name in ("image", "depth") and suffix == ".tif"):
            endings += [world_suffix(suffix), suffix + ".aux.xml"]
    return endings


def writers(task: Task[Any], result: Any, header: Header | None) -> dict[str, Writer]:
    """For a dense task, the function that writes each file, by its ending. The result itself comes first."""
    position = header.position if header else None
    suffix = task.suffix
    if isinstance(result, Picture):
        suffix = result.suffix
        if header and position:
            position = position.enlarged(len(result.pixels) / header.size[0])
    if position and isinstance(result, DepthMap):
        return {suffix: partial(write_tiff, pixels=result.depth, tags=position.tiff_tags())}
    if position and isinstance(result, Picture) and suffix == ".tif":
        return {suffix: partial(write_picture, result, tags=position.tiff_tags())}
    side_files = position.side_files(suffix) if position else {}
    return {suffix: partial(task.write, result)} | {
        ending: partial(_write, data) for ending, data in side_files.items()
    }


def _write(data: bytes, file: IO[bytes]) -> None:
    file.write(data)
