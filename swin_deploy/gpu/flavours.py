"""Regular TensorRT and TensorRT for RTX: importing either, and listening to it."""

from __future__ import annotations

import importlib.util
from typing import Any, get_args

from swin_deploy.errors import UnavailableError, require
from swin_deploy.values.options import Flavour

_OLDEST = (10, 12)
# TensorRT keeps a global pointer to the first logger that it is given, so that one must never be freed.
_FIRST_LOGGERS: dict[str, Any] = {}


def installed_flavours() -> list[Flavour]:
    return [flavour for flavour in get_args(Flavour) if importlib.util.find_spec(flavour.replace("-", "_"))]


def import_flavour(flavour: Flavour) -> Any:
    trt = require(flavour.replace("-", "_"), "This engine", f"{flavour} cuda-bindings")
    if flavour == "tensorrt" and tuple(map(int, trt.__version__.split(".")[:2])) < _OLDEST:
        raise UnavailableError(f"TensorRT {trt.__version__} is too old. Run: pip install 'tensorrt>=10.12'")
    return trt


def recording_logger(trt: Any, keep: str | None = None) -> Any:
    """A logger that keeps errors in `.errors`, and lines that contain `keep` in `.kept`."""

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []
            self.kept: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.errors.append(message)
            elif keep is not None and keep in message:
                self.kept.append(message)

        def cause(self) -> str:
            """The first error since the last call."""
            errors, self.errors = self.errors, []
            return errors[0].strip().partition("\n")[0][:300] if errors else "it gave no reason"

    logger = Logger()
    _FIRST_LOGGERS.setdefault(trt.__name__, logger)
    return logger
