"""Respecting the permissions and the owner of a file that is being replaced."""

from __future__ import annotations

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from swin_deploy.errors import InputError


def check_writable(path: Path) -> None:
    """Refuse a write-protected path. A rename would replace it regardless, and os.access lets root write anything."""
    if path.exists() and not (path.stat().st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):
        raise InputError(f"{path} is write-protected, so it is left alone. Choose another path, or chmod u+w it.")


def inherit_access(old: Path, new: Path) -> None:
    """Give `new` the mode of `old`, and its group and owner as far as this user may."""
    status = old.stat()
    if hasattr(os, "chown"):
        # Two calls, because a user may be allowed to change the group but not the owner.
        with suppress(OSError):
            os.chown(new, -1, status.st_gid)
        with suppress(OSError):
            os.chown(new, status.st_uid, -1)
    shutil.copymode(old, new)
