"""Reading the text files that users give, and writing files so that a crash never leaves half of one."""

from __future__ import annotations

import errno
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from swin_deploy.errors import InputError, first_line
from swin_deploy.support.replacing import check_writable, inherit_access

T = TypeVar("T")

MAX_TEXT_BYTES = 32 * 2**20


class DiskFullError(InputError):
    """A disk, a quota or the limit on a file's size has no room left. Further writes would fail too."""


def read_text(path: Path, parse: Callable[[str], T], most_bytes: int = MAX_TEXT_BYTES) -> T:
    """Parse a UTF-8 file. Whatever goes wrong becomes an error that names the file."""
    try:
        if path.stat().st_size > most_bytes:
            raise InputError(f"{path} is larger than {most_bytes >> 20} MiB. Check the path.")
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    try:
        return parse(text)
    except Exception as error:
        mark = getattr(error, "problem_mark", None)  # The first line of a YAML error does not say where it is.
        cause = f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else first_line(error)
        raise InputError(f"Cannot parse {path}: {cause}. Fix or replace it.") from error


def write_file(path: Path, content: bytes) -> None:
    """Write a file completely or not at all."""
    with replaced(path) as partial:
        partial.write_bytes(content)


@contextmanager
def replaced(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write. When the block succeeds, that file is synced to disk and renamed to `path`."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not path.is_file():  # Such as /dev/stdout, which must not be replaced.
            yield path
            return
        target = path.resolve()
        check_writable(target)
        # A folder of its own gives the file a unique path, and the same default permissions as any new file.
        with tempfile.TemporaryDirectory(prefix=_partial_prefix(target), dir=target.parent) as folder:
            partial = Path(folder, ".partial")
            partial.touch()
            if target.exists():
                inherit_access(target, partial)
            yield partial
            with partial.open("ab") as file:
                os.fsync(file.fileno())
            partial.replace(target)
        _sync_folder(target.parent)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise DiskFullError(
                f"Cannot write {path}: {error.strerror}. The disk is full or a limit is reached. "
                "Free some space, and run the same command again."
            ) from error
        raise InputError(f"Cannot write {path}: {error.strerror or error}. Choose another path.") from error


def remove_leftovers(paths: Iterable[Path]) -> None:
    """Delete what `replaced` left behind for these paths in a process that was killed."""

    @functools.cache
    def leftovers_in(folder: Path) -> list[Path]:
        return list(folder.glob(".partial-*"))

    for path in paths:
        for leftover in leftovers_in(path.parent):
            if leftover.name.startswith(_partial_prefix(path)):
                shutil.rmtree(leftover, ignore_errors=True)


def _partial_prefix(path: Path) -> str:
    return f".partial-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}-"


def _sync_folder(folder: Path) -> None:
    """Make a rename in this folder survive a power cut, where the system allows a folder to be synced."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
            raise
