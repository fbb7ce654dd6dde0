"""The images that `predict` is given: files, folders, and list files."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from swin_deploy.errors import InputError
from swin_deploy.images.feed import printable
from swin_deploy.images.files import SUFFIXES, Listing, list_names
from swin_deploy.support.progress import log

LIST_SUFFIXES = (".txt", ".lst", ".list")
_LONGEST_LINE = 2**15


class Item(NamedTuple):
    """`name` is what the image's row calls it."""

    name: str
    path: str


def expand(paths: Iterable[Path]) -> Iterator[Item]:
    for path in paths:
        if not path.exists() and path.suffix.lower() not in (*SUFFIXES, ".npy"):
            raise InputError(f"{path} does not exist. Give images, folders of them, or a list file.")
        is_list = path.suffix.lower() in LIST_SUFFIXES and not path.is_dir()
        for name, own in _lines(path) if is_list else [(str(path), str(path))]:
            if os.path.isdir(own):
                names, skipped = list_names(Path(own), dangling=True)
                yield from (Item(printable(each), each) for each in names)
                for note in Listing([], skipped).notes:
                    log.warning("%s", note)
            else:
                yield Item(printable(name), own)


def _lines(listing: Path) -> Iterator[tuple[str, str]]:
    """Each path as written, and where it is: under the working folder, or under the list's own."""
    count, not_text = 0, InputError(f"{listing} is not UTF-8 text with one path on each line. Save it so.")
    try:
        with listing.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
                if "\0" in line or len(line) == _LONGEST_LINE:
                    raise not_text
                if line.strip():
                    count += 1
                    yield _located(os.fsdecode(line.rstrip("\n").encode()), listing, number)
    except UnicodeDecodeError as error:
        raise not_text from error
    except OSError as error:
        raise InputError(f"Cannot read {listing}: {error.strerror}. Check the path.") from error
    if not count:
        raise InputError(f"{listing} names no images. Write one path on each line.")


def _located(line: str, listing: Path, number: int) -> tuple[str, str]:
    tidy = line.strip().strip('"')  # File managers copy paths in quotes.
    for name in (line, tidy):
        found = [path for path in (name, os.path.join(listing.parent, name)) if os.path.exists(path)]
        if found and not os.path.samefile(found[0], found[-1]):
            raise InputError(
                f"Line {number} of {listing} could mean {os.path.abspath(found[0])} or {os.path.abspath(found[1])}. "
                "Write whole paths, or run this in the list's folder."
            )
        if found:
            return name, found[0]
    return tidy, tidy
