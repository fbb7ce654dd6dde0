"""The custom-op library that runs a graph's fused nodes inside ONNX Runtime."""

from __future__ import annotations

import ctypes
import functools
import os
import pkgutil
import platform
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TypeVar

from swin_deploy.errors import UnavailableError
from swin_deploy.kernels.contract import DOMAIN as DOMAIN
from swin_deploy.kernels.contract import OPERATORS
from swin_deploy.support.progress import log

T = TypeVar("T")

LIBRARY_NAME = "libswin_deploy_kernels.so"
# Values of SWIN_DEPLOY_ISA, from the lowest up.
CAPS = ("portable", "avx2", "avx-vnni", "avx512", "avx512-vnni", "amx")
# Raise this when a kernel comes to round differently, as it may then tip other ties than the stored samples have.
ROUNDING_REVISION = 2
REBUILD = "On x86-64 Linux, install a C++17 compiler (apt install g++) and reinstall, or use the manylinux wheel."


def kernel_library_path() -> Path:
    """The library to register in any ONNX Runtime session, from Python, C++ or Triton."""
    if path := _built():
        return path
    raise UnavailableError(f"The fused-kernel library was not built. {REBUILD}")


def instruction_set() -> str | None:
    """The instruction set that a new session would use, or None if there is no library or the CPU is too old."""
    library = _library()
    if not library:
        return None
    name = library.swin_deploy_instruction_set()
    return name.decode() if name else None


def fails_self_check(name: str) -> bool:
    """Whether this CPU has an instruction set that is not used, because its kernels give wrong results here."""
    library = _library()
    return bool(library and library.swin_deploy_fails_self_check(name.encode()))


def resampling_kernel() -> Callable[..., int] | None:
    """The function of `src/resample.cpp`, if this CPU can run it."""
    return _avx2_function("swin_deploy_resample_rows", arguments=10)


def blending_kernel() -> Callable[..., int] | None:
    """The function of `src/blend.cpp`, if this CPU can run it."""
    return _avx2_function("swin_deploy_blend", arguments=7)


def winners_kernel() -> Callable[..., int] | None:
    """The first function of `src/winners.cpp`, if this CPU can run it."""
    return _avx2_function("swin_deploy_winners", arguments=9)


def query_winners_kernel() -> Callable[..., int] | None:
    """The second function of `src/winners.cpp`, if this CPU can run it."""
    return _avx2_function("swin_deploy_winners_of_queries", arguments=13)


@functools.cache
def _avx2_function(name: str, arguments: int) -> Callable[..., int] | None:
    library = _library()
    if not library or instruction_set() in (None, "portable"):
        return None
    function = getattr(library, name)
    function.argtypes = [ctypes.c_void_p] * arguments  # Addresses and counts.
    return function


@functools.cache
def warn_if_missing() -> None:
    """Warn once if the library is missing on a system that could build it, because pip hides a failed build."""
    if (sys.platform, platform.machine()) == ("linux", "x86_64") and not _library():
        log.warning(
            "swin-deploy was installed without its fused kernels, so slower standard operators run. %s", REBUILD
        )


@contextmanager
def cutting_work_for(threads: int | None) -> Iterator[None]:
    """Tell the sessions that this thread opens how many threads they have. Otherwise they learn it over a few runs."""
    if not threads or not (library := _library()):
        yield
        return
    library.swin_deploy_state_threads(ctypes.c_size_t(threads))
    try:
        yield
    finally:
        library.swin_deploy_state_threads(ctypes.c_size_t(0))


def turn_to_open() -> AbstractContextManager[object]:
    """Within it, no other thread opens a `watched` session."""
    return _opening


def watched(open_session: Callable[[], T]) -> tuple[T, str | None, set[str]]:
    """Open a session. Return it, its instruction set, and the operators that ONNX Runtime gave to our kernels."""
    if not (library := _library()):
        return open_session(), None, set()
    if (cap := os.environ.get("SWIN_DEPLOY_ISA")) and cap not in CAPS:
        log.warning("SWIN_DEPLOY_ISA is %r, which caps nothing. Use one of %s.", cap, ", ".join(CAPS))

    def counts() -> dict[str, int]:
        return {
            kind: sum(library.swin_deploy_nodes_created((variant + kind).encode()) for variant in operator.variants)
            for kind, operator in OPERATORS.items()
        }

    with turn_to_open():
        before = counts()
        session = open_session()
        kinds = {kind for kind, count in counts().items() if count != before[kind]}
        isa = library.swin_deploy_latest_kernels().decode() if kinds else None
        return session, isa, kinds


@functools.cache
def _library() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL(str(kernel_library_path()))
    except (UnavailableError, OSError):  # OSError means that it was built for another system.
        return None
    library.swin_deploy_instruction_set.restype = ctypes.c_char_p
    library.swin_deploy_latest_kernels.restype = ctypes.c_char_p
    library.swin_deploy_nodes_created.restype = ctypes.c_uint64
    return library


def _new_lock() -> None:
    global _opening
    _opening = threading.RLock()


_opening = threading.RLock()
if hasattr(os, "register_at_fork"):  # A forked child lacks the thread that would release the lock.
    os.register_at_fork(after_in_child=_new_lock)


def _built() -> Path | None:
    # When Python runs in a checkout, the library may be only in the installed copy of the package, so search both.
    paths = (Path(folder, LIBRARY_NAME) for folder in pkgutil.extend_path(__path__, __name__))
    return next(filter(Path.is_file, paths), None)
