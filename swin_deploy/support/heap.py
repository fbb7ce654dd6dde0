"""Giving freed memory back to the system."""

from __future__ import annotations

import ctypes
import gc
import platform


def return_freed_memory() -> None:
    """A graph's nodes refer to each other, so a copy outlives its last use."""
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    """glibc keeps what is freed mid-heap."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
