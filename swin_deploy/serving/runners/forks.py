"""Objects that a forked child must never destroy.

A session's destructor joins its threads, and a child has none of them, so it would hang or crash. CUDA does not
survive a fork at all. The child therefore keeps what it inherited until it exits.
"""

from __future__ import annotations

import ctypes
import os
import weakref
from typing import Any

_alive: weakref.WeakSet[Any] = weakref.WeakSet()


def spare_in_forks(owner: object) -> None:
    """Keep a forked child from ever destroying `owner`."""
    _alive.add(owner)


def _keep_for_ever() -> None:
    for owner in _alive:
        # A reference from a global would not do, because the interpreter clears those as it exits.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_for_ever)
