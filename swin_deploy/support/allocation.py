"""Making memory cheaper to get, for a job that allocates and frees large tensors all the time."""

from __future__ import annotations

import ctypes
import gc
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
_in_force = ContextVar("allocator_parameters", default=_USUAL)


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Have glibc keep a freed tensor's memory for the next, as the system would clear each page of it again.

    The garbage collector meanwhile passes over the objects that exist already, of which PyTorch has a million.
    """
    gc.freeze()
    try:
        with _allocating(_REUSING):
            yield
    finally:
        gc.unfreeze()


@contextmanager
def tensors_off_the_heap() -> Iterator[None]:
    """For a step that leaves many small objects behind. They would split each freed tensor's room, and so waste it."""
    return_freed_memory()
    with _allocating(_MAPPING):
        yield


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
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in parameters.items():
            ctypes.CDLL(None).mallopt(parameter, value)
