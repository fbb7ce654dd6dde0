"""Built models are reused only while everything that they were built from is the same."""

from __future__ import annotations

import functools
import hashlib
import shutil
from collections.abc import Callable
from importlib import import_module, metadata
from pathlib import Path

import numpy as np

from swin_deploy.support.progress import step


def once(path: Path, make: Callable[[Path], object], *inputs: object) -> Path:
    """Build `path`, unless a finished build had these inputs, these packages and this benchmark code."""
    stamp = path.with_name(f"{path.name}.stamp")
    wanted = fingerprint(*inputs)
    if not (path.exists() and stamp.exists() and stamp.read_text() == wanted):
        stamp.unlink(missing_ok=True)
        shutil.rmtree(path, ignore_errors=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        with step(f"Building {path}"):
            make(path)
        stamp.write_text(wanted)
    return path


def fingerprint(*inputs: object) -> str:
    """A hash of the inputs, the installed packages and the benchmark code. Paths and arrays are hashed by content."""
    digest = hashlib.sha256(_environment())
    for item in inputs:
        if isinstance(item, Path):
            for file in sorted(filter(Path.is_file, [item, *item.rglob("*")])):
                digest.update(file.read_bytes())
        else:
            digest.update(item.tobytes() if isinstance(item, np.ndarray) else repr(item).encode())
    return digest.hexdigest()


@functools.cache
def our_code() -> str:
    packages = (import_module(f"swin_deploy{name}") for name in ("", ".exporters", ".calibration"))
    return fingerprint(*(file for package in packages for file in sorted(Path(package.__path__[0]).rglob("*.py"))))


@functools.cache
def _environment() -> bytes:
    versions = sorted(f"{package.name} {package.version}" for package in metadata.distributions())
    return repr([versions, *(file.read_text() for file in sorted(Path(__file__).parent.glob("*.py")))]).encode()
