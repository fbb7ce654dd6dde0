"""The marks by which a folder knows the files that `predict` wrote there. Each states one file's fingerprint.

A mark is an extended attribute of its file, so that a script which lists the folder finds only results. It also holds
a random token that is an attribute of the folder. A result that the user moves to another folder is then the user's.

Where the file system has no such attributes, a mark is an empty file in a hidden folder, the record. A folder that has
a record goes on using it. Either way, Ray's workers need no lock to add a mark.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path

from swin_deploy.support.replacing import inherit_access

RECORD = ".swin-deploy"
ATTRIBUTE = "user.swin-deploy"
_TOKEN_BYTES = 16


def add_mark(path: Path, fingerprint: str, partial: Path) -> None:
    """Mark the file `partial`, which is about to become `path`."""
    record = path.parent / RECORD
    if sys.platform == "linux" and not record.exists():
        with suppress(OSError):
            if ATTRIBUTE not in os.listxattr(path.parent):  # Not every file system heeds XATTR_CREATE.
                with suppress(FileExistsError):
                    os.setxattr(path.parent, ATTRIBUTE, os.urandom(_TOKEN_BYTES), os.XATTR_CREATE)
            os.setxattr(partial, ATTRIBUTE, _attribute(path, fingerprint))
            return
    with suppress(FileExistsError):
        record.mkdir()
        inherit_access(path.parent, record)  # Whoever may add a result may add its mark.
    _in_record(path, fingerprint).touch()


def has_mark(path: Path, fingerprint: str) -> bool:
    if sys.platform == "linux":
        with suppress(OSError):
            if os.getxattr(path, ATTRIBUTE) == _attribute(path, fingerprint):
                return True
    return _in_record(path, fingerprint).exists()


def drop_mark(path: Path, fingerprint: str) -> None:
    """For a file that is gone. An attribute has gone with it."""
    _in_record(path, fingerprint).unlink(missing_ok=True)


def _attribute(path: Path, fingerprint: str) -> bytes:
    return os.getxattr(path.parent, ATTRIBUTE) + fingerprint.encode()


def _in_record(path: Path, fingerprint: str) -> Path:
    return path.parent / RECORD / f".{fingerprint}"
