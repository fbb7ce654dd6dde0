"""The files that an image's result will need, as far as that is known before the image is decoded."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from swin_deploy.images.encode import SUFFIXES, Format
from swin_deploy.images.opening import header_of
from swin_deploy.images.position import side_endings
from swin_deploy.tasks.base import Task
from swin_deploy.tasks.picture import Restoration


def possible_endings(task: Task[Any], path: Path, format: Format | None = None) -> list[str]:
    """Every ending that the result's `files` may give for this image, as far as its header tells."""
    suffixes = [task.suffix]
    has_position = False
    if path.is_fifo():  # Reading a pipe would empty it.
        suffixes = suffixes if task.takes_volumes else list(dict.fromkeys([task.suffix, ".png", ".tif"]))
        has_position = True
    elif header := header_of(path, len(task.preprocessing.mean)):
        suffixes = task.possible_suffixes(header) if isinstance(task, Restoration) else suffixes
        suffixes = [".tif"] if header.is_scene else suffixes
        has_position = header.position is not None
    if format:
        suffixes = [SUFFIXES[format]]
    return suffixes + [ending for suffix in suffixes if has_position for ending in side_endings(suffix)]
