"""Making a folder appear whole or not at all."""

from __future__ import annotations

import ctypes
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from swin_deploy.bundle.store import MANIFEST, MODEL, PAYLOAD, read_document
from swin_deploy.errors import InputError
from swin_deploy.support.replacing import check_writable, inherit_access
from swin_deploy.support.scratch import LockedFolder

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_OURS = (MANIFEST, *PAYLOAD)


def check_replaceable(output: Path) -> None:
    """Only nothing, an empty folder or a bundle may be replaced."""
    if output.resolve() == Path.cwd():
        raise InputError("A bundle replaces its folder, so it cannot be the current one. Name another folder.")
    for path in (output, *(output / name for name in _OURS if output.is_dir())):
        check_writable(path)
    if not output.exists() or (output.is_dir() and not any(output.iterdir())):
        return
    try:
        read_document(output)
        list(os.walk(output, onerror=_refuse_unreadable))
    except InputError as error:
        raise InputError(
            f"{output} exists and is not a bundle that this release can replace, so it is left alone. "
            "Choose another --output, or remove it yourself."
        ) from error


@contextmanager
def staged_bundle(output: Path) -> Iterator[Path]:
    """As `staged`, for a bundle. Files that the user added to the old one are kept."""
    check_replaceable(output)
    with staged(output, keep=lambda name: name not in _OURS) as folder:
        yield folder
        check_replaceable(output)
        for name in PAYLOAD:  # A first engine holds the same weights as the graph, so it is as private.
            if (folder / name).exists() and (output / MODEL).exists():
                inherit_access(output / MODEL, folder / name)


@contextmanager
def staged(output: Path, keep: Callable[[str], bool] = lambda name: False) -> Iterator[Path]:
    """Yield a hidden folder beside `output`, which takes its place if the block succeeds.

    What is replaced passes on its mode. The entries of `output` that `keep` accepts stay the very same files, so a
    log that is held open goes on being written. What a killed process left in the block is removed by the next call.
    """
    output = output.resolve()
    check_writable(output)
    prefix = f".{output.name}.partial-"
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        locked = LockedFolder(output.parent, prefix)
    except OSError as error:
        raise InputError(f"Cannot write in {output.parent}: {error.strerror}. Choose another --output.") from error
    with locked as folder:
        if output.exists():
            inherit_access(output, folder)
        yield folder
        for path in list(folder.rglob("*")):
            if path.is_file() and os.access(path, os.W_OK):
                with path.open("ab") as file:
                    os.fsync(file.fileno())
            if (old := output / path.relative_to(folder)).exists():
                check_writable(old)
                inherit_access(old, path)
        # From here on it may hold the only copy of a user's file, so it moves to where no later call removes it.
        folder = folder.rename(output.with_name(prefix + uuid.uuid4().hex[:8]))
    _replace(output, folder, keep)


def _replace(output: Path, folder: Path, keep: Callable[[str], bool]) -> None:
    try:
        # Links first, so that a kill at any point loses nothing. Then the originals, with whatever came since.
        for extra in _kept(output, keep):
            if extra.is_dir() and not extra.is_symlink():
                shutil.copytree(extra, folder / extra.name, symlinks=True, copy_function=_link)
            else:
                _link(extra, folder / extra.name)
        _swap(folder, output)
        for extra in _kept(folder, keep):
            with suppress(OSError):  # A read-only folder cannot be moved, and its links stand in for it.
                _swap(extra, output / extra.name)
    finally:
        for root, _, _ in os.walk(folder):
            with suppress(OSError):  # Nor can it be emptied.
                os.chmod(root, 0o700)
        shutil.rmtree(folder, ignore_errors=True)


def _refuse_unreadable(error: OSError) -> None:
    raise error


def _kept(folder: Path, keep: Callable[[str], bool]) -> list[Path]:
    return [path for path in folder.iterdir() if keep(path.name)] if folder.exists() else []


def _link(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:  # Some file systems have no hard links.
        shutil.copy2(source, target, follow_symlinks=False)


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
