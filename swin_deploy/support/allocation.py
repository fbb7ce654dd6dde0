"""Tuning glibc's allocator for a job that allocates and frees large blocks all the time."""

from __future__ import annotations

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from swin_deploy.support.heap import return_freed_memory

# Parameters of glibc's `mallopt`.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4
# The old values cannot be read. These are the ones that glibc itself arrives at in a process with large tensors.
_USUAL = {_TRIM_THRESHOLD: 2**26, _MMAP_THRESHOLD: 2**25, _MMAP_MAX: 2**16}
_REUSING = _USUAL | {_TRIM_THRESHOLD: 2**30, _MMAP_MAX: 0}
_MAPPING = _USUAL | {_MMAP_THRESHOLD: 2**20}
_RETURNING = {_TRIM_THRESHOLD: 2**24, _MMAP_THRESHOLD: 2**23}
# How a user sets those parameters: as `MALLOC_<NAME>_`, or as `glibc.malloc.<name>` in GLIBC_TUNABLES.
_NAMES = ("trim_threshold", "mmap_threshold", "mmap_max")
# Python 3.12 freezes a few hundred objects by itself.
_MOST_FROZEN_BY_PYTHON = 1000
_in_force = ContextVar("allocator_parameters", default=_USUAL)


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Have glibc keep a freed tensor's memory for the next, as the system would clear each page of it again."""
    with _old_objects_frozen(), _allocating(_REUSING):
        yield


@contextmanager
def tensors_off_the_heap() -> Iterator[None]:
    """For a step that leaves many small objects behind. They would split each freed tensor's room, and so waste it."""
    return_freed_memory()
    with _allocating(_MAPPING):
        yield


def return_large_blocks_at_once() -> None:
    """For the rest of the process. Otherwise glibc keeps a large image's memory for each thread that has had one."""
    _set(_RETURNING)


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


@contextmanager
def _allocating(parameters: dict[int, int]) -> Iterator[None]:
    token = _in_force.set(parameters)
    _set(parameters)
    try:
        yield
    finally:
        _in_force.reset(token)
        _set(_in_force.get())
        return_freed_memory()


def _set(parameters: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc" and not _is_set_by_user():
        for parameter, value in parameters.items():
            ctypes.CDLL(None).mallopt(parameter, value)


def _is_set_by_user() -> bool:
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    return any(f"MALLOC_{name.upper()}_" in os.environ or f"glibc.malloc.{name}=" in tunables for name in _NAMES)
