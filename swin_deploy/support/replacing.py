"""What replacing a file owes to the one that was there."""

from __future__ import annotations

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from swin_deploy.errors import InputError


def check_writable(path: Path) -> None:
    """A rename ignores the permissions of what it replaces, and root ignores them all, so the mode is read here."""
    if path.exists() and not (path.stat().st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):
        raise InputError(f"{path} is write-protected, so it is left alone. Choose another path, or chmod u+w it.")


def inherit_access(old: Path, new: Path) -> None:
    """Give `new` the mode of `old`, and its group and owner as far as this user may."""
    before = old.stat()
    for owner, group in ((-1, before.st_gid), (before.st_uid, -1)) if hasattr(os, "chown") else ():
        with suppress(OSError):
            os.chown(new, owner, group)
    shutil.copymode(old, new)
