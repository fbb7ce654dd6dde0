"""Where we keep what belongs to this user and machine, and not to a bundle."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path


def cache_file(kind: str, key: str) -> Path:
    """The file for one key, in the folder of its kind. Neither need exist, and a user may delete both."""
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(root, "swin-deploy", kind, hashlib.sha256(key.encode()).hexdigest())
