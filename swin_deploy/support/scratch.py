"""Temporary folders that do not pile up when processes are killed."""

from __future__ import annotations

import glob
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


class LockedFolder:
    """An empty folder at `path`, which lasts until `remove`, or else as long as this object.

    A killed process can remove nothing. So each folder has a lock, which ends with its process, and making a folder
    first removes those of this machine whose lock is free. Both lie in a folder in `parent` that starts with `prefix`.
    """

    def __init__(self, parent: Path, prefix: str) -> None:
        prefix += _machine()
        _remove_abandoned(parent, prefix)
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        lock = _lock_of(folder)
        self.remove = weakref.finalize(self, _remove, folder, lock)
        self.path = folder / _FILES
        try:
            lock.acquire(blocking=False)
        except (OSError, NotImplementedError):  # Some file systems have no locks. No process looks for this name.
            self.path = folder / "unlocked"
        self.path.mkdir()  # It appears only now, so no other process finds it before it is locked.

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.remove()


class Scratch(LockedFolder):
    """One in the system's temporary folder."""

    def __init__(self) -> None:
        with in_temporary_folder():
            super().__init__(Path(tempfile.gettempdir()), "swin-deploy-")


def _machine() -> str:
    """Machines may share a folder, as in a cluster, and yet not see each other's locks."""
    return f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}-"


def _remove_abandoned(parent: Path, prefix: str) -> None:
    for files in parent.glob(f"{glob.escape(prefix)}*/{_FILES}"):
        with suppress(OSError, NotImplementedError):  # It is in use, or it is another user's.
            lock = _lock_of(files.parent)
            lock.acquire(blocking=False)
            _remove(files.parent, lock)


def _lock_of(folder: Path) -> FileLock:
    return FileLock(folder / "lock", thread_local=False)


def _remove(folder: Path, lock: FileLock) -> None:
    lock.release()
    shutil.rmtree(folder, ignore_errors=True)
