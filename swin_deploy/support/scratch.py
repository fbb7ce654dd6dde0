"""Temporary folders that do not pile up when processes are killed."""

from __future__ import annotations

import os
import shutil
import socket
import tempfile
import weakref
import zlib
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from swin_deploy.support.spool import in_temporary_folder

# No folder of a user has both the prefix and a folder of this name in it.
_FILES = "swin-deploy-scratch"


class Scratch:
    """An empty temporary folder at `path`, which lasts until `remove`, or else as long as this object.

    A killed process can remove nothing. So each folder has a lock, which ends with its process, and making a folder
    first removes those of this machine whose lock is free.
    """

    def __init__(self) -> None:
        _remove_abandoned()
        with in_temporary_folder():
            folder = Path(tempfile.mkdtemp(prefix=_prefix()))
            lock = _lock_of(folder)
            self.remove = weakref.finalize(self, _remove, folder, lock)
            lock.acquire()
            self.path = folder / _FILES  # It appears only now, so no other process finds it before it is locked.
            self.path.mkdir()

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.remove()


def _prefix() -> str:
    """Machines may share a temporary folder, as in a cluster, and yet not see each other's locks."""
    return f"swin-deploy-{zlib.crc32(os.fsencode(socket.gethostname())):08x}-"


def _remove_abandoned() -> None:
    for files in Path(tempfile.gettempdir()).glob(f"{_prefix()}*/{_FILES}"):
        with suppress(OSError):  # It is in use, or it is another user's.
            lock = _lock_of(files.parent)
            lock.acquire(blocking=False)
            _remove(files.parent, lock)


def _lock_of(folder: Path) -> FileLock:
    return FileLock(folder / "lock", thread_local=False)


def _remove(folder: Path, lock: FileLock) -> None:
    lock.release()
    shutil.rmtree(folder, ignore_errors=True)
