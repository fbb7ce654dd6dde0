"""`predict --save`: a file name for each image's result, and writing it."""

from __future__ import annotations

import hashlib
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from swin_deploy.errors import InputError
from swin_deploy.images.encode import write_png
from swin_deploy.runners.finishing import Finished
from swin_deploy.serving.inputs import Item, row_name
from swin_deploy.support.textfiles import replaced
from swin_deploy.tasks.base import Task
from swin_deploy.tasks.drawing import photograph_of


@dataclass(frozen=True)
class Saving:
    """What is saved for each image: the endings that follow its name, for the result and for the drawn photograph."""

    result: str | None
    overlay: str | None

    @classmethod
    def of(cls, task: Task[Any], overlay: bool) -> Saving:
        if not task.is_dense:
            if not overlay:
                raise InputError("Detections are in the rows, so --save has only drawings to write. Add --overlay.")
            return cls(None, ".png")
        if overlay and task.name == "image":
            raise InputError("--overlay draws masks and boxes, and this bundle gives pictures. Remove it.")
        if overlay and task.decoding.form == "volume":
            raise InputError("--overlay draws on pictures, and this bundle takes volumes. Remove it.")
        return cls(task.suffix, ".overlay.png" if overlay else None)

    def files(self, stem: str) -> list[str]:
        return [stem + ending for ending in (self.result, self.overlay) if ending]

    def write(self, task: Task[Any], finished: Finished, stem: str) -> list[str]:
        """Each file appears whole or not at all. Returns their names for the row."""
        if self.result:
            with replaced(Path(stem + self.result)) as partial, partial.open("wb") as file:
                task.write(finished.result, file)
        if self.overlay:
            assert finished.image is not None
            drawn = task.draw(finished.result, photograph_of(finished.image, task.preprocessing))
            with replaced(Path(stem + self.overlay)) as partial, partial.open("wb") as file:
                write_png(file, drawn)
        return list(map(row_name, self.files(stem)))


def with_targets(items: Iterable[Item], folder: Path, saving: Saving) -> list[Item]:
    """The items, each with the path of its saved files but for their endings. No two images share a file."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--save {folder} is a file. Give a folder.")
    found = list(items)
    _check_outside(folder, {item.folder for item in found if item.folder})
    # An image that is given twice keeps the name that it had first.
    names: dict[str, str] = {}
    for item in found:
        name = os.path.relpath(item.path, item.folder) if item.folder else os.path.basename(item.path)
        names.setdefault(os.path.abspath(item.path), name)
    stems = _distinct(names, saving)
    root = os.path.abspath(folder)
    targets = [item._replace(target=os.path.join(root, stems[os.path.abspath(item.path)])) for item in found]
    _check_inputs_are_safe(targets, saving)
    return targets


def _distinct(names: dict[str, str], saving: Saving) -> dict[str, str]:
    """A name loses its suffix. If it then clashes it keeps that, and if it still does it gains a hash of its path."""
    choices = {}
    for path, name in names.items():
        digest = hashlib.sha256(os.fsencode(path)).hexdigest()
        choices[path] = [os.path.splitext(name)[0], name, f"{name}-{digest[:8]}", f"{name}-{digest}"]
    while True:
        owners = defaultdict(list)
        for path, (stem, *_) in choices.items():
            for file in saving.files(stem):
                # Some file systems tell neither case nor the forms of an accent apart.
                owners[unicodedata.normalize("NFC", file).casefold()].append(path)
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


def _check_inputs_are_safe(items: Sequence[Item], saving: Saving) -> None:
    inputs = {_identity(item.path): item.name for item in items}
    for item in items:
        assert item.target
        for file in saving.files(item.target):
            if overwritten := inputs.get(_identity(file)):
                raise InputError(f"The result for {item.name} would overwrite {overwritten}. Choose another --save.")


def _identity(path: str) -> object:
    """Equal for two paths of one file, whether or not that exists yet."""
    try:
        status = os.stat(path)
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino
