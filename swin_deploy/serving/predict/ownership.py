"""Knowing which files `predict` wrote, so that it never replaces any other.

Each has a mark with a hash of its name and content. A mark is made before its result appears, so a kill never leaves a
result without one.
"""

from __future__ import annotations

import functools
import hashlib
import io
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

from swin_deploy.errors import InputError
from swin_deploy.serving.predict.inputs import row_name
from swin_deploy.serving.predict.marks import add_mark, drop_mark, has_mark
from swin_deploy.support.names import composed
from swin_deploy.support.textfiles import replaced


class _CheckedFile(io.BufferedWriter):
    """Hides its descriptor. NumPy would write to that directly, and can then miss that the disk is full."""

    def fileno(self) -> int:
        raise io.UnsupportedOperation("fileno")


def folded(name: str) -> str:
    """The name as a file system sees it that tells neither case nor the forms of an accent apart."""
    return composed(name).casefold()


def fingerprint(path: Path, name: str | None = None) -> str | None:
    """A hash of a file's name and content. None for a link, or for anything else that is no readable file."""
    if os.path.islink(path) or not os.path.isfile(path):
        return None
    start = os.fsencode(folded(name or path.name)) + b"\0"
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, lambda: hashlib.sha256(start)).hexdigest()[:32]
    except OSError:
        return None


def check_replaceable(paths: Iterable[Path], overwrite: bool) -> None:
    """Refuse to write these files if any would take the place of something that `predict` did not write."""
    names_in = functools.cache(_names_by_folded)
    foreign = []
    for path in paths:
        if os.path.isdir(path) and not os.path.islink(path):
            raise InputError(f"A result would take the place of the folder {row_name(str(path))}. Move that folder.")
        if not overwrite:
            taken = [path] if os.path.lexists(path) else names_in(path.parent).get(folded(path.name), [])
            foreign += [each for each in taken if not _is_ours(each)]
    if foreign:
        raise _not_ours(foreign)


def write_own(path: Path, write: Callable[[IO[bytes]], object], overwrite: bool) -> str:
    """Write and record a file, which appears whole or not at all. Returns its fingerprint."""
    if overwrite and os.path.islink(path):
        path.unlink(missing_ok=True)  # What the link leads to stays as it is.
    with replaced(path) as partial:
        with _CheckedFile(io.FileIO(partial, "w")) as file:
            write(file)
        new = fingerprint(partial, path.name)
        assert new
        # The user may have put a file there, or edited ours, since the run began.
        if not overwrite and os.path.lexists(path) and not _is_ours(path):
            raise _not_ours([path])
        old = fingerprint(path)
        add_mark(path, new, partial)
    if old and old != new:
        drop_mark(path, old)
    return new


def remove_own(path: Path) -> None:
    """Delete a file if `predict` wrote it."""
    if (found := fingerprint(path)) and has_mark(path, found):
        path.unlink(missing_ok=True)
        drop_mark(path, found)


def _is_ours(path: Path) -> bool:
    found = fingerprint(path)
    if found and has_mark(path, found):
        return True
    # If an image is given twice, another worker may have replaced the file and its mark just now.
    return fingerprint(path) != found and _is_ours(path)


def _names_by_folded(folder: Path) -> dict[str, list[Path]]:
    found = defaultdict(list)
    for path in folder.iterdir() if os.path.isdir(folder) else ():
        found[folded(path.name)].append(path)
    return found


def _not_ours(paths: list[Path]) -> InputError:
    more = f" and {len(paths) - 1} more files" if paths[1:] else ""
    return InputError(
        f"Results would take the place of {row_name(str(paths[0]))}{more}, which swin-deploy did not write there, or "
        "which changed since. Write the results elsewhere, or add --overwrite."
    )
