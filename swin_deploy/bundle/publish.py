"""Making a folder appear whole or not at all."""

from __future__ import annotations

import ctypes
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from swin_deploy.bundle.store import MANIFEST, PAYLOAD, read_document
from swin_deploy.errors import InputError

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def check_replaceable(output: Path) -> None:
    """Only nothing, an empty folder or a bundle may be replaced."""
    if output.resolve() == Path.cwd():
        raise InputError("A bundle replaces its folder, so it cannot be the current one. Name another folder.")
    if not output.exists() or (output.is_dir() and not any(output.iterdir())):
        return
    try:
        read_document(output)
    except InputError as error:
        raise InputError(
            f"{output} exists and is not a bundle that this release can replace, so it is left alone. "
            "Choose another --output, or remove it yourself."
        ) from error


@contextmanager
def staged_bundle(output: Path) -> Iterator[Path]:
    """As `staged`, for a bundle. Files that the user added to the old one are kept."""
    check_replaceable(output)
    with staged(output) as folder:
        yield folder
        check_replaceable(output)
        for extra in output.iterdir() if output.exists() else ():
            if extra.name in (MANIFEST, *PAYLOAD):
                continue
            if extra.is_dir() and not extra.is_symlink():
                shutil.copytree(extra, folder / extra.name, symlinks=True)
            else:
                shutil.copy2(extra, folder, follow_symlinks=False)


@contextmanager
def staged(output: Path) -> Iterator[Path]:
    """Yield a hidden folder beside `output`, which takes its place if the block succeeds."""
    output = output.resolve()
    folder = output.with_name(f".{output.name}.partial-{uuid.uuid4().hex[:8]}")
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"Cannot write in {output.parent}: {error.strerror}. Choose another --output.") from error
    try:
        yield folder
        for path in folder.rglob("*"):
            if path.is_file() and os.access(path, os.W_OK):
                with path.open("ab") as file:
                    os.fsync(file.fileno())
        _swap(folder, output)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _swap(new: Path, old: Path) -> None:
    """Put `new` in place. Whatever was there ends up under the name `new`."""
    if not old.exists():
        new.rename(old)
        return
    exchange = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if exchange and not exchange(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(old), _RENAME_EXCHANGE):
        return
    # Without an atomic exchange, a kill between these renames leaves the old folder under this name.
    aside = old.rename(new.with_name(f"{new.name}-previous"))
    try:
        new.rename(old)
    except BaseException:
        aside.rename(old)
        raise
    aside.rename(new)
