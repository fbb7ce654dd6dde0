"""Silencing what native libraries print."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Descriptors belong to the whole process. Without the lock, one thread could save and later restore the null device.
_lock = threading.RLock()


@contextmanager
def silenced(descriptor: int) -> Iterator[None]:
    """Discard what the process writes to a file descriptor. Threads take turns."""
    with _lock:
        sys.stdout.flush()
        original = os.dup(descriptor)
        try:
            with open(os.devnull, "wb") as null_device:
                os.dup2(null_device.fileno(), descriptor)
            yield
        finally:
            sys.stdout.flush()
            os.dup2(original, descriptor)
            os.close(original)
