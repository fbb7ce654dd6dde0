"""The custom-op library that runs an INT8 graph's fused nodes inside ONNX Runtime."""

from __future__ import annotations

import ctypes
import functools
import pkgutil
from pathlib import Path

from swin_deploy.errors import UnavailableError
from swin_deploy.kernels.contract import DOMAIN as DOMAIN

LIBRARY_NAME = "libswin_deploy_kernels.so"
REBUILD = "Install a C++17 compiler (apt install g++) and reinstall swin-deploy on x86-64 Linux."


def kernel_library_path() -> Path:
    """The library to register in any ONNX Runtime session, from Python, C++ or Triton."""
    if path := _built():
        return path
    raise UnavailableError(f"The fused-kernel library was not built. {REBUILD}")


@functools.cache
def instruction_set() -> str | None:
    """Which kernels this machine would run, or None if there is no library or the CPU does not suit."""
    if not (path := _built()):
        return None
    try:
        query = ctypes.CDLL(str(path)).swin_deploy_instruction_set
    except OSError:  # Built for another system.
        return None
    query.restype = ctypes.c_char_p
    return (query() or b"").decode() or None


def _built() -> Path | None:
    # Run from a checkout, the package also spans the installed copy, which is where the library is.
    paths = (Path(folder, LIBRARY_NAME) for folder in pkgutil.extend_path(__path__, __name__))
    return next(filter(Path.is_file, paths), None)
