"""An export's options taken together: the combinations that cannot work are refused at once."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from swin_deploy.errors import InputError
from swin_deploy.gpu.flavours import installed_flavours
from swin_deploy.images.files import find_images
from swin_deploy.support.progress import log
from swin_deploy.values.options import (
    CalibrationOptions,
    EngineOptions,
    ExportLimits,
    GraphOptions,
    Overrides,
    flag,
    reject_unknown,
)
from swin_deploy.values.recipes import FP32, Lowering, Recipe, recipe_for
from swin_deploy.values.sizes import SizeRange


@dataclass(frozen=True)
class Request:
    graph: GraphOptions
    overrides: Overrides
    calibration: CalibrationOptions
    engine: EngineOptions
    limits: ExportLimits

    @property
    def recipe(self) -> Recipe:
        recipe = recipe_for(self.graph.backend, self.graph.precision)
        return recipe.unfused if self.graph.lowering == "slices" else recipe

    @property
    def lowering(self) -> Lowering:
        return self.graph.lowering or self.recipe.lowerings[0]

    @property
    def min_sqnr(self) -> float:
        return self.recipe.tolerance.outputs if self.limits.min_sqnr is None else self.limits.min_sqnr

    @property
    def sizes(self) -> SizeRange | None:
        return self.graph.size if isinstance(self.graph.size, SizeRange) else None

    @property
    def whole(self) -> bool:
        return self.graph.outputs == ("model",)

    @property
    def builds_plan(self) -> bool:
        """Without TensorRT the bundle is still written, for `build` to finish on the target."""
        engine = self.engine.engine
        return self.recipe.has_engine and engine != "none" and (engine != "auto" or bool(installed_flavours()))


def parse_request(keywords: dict[str, Any]) -> Request:
    keywords = dict(keywords)
    graph, calibration = GraphOptions.take(keywords), CalibrationOptions.take(keywords)
    request = Request(
        graph, Overrides.take(keywords), calibration, EngineOptions.take(keywords), ExportLimits.take(keywords)
    )
    reject_unknown(keywords)
    for folder in filter(None, (request.limits.check_data, calibration.calibration_data)):
        find_images(folder)

    request.limits.check_images(bool(request.limits.check_data), "--check-data")
    if graph.example_inputs is not None and not request.whole:
        raise InputError("--example-inputs is for a whole model. Add --outputs model, or drop it.")
    ranged, given = request.sizes is not None, sorted(request.overrides.model_fields_set)
    for keyword in given:
        if keyword in (("resize", "crop_fraction", "crop_offset") if ranged else ("shortest_edge", "longest_edge")):
            kind = "one size, as a range keeps each image's shape" if ranged else "a range of sizes"
            raise InputError(f"{flag(keyword)} is for {kind}. Drop it, or change --size.")
    if ranged and request.recipe.has_engine and not request.recipe.half:
        raise InputError(
            "TensorRT fuses no FP32 attention. Use --precision fp16 for a range, or export one bundle for each size."
        )
    if ranged and request.lowering != "gather":
        raise InputError("A range of sizes is always lowered to gathers. Drop --lowering.")
    if request.overrides.full_scale and graph.input_type == "uint8":
        raise InputError("--input-type uint8 would round deep images to 8 bits. Drop it, or --full-scale.")
    recipe = request.recipe
    if not recipe.has_engine and (given := sorted(request.engine.model_fields_set)):
        raise InputError(f"{flag(given[0])} is for TensorRT. Add --backend tensorrt, or drop it.")
    if not recipe.calibrated and (given := sorted(calibration.model_fields_set - {"calibration_data"})):
        raise InputError(f"{flag(given[0])} is for --backend tensorrt --precision int8. Add those, or drop it.")
    if graph.opset not in recipe.opsets or request.lowering not in recipe.lowerings:
        raise InputError(
            f"{recipe.precision.upper()} for {recipe.backend} is always opset {recipe.opsets[0]} with the "
            f"{recipe.lowerings[0]} lowering. Drop --opset and --lowering."
        )
    if recipe.exact and request.limits.min_sqnr is not None and request.limits.min_sqnr < FP32.outputs:
        log.warning("The FP32 graph must reach %g dB on the CPU, whatever --min-sqnr says.", FP32.outputs)
    cached = calibration.calibration_cache and calibration.calibration_cache.exists()
    if recipe.calibrated and not (calibration.calibration_data or cached):
        raise InputError(
            "INT8 for TensorRT needs activation ranges. Pass --calibration-data with a folder of about 100 typical "
            "images, or an existing --calibration-cache."
        )
    if calibration.calibration_data and not (recipe.calibrated or recipe.half):
        log.warning("This build needs no calibration, so --calibration-data is not used.")
    return request
