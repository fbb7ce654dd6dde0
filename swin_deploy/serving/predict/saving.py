"""`predict --save`: a file name for each image's result, and writing it."""

from __future__ import annotations

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from swin_deploy.errors import InputError
from swin_deploy.images.encode import SUFFIXES, Format, write_lossy, write_png
from swin_deploy.images.position import side_endings
from swin_deploy.serving.predict.inputs import Item, identity, row_name
from swin_deploy.serving.predict.ownership import check_replaceable, fingerprint, folded, remove_own, write_own
from swin_deploy.serving.predict.rows import Row
from swin_deploy.serving.runners.finishing import Finished
from swin_deploy.tasks.base import Task
from swin_deploy.tasks.drawing import photograph_of
from swin_deploy.tasks.result_files import possible_endings
from swin_deploy.tasks.results import Writer

# The key under which a row carries the fingerprint of each saved file, by its path. Only the journal sees it.
FINGERPRINTS = "saved fingerprints"


@dataclass(frozen=True)
class Saving:
    """What is saved for each image. A file's name is a stem, which follows the image's name, and an ending.

    overlay: the ending of the drawn photograph, if there is one.
    overwrite: whether a file that `predict` did not write may be replaced.
    format: that of the drawn photograph, and of the result if it is one to look at.
    """

    task: Task[Any]
    overlay: str | None
    overwrite: bool
    format: Format | None = None

    @classmethod
    def of(cls, task: Task[Any], overlay: bool, overwrite: bool, format: Format | None = None) -> Saving:
        suffix = SUFFIXES[format or "png"]
        if not task.is_dense:
            if not overlay:
                raise InputError("Detections are in the rows, so --save has only drawings to write. Add --overlay.")
            return cls(task, suffix, overwrite, format)
        if overlay and task.name == "image":
            raise InputError("--overlay draws masks and boxes, and this bundle gives pictures. Remove it.")
        if overlay and task.takes_volumes:
            raise InputError("--overlay draws on pictures, and this bundle takes volumes. Remove it.")
        if format and not (overlay or task.may_be_lossy or suffix == task.suffix):
            raise InputError(
                f"--format {format} would change the values of this bundle's results, which need a {task.suffix} file. "
                "Remove it, or add --overlay to get the drawings in that format."
            )
        return cls(task, f".overlay{suffix}" if overlay else None, overwrite, format)

    @property
    def _result_format(self) -> Format | None:
        """A mask's classes and a depth map's values are never rounded to suit a format."""
        return self.format if self.task.may_be_lossy or self.format == "png" == self.task.suffix[1:] else None

    def endings(self, image: str) -> list[str]:
        """Those of every file that may be saved for the image at this path."""
        endings = possible_endings(self.task, Path(image), self._result_format) if self.task.is_dense else []
        return [*endings, self.overlay] if self.overlay else endings

    def write(self, finished: Finished, stem: str) -> Row:
        """Each file appears whole or not at all. Returns what the row says of them."""
        files: dict[str, Writer] = {}
        if self.task.is_dense:
            files = finished.result.files(self._result_format)
            # Those of an earlier result would put this one in that one's place on the map.
            for ending in side_endings(next(iter(files))) - files.keys():
                remove_own(Path(stem + ending))
        if self.overlay:
            files[self.overlay] = partial(write_overlay, self.task, finished, self.format)
        return self.write_files(files, stem)

    def write_files(self, files: dict[str, Writer], stem: str) -> Row:
        """As `write`, given the function that writes each file by its ending."""
        written = {stem + end: write_own(Path(stem + end), write, self.overwrite) for end, write in files.items()}
        return {"saved": list(map(row_name, written)), FINGERPRINTS: written}


def write_overlay(task: Task[Any], finished: Finished, format: Format | None, file: IO[bytes]) -> None:
    """Write the photograph with its result drawn on it."""
    assert finished.image is not None
    assert finished.header
    drawing = task.draw(finished.result, photograph_of(finished.image, task.preprocessing))
    if format and format != "png":
        drawing.info = {}  # It may hold the photograph's, whose profile has been applied.
        write_lossy(file, drawing, format, finished.header.notices)
    else:
        write_png(file, np.asarray(drawing), chunks=finished.header.notices.png_chunks())


def is_intact(row: Row) -> bool:
    """Whether any files of a row are still the very ones that were written for it."""
    return all(fingerprint(Path(path)) == own for path, own in row.get(FINGERPRINTS, {}).items())


def with_targets(items: Iterable[Item], folder: Path, saving: Saving) -> tuple[list[Item], list[Path]]:
    """The items, each with the stem of its saved files, and all those files. No two images share a file."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--save {folder} is a file. Give a folder.")
    found = list(items)
    _check_outside(folder, {item.folder for item in found if item.folder})
    # An image that is given twice keeps the name that it had first.
    names: dict[str, str] = {}
    for item in found:
        names.setdefault(os.path.abspath(item.path), item.short_name)
    endings = {path: saving.endings(path) for path in names}
    root = os.path.abspath(folder)
    stems = {path: os.path.join(root, stem) for path, stem in _distinct(names, endings).items()}
    files = {Path(stem + ending): path for path, stem in stems.items() for ending in endings[path]}
    _check_inputs_are_safe(found, files)
    check_replaceable(files, saving.overwrite)
    return [item._replace(target=stems[os.path.abspath(item.path)]) for item in found], list(files)


def _distinct(names: dict[str, str], endings: dict[str, list[str]]) -> dict[str, str]:
    """A name loses its suffix. If it then clashes it keeps that, and if it still does it gains a hash of its path."""
    choices = {}
    for path, name in names.items():
        digest = hashlib.sha256(os.fsencode(path)).hexdigest()
        choices[path] = [os.path.splitext(name)[0], name, f"{name}-{digest[:8]}", f"{name}-{digest}"]
    while True:
        owners = defaultdict(list)
        for path, (stem, *_) in choices.items():
            for ending in endings[path]:
                owners[folded(stem + ending)].append(path)
        clashing = {path for paths in owners.values() if len(paths) > 1 for path in paths}
        if not clashing:
            return {path: stems[0] for path, stems in choices.items()}
        for path in clashing:
            choices[path].pop(0)


def _check_outside(folder: Path, input_folders: Iterable[str]) -> None:
    for inputs in input_folders:
        if folder.resolve().is_relative_to(Path(inputs).resolve()):
            raise InputError(
                f"--save {folder} lies in the input folder {row_name(inputs)}, so results could overwrite images, and "
                "the next run would read them as inputs. Choose a folder outside it."
            )


def _check_inputs_are_safe(items: Sequence[Item], files: dict[Path, str]) -> None:
    """`files` has the image for which each is saved."""
    inputs = {identity(item.path): item.name for item in items}
    inputs |= {identity(item.trimap): row_name(item.trimap) for item in items if item.trimap}
    for file, image in files.items():
        if overwritten := inputs.get(identity(file)):
            raise InputError(
                f"The result for {row_name(image)} would overwrite the input {overwritten}. Choose another --save."
            )
