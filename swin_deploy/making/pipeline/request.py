"""An export's options taken together: the combinations that cannot work are refused at once."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from swin_deploy.bundle.decoding import SPATIAL_TASKS
from swin_deploy.bundle.recipes import FP32, Lowering, Recipe, recipe_for
from swin_deploy.bundle.sizes import SizeRange, size_text
from swin_deploy.errors import InputError
from swin_deploy.images.files import find_images
from swin_deploy.making.options import CalibrationOptions, EngineOptions, ExportLimits, GraphOptions, Overrides
from swin_deploy.scoring.options import TruthOptions
from swin_deploy.serving.gpu.flavours import installed_flavours
from swin_deploy.support.options import flag, reject_unknown
from swin_deploy.support.progress import log

_MOST_CHANNELS = 4
_FOR_WHOLE_MODELS = (
    "example_inputs",
    "per_image_inputs",
    "fixed_inputs",
    "input_lengths",
    "mixes_images",
    "keep",
    "output_scale",
    "stuff",
    "prompt",
    "prompt_length",
    "tokenizer",
)


@dataclass(frozen=True)
class Request:
    """All the options of one export, by group."""

    graph: GraphOptions
    overrides: Overrides
    calibration: CalibrationOptions
    engine: EngineOptions
    limits: ExportLimits
    truth: TruthOptions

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
    def builds_engine(self) -> bool:
        """Without TensorRT the bundle is still written, for `build` to finish on the target."""
        engine = self.engine.engine
        return self.recipe.has_engine and engine != "none" and (engine != "auto" or bool(installed_flavours()))


def parse_request(keywords: dict[str, Any], takes_volumes: bool = False) -> Request:
    keywords = dict(keywords)
    if takes_volumes and isinstance(keywords.get("size"), (tuple, list)):
        keywords["size"] = size_text(keywords["size"])  # For any other model, three numbers are a range.
    request = Request(
        graph=GraphOptions.take(keywords),
        calibration=CalibrationOptions.take(keywords),
        overrides=Overrides.take(keywords),
        engine=EngineOptions.take(keywords),
        limits=ExportLimits.take(keywords),
        truth=TruthOptions.take(keywords),
    )
    reject_unknown(keywords)
    request = replace(request, graph=with_implied_outputs(request.graph, request.overrides))
    for folder in filter(None, (request.limits.check_data, request.calibration.calibration_data)):
        find_images(folder)
    request.limits.check_images(bool(request.limits.check_data), "--check-data")
    request.truth.check_images(bool(request.limits.check_data), "--check-data")
    _check_inputs(request)
    _check_recipe(request)
    return request


def with_implied_outputs(graph: GraphOptions, overrides: Overrides) -> GraphOptions:
    """A task such as segmentation needs the whole model, and so does a video or a volume."""
    if isinstance(graph.size, tuple) and len(graph.size) > 2 and graph.outputs != ("model",):
        if graph.outputs or graph.size[0] <= _MOST_CHANNELS:
            raise InputError(
                f"--size {size_text(graph.size)} is that of a video, a volume or a stack of pictures, which needs "
                "--outputs model. For an image, leave out the channels and give HEIGHTxWIDTH."
            )
        return graph.model_copy(update={"outputs": ("model",)})
    if overrides.task not in SPATIAL_TASKS:
        return graph
    if graph.outputs not in (None, ("model",)):
        raise InputError(f"--task {overrides.task} needs the model's own outputs. Remove --outputs.")
    return graph.model_copy(update={"outputs": ("model",)})


def _check_inputs(request: Request) -> None:
    graph = request.graph
    for keyword in _FOR_WHOLE_MODELS:
        value = getattr(graph, keyword)
        if value is not None and value is not False and not request.whole:
            raise InputError(f"{flag(keyword)} is for a whole model. Add --outputs model, or remove it.")
    given = request.overrides.model_fields_set
    if request.sizes and (unused := sorted(given & {"resize", "crop_fraction", "crop_offset"})):
        raise InputError(
            f"{flag(unused[0])} is for one size, as a range keeps each image's shape. Remove it, or change --size."
        )
    if not request.sizes and (unused := sorted(given & {"shortest_edge", "longest_edge"})):
        raise InputError(f"{flag(unused[0])} is for a range of sizes. Remove it, or change --size.")
    if graph.size_multiple and not request.sizes:
        raise InputError("--size-multiple is for a range of sizes. Give one with --size MIN:OPT:MAX, or remove it.")
    if request.overrides.full_scale and graph.input_type == "uint8":
        raise InputError("--input-type uint8 would round 16-bit images to 8 bits. Remove it, or --full-scale.")


def _check_recipe(request: Request) -> None:
    recipe = request.recipe
    calibration = request.calibration
    if request.sizes and not recipe.takes_ranges:
        raise InputError(
            "TensorRT fuses no FP32 attention. Use --precision fp16 for a range, or export one bundle for each size."
        )
    if request.sizes and request.lowering != "gather":
        raise InputError("A range of sizes is always lowered to gathers. Remove --lowering.")
    if not recipe.has_engine and (given := sorted(request.engine.model_fields_set)):
        raise InputError(f"{flag(given[0])} is for TensorRT. Add --backend tensorrt, or remove it.")
    if not recipe.calibrated and (given := sorted(calibration.model_fields_set - {"calibration_data"})):
        raise InputError(f"{flag(given[0])} is for --backend tensorrt --precision int8. Add those, or remove it.")
    if request.graph.opset not in recipe.opsets or request.lowering not in recipe.lowerings:
        raise InputError(
            f"{recipe.precision.upper()} for {recipe.backend} is always opset {recipe.opsets[0]} with the "
            f"{recipe.lowerings[0]} lowering. Remove --opset and --lowering."
        )
    if recipe.exact and request.limits.min_sqnr is not None and request.limits.min_sqnr < FP32.outputs:
        log.warning("The FP32 graph must reach %g dB on the CPU, whatever --min-sqnr says.", FP32.outputs)
    cached = calibration.calibration_cache and calibration.calibration_cache.exists()
    if recipe.calibrated and not (calibration.calibration_data or cached):
        raise InputError(
            "INT8 for TensorRT needs activation ranges. Pass --calibration-data with a folder of about 100 typical "
            "images, or an existing --calibration-cache."
        )
