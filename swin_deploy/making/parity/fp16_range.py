"""The check that no FP16 tensor overflows. A CPU computes FP16 nodes in float32, and would hide what a GPU does."""

from __future__ import annotations

import numpy as np

from swin_deploy.bundle.parity_report import StageResult
from swin_deploy.bundle.store import MODEL, Bundle
from swin_deploy.errors import UnavailableError, require
from swin_deploy.images.feed import Feed
from swin_deploy.support.arrays import Arrays

_NAME = "FP16 range"


def check_fp16_range(bundle: Bundle, feed: Feed, examples: Arrays) -> StageResult:
    try:
        onnx = require("onnx", "This check")
        require("onnx_ir", "This check")
    except UnavailableError as error:
        return StageResult(_NAME, "not run", str(error), check="range")
    from swin_deploy.calibration.peaks import measure_peaks

    peaks = measure_peaks(onnx.load(bundle.path / MODEL), onnx.TensorProto.FLOAT16, [feed], examples).values
    for tensor, peak in peaks.items():
        if not peak <= np.finfo(np.float16).max.item():
            detail = f"{tensor} overflows. Export again with images like these as --calibration-data"
            return StageResult(_NAME, "failed", detail, check="range")
    detail = f"the largest FP16 value is {max(peaks.values(), default=0):.5g} of 65504"
    return StageResult(_NAME, "passed", detail, check="range")
