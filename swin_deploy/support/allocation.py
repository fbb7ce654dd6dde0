"""Tuning glibc's allocator for a job that allocates and frees large blocks all the time."""

from __future__ import annotations

import ctypes
import gc
import mmap
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from swin_deploy.support.heap import return_freed_memory, trim_heap

# Parameters of glibc's `mallopt`.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4
# The old values cannot be read. These are the ones that glibc itself arrives at in a process with large tensors.
_USUAL = {_TRIM_THRESHOLD: 2**26, _MMAP_THRESHOLD: 2**25, _MMAP_MAX: 2**16}
_REUSING = _USUAL | {_TRIM_THRESHOLD: 2**30, _MMAP_MAX: 0}
_RETURNING = {_TRIM_THRESHOLD: 2**24, _MMAP_THRESHOLD: 2**23}
# How a user sets those parameters: as `MALLOC_<NAME>_`, or as `glibc.malloc.<name>` in GLIBC_TUNABLES.
_NAMES = ("trim_threshold", "mmap_threshold", "mmap_max")
# Python 3.12 freezes a few hundred objects by itself.
_MOST_FROZEN_BY_PYTHON = 1000
_MEMORY_COUNTS = Path("/proc/self/statm")
_MOST_WASTE = 2**28
_SECONDS_BETWEEN_LOOKS = 0.02


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Have glibc keep a freed tensor's memory for the next, as the system would clear each page of it again."""
    _set(_REUSING)
    try:
        with _old_objects_frozen(), _waste_returned():
            yield
    finally:
        _set(_USUAL)
        return_freed_memory()


def return_large_blocks_at_once() -> None:
    """For the rest of the process. Otherwise glibc keeps a large image's memory for each thread that has had one."""
    _set(_RETURNING)


@contextmanager
def _waste_returned() -> Iterator[None]:
    """Small objects split the room of freed tensors, so the heap may grow to twice what is in use.

    A thread gives the free pages back whenever the process has grown by `_MOST_WASTE` past the most that it has needed.
    """
    if platform.libc_ver()[0] != "glibc" or not _MEMORY_COUNTS.exists():
        yield
        return
    is_over = threading.Event()

    def watch() -> None:
        needed = _resident_bytes()
        while not is_over.wait(_SECONDS_BETWEEN_LOOKS):
            if _resident_bytes() <= needed + _MOST_WASTE:
                continue
            trim_heap()
            if _resident_bytes() > needed:  # Dead tensors may be held by cycles, which take longer to find.
                return_freed_memory()
                needed = max(needed, _resident_bytes())

    thread = threading.Thread(target=watch, name="swin-deploy heap", daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def _resident_bytes() -> int:
    return int(_MEMORY_COUNTS.read_text().split()[1]) * mmap.PAGESIZE


@contextmanager
def _old_objects_frozen() -> Iterator[None]:
    """Have the garbage collector pass over the objects that exist already, of which PyTorch has a million."""
    if gc.get_freeze_count() > _MOST_FROZEN_BY_PYTHON:  # Unfreezing would also undo what the program has frozen.
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _set(parameters: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc" and not _is_set_by_user():
        for parameter, value in parameters.items():
            ctypes.CDLL(None).mallopt(parameter, value)


def _is_set_by_user() -> bool:
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    return any(f"MALLOC_{name.upper()}_" in os.environ or f"glibc.malloc.{name}=" in tunables for name in _NAMES)
