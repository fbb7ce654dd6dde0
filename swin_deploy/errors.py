"""The errors that users can act on. Anything else that escapes is a bug."""

from __future__ import annotations

import importlib
from types import ModuleType


class SwinDeployError(Exception):
    """The base class of all errors that users can act on. The message names the cause and the remedy."""

    exit_status = 2


class InputError(SwinDeployError):
    """A bad argument, checkpoint, image or bundle."""


class GateError(SwinDeployError):
    """A gate on parity, accuracy or speed failed, or a bundle must not replace another."""

    exit_status = 1


class UnavailableError(SwinDeployError):
    """A needed package, backend or device is missing."""

    exit_status = 3


def first_line(error: BaseException) -> str:
    """Another library's message, cut down to fit inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__


def require(module: str, purpose: str, package: str | None = None) -> ModuleType:
    """Import an optional dependency, or raise an error that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnavailableError(
            f"{purpose} needs {module}, which does not import ({first_line(error)}). "
            f"Run: pip install {package or module}"
        ) from error
