"""Keeps glibc from holding on to the memory of decoded images."""

from __future__ import annotations

import ctypes
import platform

# Two settings of glibc's `mallopt`.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_LARGE_BLOCK = 2**23


def return_large_blocks_at_once() -> None:
    """For the rest of the process. Otherwise glibc keeps a large image's memory for each thread that has had one."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, _LARGE_BLOCK)
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 2 * _LARGE_BLOCK)
