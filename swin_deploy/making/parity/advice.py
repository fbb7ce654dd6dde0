"""What to tell the user when an export fails its gate."""

from __future__ import annotations

from typing import TYPE_CHECKING

from swin_deploy.bundle.parity_report import ParityReport, StageResult
from swin_deploy.bundle.recipes import FP32
from swin_deploy.serving.runners.checks.shortfalls import IMAGE_ALLOWANCE_DB, variation_limit
from swin_deploy.serving.runners.routes import route_of
from swin_deploy.support.options import flag
from swin_deploy.tasks import TASKS

if TYPE_CHECKING:
    from swin_deploy.making.model.model import Model

_BUG = "This is a fault in swin-deploy; please report it with the output of `inspect`."


def advice_for(report: ParityReport, model: Model) -> str:
    failure = report.failures[0]
    faulty = report.first_divergence
    fp32_is_wrong = any(_misses_fp32_limit(stage) for stage in report.failures)
    if faulty and (faulty not in model.signature.outputs or not fp32_is_wrong):
        return f"The graph does not compute {faulty}. {_BUG}"
    if fp32_is_wrong:
        return model.mismatch_advice(model.reference)
    if failure.check == "task":
        keyword = TASKS[model.task].limit_keywords[0]
        return (
            "Every block is sound, and their rounding changes the results too much. Give typical images with "
            f"--calibration-data, use a higher --precision, or accept it with {flag(keyword)}."
        )
    if failure.check == "pixels" and not model.transform:
        return "The graph is right, but our preprocessing is not the processor's. Choose the nearest with --resize."
    if failure.check in ("pixels", "whole"):
        return "The graph is right, but our preprocessing gives it other pixels than your transform gives your model."
    if failure.check == "range":
        return "FP16 would overflow on a GPU."
    if route_of(failure).is_engine:
        return (
            "The graph passes on a CPU, and the engine that TensorRT built from it does not. "
            "Try another TensorRT version, or a higher --precision."
        )
    limit = failure.min_sqnr or 0
    if _worst(failure) >= limit:
        if failure.variation_sqnr is not None and failure.variation_sqnr < variation_limit(limit):
            return (
                "That output is nearly the same for every image, and rounding drowns what differs. "
                "Use a higher --precision, or check on images that differ more with --check-data."
            )
        return "The graph computes the reference, and misses your limit on these images."
    if limit > FP32.outputs and _worst(failure) >= FP32.outputs:
        return "The graph equals the model to FP32's rounding, and your limit asks for more. Lower it."
    if failure.check == "samples":
        return (
            "`verify` checks a bundle on these synthetic samples, so they must pass too. "
            "Use a higher --precision, or a lower --min-sqnr."
        )
    return (
        "Every block is sound, and their rounding adds up. Check on real images with --check-data, or use a higher "
        "--precision. To see which blocks cost most, export with --min-sqnr 0 and run `verify --layers`."
    )


def _worst(stage: StageResult) -> float:
    """The highest limit that the stage's SQNRs would meet."""
    return min([stage.sqnr or 0, *(image.sqnr + IMAGE_ALLOWANCE_DB for image in stage.worst_images)])


def _misses_fp32_limit(stage: StageResult) -> bool:
    """Whether a graph with no rounding of ours differs from the reference."""
    if stage.check == "extremes":
        return True
    on_outputs = stage.check in ("model", "outputs", "sizes", "batch") and not route_of(stage).is_engine
    return on_outputs and (stage.min_sqnr or 0) >= FP32.outputs and _worst(stage) < FP32.outputs
