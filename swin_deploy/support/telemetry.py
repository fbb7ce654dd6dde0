"""Keeping ONNX Runtime from reporting to its makers. Its uploader can also hang a process that is exiting."""

from __future__ import annotations

import os
import sys

VARIABLE = "ORT_DISABLE_TELEMETRY"


def turn_off_unless_chosen() -> None:
    """ONNX Runtime reads the variable once, as it is imported. After that, only its own function has an effect."""
    if VARIABLE in os.environ:
        return
    os.environ[VARIABLE] = "1"
    if onnxruntime := sys.modules.get("onnxruntime"):
        onnxruntime.disable_telemetry_events()
