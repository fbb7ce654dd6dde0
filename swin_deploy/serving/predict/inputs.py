"""The images that `predict` is given: files, folders, and list files."""

from __future__ import annotations

import itertools
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from swin_deploy.errors import InputError
from swin_deploy.images.files import SUFFIXES, list_names
from swin_deploy.support.progress import log
from swin_deploy.support.textfiles import read_text

LIST_SUFFIXES = (".txt", ".lst", ".list")
_IMAGE_SUFFIXES = (*SUFFIXES, ".npy")
_LONGEST_LINE = 2**15
_MOST_BYTES = 2**30
# A backslash in a file's name that could be mistaken for the start of one of `row_name`'s escapes.
_LOOKS_ESCAPED = re.compile(r"\\(?=x(5c|[89a-f][0-9a-f]))")


class Item(NamedTuple):
    """One image to score: the name that its row shows, and the path to open.

    target: with `--save`, the path of its saved files but for their endings.
    folder: the given folder under which it was found, if it was not named by itself.
    inputs: the hash of its own values in `--inputs`, if it has any.
    trimap: the path of its trimap, if the model takes one.
    """

    name: str
    path: str
    target: str | None = None
    folder: str | None = None
    inputs: str | None = None
    trimap: str | None = None

    def absolute(self) -> Item:
        """For a process in another folder."""
        return self._replace(path=os.path.abspath(self.path), trimap=self.trimap and os.path.abspath(self.trimap))

    @property
    def short_name(self) -> str:
        """Its path under the folder that was given, or else its file's own name."""
        return os.path.relpath(self.path, self.folder) if self.folder else os.path.basename(self.path)


def expand(paths: Iterable[Path]) -> Iterator[Item]:
    """The images in these files, folders and list files, in order. A missing image is yielded, to get an error row."""
    for given in paths:
        path = Path(_on_disk(str(given)))
        suffix = path.suffix.lower()
        if not path.exists() and suffix not in _IMAGE_SUFFIXES:
            raise InputError(f"{path} does not exist. Give images, folders of them, or a list file.")
        if suffix in LIST_SUFFIXES and not path.is_dir():
            for written, location in _read_list(path):
                yield from _images_at(written, location)
        else:
            yield from _images_at(str(path), str(path))


def row_name(path: str) -> str:
    """A path as valid text. A byte that is not UTF-8 becomes an escape such as \\xe9, so names stay distinct."""
    if os.sep != "\\":
        path = _LOOKS_ESCAPED.sub(r"\\x5c", path)
    return path.encode(errors="surrogateescape").decode(errors="backslashreplace")


def identity(path: str | Path) -> object:
    """Equal for two paths of one file, whether or not that exists yet."""
    try:
        status = os.stat(path)
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def check_folder_remains(path: str) -> None:
    """Raise if the image at `path` is gone together with every other image in its folder.

    That is what a deleted, renamed or unmounted folder looks like. One missing image is only an error row.
    """
    if os.path.exists(path):
        return
    folder = os.path.dirname(os.path.realpath(path))
    with suppress(OSError), os.scandir(folder) as entries:
        if any(entry.name.lower().endswith(_IMAGE_SUFFIXES) for entry in entries):
            return
    raise InputError(
        f"The images in {row_name(folder)} disappeared during the run. Earlier results and the progress are kept: "
        "restore the folder, and run the same command to resume."
    )


def _images_at(name: str, location: str) -> Iterator[Item]:
    if not os.path.isdir(location):
        yield Item(row_name(name), location)
        return
    images, notes = list_names(Path(location), dangling=True)
    for image in images:
        yield Item(row_name(image), image, folder=location)
    for note in notes:
        log.warning("%s", note)


def _read_list(list_file: Path) -> Iterator[tuple[str, str]]:
    """Yield each path as it is written in the list, and where it was found."""
    lines = read_text(list_file, lambda text: text.split("\n"), _MOST_BYTES)
    if not any(map(str.strip, lines)):
        raise InputError(f"{list_file} names no images. Write one path on each line.")
    for number, line in enumerate(lines, 1):
        if "\0" in line or len(line) > _LONGEST_LINE:
            raise InputError(f"{list_file} is not UTF-8 text. Save it as UTF-8, with one path on each line.")
        if line.strip():
            # The list is UTF-8 whatever encoding the locale gives to file names.
            yield _locate(os.fsdecode(line.encode()), list_file, number)


def _locate(line: str, list_file: Path, number: int) -> tuple[str, str]:
    """Look for a line's file under the working folder and under the list's own. Its exact spelling comes first."""
    trimmed = line.strip().strip('"')  # File managers copy paths in quotes.
    for loosely, name in itertools.product((False, True), (line, trimmed)):
        places = (name, os.path.join(list_file.parent, name))
        found = [path for path in (map(_on_disk, places) if loosely else places) if os.path.exists(path)]
        if len(found) == 2 and not os.path.samefile(*found):
            first, second = map(os.path.abspath, found)
            raise InputError(
                f"Line {number} of {list_file} could mean {first} or {second}. "
                "Write absolute paths, or run the command in the list's folder."
            )
        if found:
            return name, found[0]
    return trimmed, trimmed


def _on_disk(path: str) -> str:
    """The path, with each name that does not exist changed to the other Unicode form of its accents, if that does."""
    if path.isascii() or os.path.lexists(path):
        return path
    found = ""
    for name in Path(path).parts:
        forms = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
        spellings = [os.path.join(found, form) for form in forms]
        found = next(filter(os.path.lexists, spellings), spellings[0])
    return found
