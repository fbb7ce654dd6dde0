"""Keeping arrays on disk until they are needed again."""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from swin_deploy.errors import UnavailableError
from swin_deploy.support.arrays import Array, Arrays

# Gives a new copy of an array that was kept.
Kept = Callable[[], Array]
# An array of fewer bytes than this stays in memory.
_LEAST_BYTES = 2**16


@contextmanager
def in_temporary_folder() -> Iterator[None]:
    """Name the remedy if a write there fails."""
    try:
        yield
    except OSError as error:
        raise UnavailableError(
            f"Cannot write to the temporary folder {tempfile.gettempdir()} ({error.strerror}). Make room there for a "
            "few copies of the weights, or set TMPDIR to another folder."
        ) from error


class Spool:
    """A temporary file with no name. It lasts as long as anything that is kept in it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    @property
    def nbytes(self) -> int:
        return self._file.seek(0, os.SEEK_END)

    def keep(self, array: Array) -> Kept:
        if array.nbytes < _LEAST_BYTES:
            return array.copy().copy
        with in_temporary_folder():
            start = self._file.seek(0, os.SEEK_END)
            self._file.write(np.ascontiguousarray(array).data)
            self._file.flush()
        shape = array.shape
        dtype = array.dtype

        def read() -> Array:
            copy = np.empty(shape, dtype)
            self._file.seek(start)
            self._file.readinto(copy.data)
            return copy

        return read


class SpooledArrays(Mapping[str, Array]):
    """Named arrays in a spool of their own. Each look-up gives a new copy."""

    def __init__(self) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._kept: dict[str, Kept] = {}
        self._spool = Spool()

    def add(self, arrays: Arrays) -> None:
        for name, array in arrays.items():
            self.shapes[name] = array.shape
            self._kept[name] = self._spool.keep(array)

    def __getitem__(self, name: str) -> Array:
        return self._kept[name]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._kept)

    def __len__(self) -> int:
        return len(self._kept)
