"""What a user can ask for, validated before any slow work starts."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
)

from swin_deploy.errors import InputError
from swin_deploy.values.dialects import DIALECTS
from swin_deploy.values.recipes import PROVIDER_ROUTES, Backend, Lowering, Precision
from swin_deploy.values.sizes import SizeRange
from swin_deploy.values.spec import (
    Activation,
    CropOffset,
    Interpolation,
    Pooling,
    Preprocessing,
    ResizeMode,
    Size,
    Task,
)

DEFAULT_MODEL = "microsoft/swin-tiny-patch4-window7-224"
MAX_SIDE = 4096
MAX_PIXELS = 2048 * 2048
MAX_BATCH = 1024
MAX_WINDOW = 48
MAX_THREADS = 1024
SIZE_HELP = "Input size: 224, HxW, or a range MIN:OPT:MAX of such sizes. Default: the model's own."
FULL_SCALE_HELP = "White level of images that have more than 8 bits, such as 4095."
PROVIDERS = tuple(PROVIDER_ROUTES)

Output = Literal["logits", "features", "embedding", "model"]
# Several are joined with commas.
Outputs = Output | str | Sequence[Output]
InputType = Literal["float32", "uint8"]
RangeMethod = Literal["max", "percentile", "entropy", "search"]
Flavour = Literal["tensorrt", "tensorrt-rtx"]


@dataclass(frozen=True)
class Batch:
    """The batch sizes that a graph accepts, and the one to tune for."""

    min: int = 1
    opt: int = 1
    max: int = 1

    @property
    def fixed(self) -> bool:
        return self.min == self.max

    def __contains__(self, rows: int) -> bool:
        return self.min <= rows <= self.max

    def __str__(self) -> str:
        return str(self.min) if self.fixed else f"{self.min}:{self.opt}:{self.max}"


def _parts(value: Any, separator: str) -> list[str]:
    if isinstance(value, (tuple, list)):
        return [str(part) for part in value]
    return [part.strip() for part in re.split(separator, str(value))]


def parse_size(value: Any) -> Size:
    """Read `224`, `"800x1344"` or `(800, 1344)` as (height, width)."""
    parts = _parts(value, "[xX×]")
    if any(part.lower() in ("dynamic", "none", "-1", "?", "h", "w") or ":" in part for part in parts):
        raise ValueError("this is one size. An export takes a range as MIN:OPT:MAX, such as 224:800x1216:1344")
    if len(parts) > 2 or not all(part.isdecimal() for part in parts) or not parts:
        raise ValueError("give one whole number or HEIGHTxWIDTH, such as 224 or 800x1344")
    height, width = int(parts[0]), int(parts[-1])
    if not (0 < height <= MAX_SIDE and 0 < width <= MAX_SIDE and height * width <= MAX_PIXELS):
        raise ValueError(f"use sides of 1 to {MAX_SIDE}, with at most {MAX_PIXELS:,} pixels in all")
    return height, width


def parse_sizes(value: Any) -> Size | SizeRange:
    """As `parse_size`, or a range such as `"224:800x1216:1344"` or `(224, (800, 1216), 1344)`."""
    parts = astuple(value) if isinstance(value, SizeRange) else value.split(":") if isinstance(value, str) else value
    if not isinstance(parts, (tuple, list)) or len(parts) != 3:
        return parse_size(value)
    if all(isinstance(part, int) for part in parts) and int(parts[0]) <= 4:
        raise ValueError("leave out the channels, and give (height, width)")
    sizes = SizeRange(*map(parse_size, parts))
    if sizes.opt not in sizes:
        raise ValueError("keep MIN <= OPT <= MAX, in height and in width")
    return sizes.min if sizes.min == sizes.max else sizes


def parse_batch(value: Any) -> Batch:
    """Read `8`, `"1:8:32"` or `(1, 8, 32)`."""
    parts = _parts(value, ":")
    if len(parts) not in (1, 3) or not all(part.isdecimal() for part in parts):
        raise ValueError("give N or MIN:OPT:MAX, such as 8 or 1:8:32")
    batch = Batch(*(int(part) for part in (parts * 3)[:3]))
    if not 1 <= batch.min <= batch.opt <= batch.max <= MAX_BATCH:
        raise ValueError(f"keep 1 <= MIN <= OPT <= MAX <= {MAX_BATCH}")
    return batch


def parse_outputs(value: Any) -> tuple[str, ...]:
    """Read `"logits"`, `"logits,embedding"` or a list of such names."""
    names = tuple(dict.fromkeys(_parts(value, ",")))
    if not names or not set(names) <= set(get_args(Output)):
        raise ValueError("choose model, or any of logits, features and embedding with commas")
    if "model" in names and len(names) > 1:
        raise ValueError("model means the model's own outputs, so give it alone")
    return names


def parse_input_names(value: Any) -> tuple[str, ...]:
    """Read `"input_ids,attention_mask"` or a list of names. `"none"` and an empty list both mean no names."""
    if not isinstance(value, (str, tuple, list)):
        raise ValueError("give the inputs' names with commas, or none")
    names = tuple(dict.fromkeys(_parts(value, ",")))
    if names == ("none",):
        return ()
    if "" in names or "none" in names:
        raise ValueError("give the inputs' names with commas, or none alone")
    return names


def _examples(value: Any) -> Path | dict[str, Any]:
    if isinstance(value, (str, os.PathLike)):
        return Path(value)
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise ValueError("give a dict from each argument's name to its value, or an .npz file")
    return dict(value)


def _known_dialect(name: str) -> str:
    if name not in DIALECTS:
        raise ValueError(f"choose one of {', '.join(DIALECTS)}")
    return name


_Listed = BeforeValidator(lambda value: _parts(value, ","))
_Size = Annotated[Size, BeforeValidator(parse_size)]
_Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
_Positive = Annotated[float, Field(gt=0)]
_Self = TypeVar("_Self", bound="Options")


class Options(BaseModel):
    """A group of keywords, each of which is also a flag."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def take(cls: type[_Self], keywords: dict[str, Any]) -> _Self:
        """Remove this group's keywords from the dict and validate them. None means the default."""
        given = {name: keywords.pop(name, None) for name in cls.model_fields}
        try:
            return cls(**{name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            reason = problem["msg"].removeprefix("Value error, ")
            raise InputError(f"{flag(name)} {given[name]}: {reason}.") from None


def flag(keyword: str) -> str:
    """The command-line spelling of a keyword."""
    return "--" + keyword.replace("_", "-")


class Overrides(Options):
    """What a checkpoint's tensors cannot reveal."""

    revision: str | None = Field(None, description="Branch, tag or commit of a hub model. Default: main.")
    base: Annotated[str, BeforeValidator(str)] | None = Field(
        None, description="Model that an adapter belongs to. Default: the one that its config names."
    )
    config: Path | None = Field(None, description="Microsoft YAML config of the checkpoint.")
    dialect: Annotated[str, AfterValidator(_known_dialect)] | None = Field(
        None, description=f"Geometry rules: {', '.join(DIALECTS)}."
    )
    weights: Literal["ema", "raw"] | None = Field(
        None, description="Which copy to take from a training checkpoint. Default: ema if present."
    )
    head: str | None = Field(None, description="Name of the linear layer that is the head, where there are several.")
    pooling: Pooling | None = Field(None, description="How the last map is pooled for the head.")
    unused: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], _Listed] | None = Field(
        None, description="Modules or tensors that inference does not use, with commas; * matches anything."
    )
    task: Task | None = Field(None, description="What the logits mean. Default: the config's problem_type.")
    window: Annotated[tuple[Annotated[int, Field(ge=1, le=MAX_WINDOW)], ...], _Listed] | None = Field(
        None, description="Window side: one number, or one for each stage with commas."
    )
    pretrained_window: Annotated[tuple[Annotated[int, Field(ge=0)], ...], _Listed] | None = Field(
        None, description="V2 pretrained window sides, such as 12,12,12,6."
    )
    built_for: _Size | None = Field(
        None, description="Size that the source fixed its windows for (Hugging Face V2, timm)."
    )
    qk_scale: _Positive | None = Field(None, description="V1 attention scale.")
    norm_eps: _Positive | None = Field(None, description="Epsilon of every LayerNorm.")
    activation: Activation | None = Field(None, description="Activation of the MLP.")
    labels: Path | tuple[str, ...] | None = Field(None, description="UTF-8 file of class names: one a line, or JSON.")
    resize: ResizeMode | None = Field(None, description="How images are brought to the input size.")
    crop_fraction: Annotated[float, Field(ge=0.1, le=1)] | None = Field(
        None, description="Share of the resized image that the centre crop keeps."
    )
    crop_offset: CropOffset | None = Field(None, description="How an odd margin is halved.")
    shortest_edge: _Side | None = Field(None, description="With a size range: scale each image's shorter side to this.")
    longest_edge: _Side | None = Field(None, description="With a size range: scale no image's longer side past this.")
    full_scale: _Positive | None = Field(None, description=FULL_SCALE_HELP)
    interpolation: Interpolation | None = Field(None, description="Resampling filter.")
    mean: Annotated[tuple[float, ...], _Listed] | None = Field(
        None, description="Channel means on a scale of 0 to 1, with commas."
    )
    std: Annotated[tuple[_Positive, ...], _Listed] | None = Field(
        None, description="Channel deviations on a scale of 0 to 1, with commas."
    )


class GraphOptions(Options):
    """The graph to export."""

    size: Annotated[Size | SizeRange, PlainValidator(parse_sizes)] | None = Field(None, description=SIZE_HELP)
    precision: Precision = Field("fp32", description="Arithmetic of the bundle.")
    backend: Backend = Field("onnxruntime", description="Runtime to build for.")
    batch: Annotated[Batch, BeforeValidator(parse_batch)] = Field(Batch(), description="N or MIN:OPT:MAX.")
    outputs: Annotated[tuple[Output, ...], BeforeValidator(parse_outputs)] | None = Field(
        None,
        description="The first three combine with commas; model is the whole forward pass. Default: logits if any.",
    )
    example_inputs: Annotated[Path | dict[str, Any], PlainValidator(_examples)] | None = Field(
        None, description="With --outputs model: an .npz file of the model's inputs besides the image."
    )
    per_image_inputs: Annotated[tuple[str, ...], BeforeValidator(parse_input_names)] | None = Field(
        None,
        description="With --outputs model: the example inputs whose first axis has one row for each image, "
        "with commas, or none. Default: export guesses, and lists its guess.",
    )
    mixes_images: bool = Field(
        False,
        description="With --outputs model: allow a batch above 1 although an image's result depends on the other "
        "images in its batch.",
    )
    input_type: InputType = Field(
        "float32", description="float32 is normalised NCHW; uint8 is NHWC, normalised in the graph."
    )
    opset: Annotated[Literal[17, 19], BeforeValidator(int)] = Field(
        17, description="ONNX opset. At 19, TensorRT's INT8 multiplies write FP16."
    )
    lowering: Lowering | None = Field(
        None, description="How shift and partition are written. Default: gather. With slices, no kernels apply."
    )


class CalibrationOptions(Options):
    """INT8 calibration for TensorRT."""

    calibration_data: Path | None = Field(None, description="Folder of images for TensorRT INT8.")
    calibration_cache: Path | None = Field(None, description="File of scales: read if it exists, written if not.")
    calibration_method: RangeMethod = Field("search", description="How activation ranges are chosen.")
    calibration_sqnr: float = Field(25.0, description="Keep layers in FP16 until held-out images reach this many dB.")


class EngineOptions(Options):
    """The TensorRT build."""

    engine: Literal["auto", "tensorrt", "tensorrt-rtx", "none"] = Field(
        "auto", description="Which TensorRT builds the plan. With none, run `build` on the target."
    )
    compute_capability: Annotated[str, Field(pattern=r"^\d{1,2}\.\d$")] | None = Field(
        None, description="Target GPU, such as 8.0. Default: this machine's, or else 8.0."
    )
    workspace_mib: Annotated[int, Field(ge=1, le=2**20)] | None = Field(
        None, description="Limit on TensorRT's scratch memory."
    )
    timing_cache: Path | None = Field(None, description="File that speeds up later TensorRT builds.")


class Limits(Options):
    """What the final artifact must reach."""

    min_sqnr: float | None = Field(None, description="Least SQNR in dB. Default: by precision.")
    min_agreement: Annotated[float, Field(ge=0, le=100)] | None = Field(
        None, description="Least top-1 agreement with the reference, in percent."
    )
    min_accuracy: Annotated[float, Field(ge=0, le=100)] | None = Field(
        None, description="Least accuracy on images in class folders, in percent."
    )

    def check_images(self, given: bool, images_flag: str) -> None:
        for keyword, measure in (("min_agreement", "Agreement"), ("min_accuracy", "Accuracy")):
            if getattr(self, keyword) is not None and not given:
                raise InputError(
                    f"{measure} means something only on real images. Add {images_flag}, or drop {flag(keyword)}."
                )


class OneSize(Options):
    """For a command that runs bundles at one size."""

    size: _Size | None = Field(None, description="Input size: 224 or HxW. Default: each bundle's own, or its OPT.")


class Depth(Options):
    """For images of another depth than a bundle was exported for."""

    full_scale: _Positive | None = Field(None, description=f"{FULL_SCALE_HELP} Default: the bundle's.")

    def applied(self, settings: Preprocessing) -> Preprocessing:
        return replace(settings, full_scale=self.full_scale or settings.full_scale)


class ExportLimits(Limits):
    """The gate at the end of an export."""

    check_data: Path | None = Field(None, description="Folder of images for the gate. Default: synthetic ones.")


def reject_unknown(keywords: dict[str, Any]) -> None:
    """Call this once every group has taken its keywords."""
    if keywords:
        raise InputError(f"There is no option {next(iter(keywords))!r}. `swin-deploy COMMAND --help` lists them.")
