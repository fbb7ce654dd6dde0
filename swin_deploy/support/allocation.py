"""Making memory cheaper to get, for a job that allocates and frees large tensors all the time."""

from __future__ import annotations

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

from swin_deploy.support.heap import return_freed_memory

# Parameters of glibc's `mallopt`.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4
# The old values cannot be read. These are the ones that glibc itself arrives at in a process with large tensors.
_USUAL = {_TRIM_THRESHOLD: 2**26, _MMAP_THRESHOLD: 2**25, _MMAP_MAX: 2**16}
_REUSING = _USUAL | {_TRIM_THRESHOLD: 2**30, _MMAP_MAX: 0}


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Have glibc keep a freed tensor's memory for the next, as the system would clear each page of it again.

    The garbage collector meanwhile passes over the objects that exist already, of which PyTorch has a million.
    """
    gc.freeze()
    _set(_REUSING)
    try:
        yield
    finally:
        _set(_USUAL)
        return_freed_memory()
        gc.unfreeze()


def _set(parameters: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in parameters.items():
            ctypes.CDLL(None).mallopt(parameter, value)
