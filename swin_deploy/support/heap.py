"""Giving freed memory back to the system."""

from __future__ import annotations

import ctypes
import platform


def return_freed_memory() -> None:
    """glibc keeps what is freed in the middle of its heap, which after copying a few graphs can be gigabytes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
