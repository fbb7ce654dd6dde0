"""The two flavours of TensorRT, regular and for RTX: importing them, and recording what they log."""

from __future__ import annotations

import ctypes
import importlib.util
from typing import Any, get_args

from swin_deploy.bundle.builds import Flavour
from swin_deploy.errors import UnavailableError, require

_OLDEST = (10, 12)
_LOGGERS: dict[str, Any] = {}


def for_cuda_12(flavour: Flavour) -> str:
    """A note for an install command, with the packages that an older driver needs."""
    return f"those need CUDA 13; for a driver older than 580, {flavour}-cu12 'cuda-bindings<13'"


def installed_flavours() -> list[Flavour]:
    return [flavour for flavour in get_args(Flavour) if importlib.util.find_spec(flavour.replace("-", "_"))]


def import_flavour(flavour: Flavour) -> Any:
    trt = require(flavour.replace("-", "_"), "This engine", f"{flavour} cuda-bindings ({for_cuda_12(flavour)})")
    if flavour == "tensorrt" and tuple(map(int, trt.__version__.split(".")[:2])) < _OLDEST:
        raise UnavailableError(f"TensorRT {trt.__version__} is too old. Run: pip install 'tensorrt>=10.12'")
    return trt


def recording_logger(trt: Any, keep: str | None = None) -> Any:
    """The shared logger, cleared. It keeps errors in `.errors`, and lines that contain `keep` in `.kept`.

    TensorRT sends all messages to the first logger that any live object was given, and does not keep that logger
    alive. So there is one for the whole process, and it is never freed.
    """

    class Logger(trt.ILogger):
        """A TensorRT logger that stores messages instead of printing them."""

        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []
            self.kept: list[str] = []
            self.keep: str | None = None

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.errors.append(message)
            elif self.keep is not None and self.keep in message:
                self.kept.append(message)

        def cause(self) -> str:
            """The first error since the last call."""
            errors = self.errors
            self.errors = []
            return errors[0].strip().partition("\n")[0][:300] if errors else "it gave no reason"

    fresh = Logger()
    logger = _LOGGERS.setdefault(trt.__name__, fresh)
    if logger is fresh:  # An engine may outlive this module as the interpreter exits.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(logger))
    logger.errors = []
    if keep is not None:
        logger.keep = keep
        logger.kept = []
    return logger
