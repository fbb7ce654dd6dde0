"""An export's options taken together: the combinations that cannot work are refused at once."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from swin_deploy.errors import InputError
from swin_deploy.images.files import find_images
from swin_deploy.options import (
    CalibrationOptions,
    EngineOptions,
    ExportLimits,
    GraphOptions,
    Lowering,
    Overrides,
    flag,
    reject_unknown,
)
from swin_deploy.progress import log
from swin_deploy.runners.flavours import installed_flavours


@dataclass(frozen=True)
class Request:
    graph: GraphOptions
    overrides: Overrides
    calibration: CalibrationOptions
    engine: EngineOptions
    limits: ExportLimits

    @property
    def lowering(self) -> Lowering:
        """The fused kernels read indices, and a gather gives TensorRT no more layers than slices do."""
        gathers = self.graph.backend == "tensorrt" or self.graph.precision == "int8"
        return self.graph.lowering or ("gather" if gathers else "slices")

    @property
    def builds_plan(self) -> bool:
        """Without TensorRT the bundle is still written, for `build` to finish on the target."""
        engine = self.engine.engine
        return (
            self.graph.backend == "tensorrt" and engine != "none" and (engine != "auto" or bool(installed_flavours()))
        )


def parse_request(keywords: dict[str, Any]) -> Request:
    keywords = dict(keywords)
    graph, calibration = GraphOptions.take(keywords), CalibrationOptions.take(keywords)
    request = Request(
        graph, Overrides.take(keywords), calibration, EngineOptions.take(keywords), ExportLimits.take(keywords)
    )
    reject_unknown(keywords)
    for folder in filter(None, (request.limits.check_data, calibration.calibration_data)):
        find_images(folder)

    if request.limits.min_agreement is not None and not request.limits.check_data:
        raise InputError("Agreement means something only on real images. Add --check-data, or drop --min-agreement.")
    int8, tensorrt = graph.precision == "int8", graph.backend == "tensorrt"
    if not tensorrt and (given := sorted(request.engine.model_fields_set)):
        raise InputError(f"{flag(given[0])} is for TensorRT. Add --backend tensorrt, or drop it.")
    if not (int8 and tensorrt) and (given := sorted(calibration.model_fields_set - {"calibration_data"})):
        raise InputError(f"{flag(given[0])} is for --backend tensorrt --precision int8. Add those, or drop it.")
    if int8 and not tensorrt and (graph.opset != 17 or request.lowering != "gather"):
        raise InputError("INT8 for ONNX Runtime is always opset 17 with gathers. Drop --opset and --lowering.")
    cached = calibration.calibration_cache and calibration.calibration_cache.exists()
    if int8 and tensorrt and not (calibration.calibration_data or cached):
        raise InputError(
            "INT8 for TensorRT needs activation ranges. Pass --calibration-data with a folder of about 100 typical "
            "images, or an existing --calibration-cache."
        )
    if calibration.calibration_data and (graph.precision == "fp32" or (int8 and not tensorrt)):
        log.warning("This build needs no calibration, so --calibration-data is not used.")
    return request
