"""What a user can ask for, validated before any slow work starts."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from PIL import ImageColor
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
)

from swin_deploy.bundle.builds import RangeMethod
from swin_deploy.bundle.decoding import OutputScale, TaskName
from swin_deploy.bundle.limits import Limits
from swin_deploy.bundle.preprocessing import ChannelOrder, CropOffset, Interpolation, ResizeMode
from swin_deploy.bundle.recipes import Backend, Lowering, Precision
from swin_deploy.bundle.signature import Batch, InputType, Output
from swin_deploy.bundle.sizes import SizeRange
from swin_deploy.making.swin.dialects import DIALECTS
from swin_deploy.making.swin.spec import Activation, Pooling
from swin_deploy.support.arrays import Size
from swin_deploy.support.options import Options, Positive, option
from swin_deploy.tasks.options import BANDS_HELP, FULL_SCALE_HELP, Bands

DEFAULT_MODEL = "microsoft/swin-tiny-patch4-window7-224"
MAX_SIDE = 4096
MAX_PIXELS = 2048 * 2048
MAX_VOXELS = 256**3
MAX_LENGTH = 65536
MAX_BATCH = 1024
MAX_WINDOW = 48
SIZE_HELP = (
    "Input size: one side such as 224, HEIGHTxWIDTH, or a range MIN:OPT:MAX of such sizes, where OPT is the size to "
    "tune for. For a video or a volume, DEPTHxHEIGHTxWIDTH, and likewise for a stack of pictures, as from six "
    "cameras. Default: the model's own size."
)

# Several outputs are a sequence, or one string with commas.
Outputs = Output | str | Sequence[Output]


def _parts(value: Any, separator: str) -> list[str]:
    if isinstance(value, (tuple, list)):
        return [str(part) for part in value]
    return [part.strip() for part in re.split(separator, str(value))]


def parse_size(value: Any) -> Size:
    """Read `224`, `"800x1344"` or `(800, 1344)` as (height, width)."""
    parts = _parts(value, "[xX×]")
    if any(part.lower() in ("dynamic", "none", "-1", "?", "h", "w") or ":" in part for part in parts):
        raise ValueError("give one size. Only an export takes a range, as MIN:OPT:MAX, such as 224:800x1216:1344")
    if len(parts) > 2 or not all(part.isdecimal() for part in parts) or not parts:
        raise ValueError("give one whole number or HEIGHTxWIDTH, such as 224 or 800x1344")
    height, width = int(parts[0]), int(parts[-1])
    if not (0 < height <= MAX_SIDE and 0 < width <= MAX_SIDE and height * width <= MAX_PIXELS):
        raise ValueError(f"use sides of 1 to {MAX_SIDE}, with at most {MAX_PIXELS:,} pixels in all")
    return height, width


def parse_size_or_volume(value: Any) -> Size:
    """As `parse_size`, or more sides: those of a volume, or of a stack of pictures, such as `"16x224x224"`."""
    parts = _parts(value, "[xX×]")
    if len(parts) < 3 or not all(part.isdecimal() for part in parts):
        return parse_size(value)
    size = tuple(map(int, parts))
    if min(size) < 1 or max(size) > MAX_SIDE or math.prod(size) > MAX_VOXELS:
        raise ValueError(f"use sides of 1 to {MAX_SIDE}, with at most {MAX_VOXELS:,} voxels in all")
    return size


def parse_sizes(value: Any) -> Size | SizeRange:
    """As `parse_size_or_volume`, or a range such as `"224:800x1216:1344"` or `(224, (800, 1216), 1344)`."""
    parts = value
    if isinstance(value, SizeRange):
        parts = value.bounds
    elif isinstance(value, str):
        parts = value.split(":")
    if not isinstance(parts, (tuple, list)) or len(parts) != 3:
        return parse_size_or_volume(value)
    if any(len(parse_size_or_volume(part)) > 2 for part in parts):
        raise ValueError("a range is for images, so give a video or a volume one size")
    if all(isinstance(part, int) for part in parts) and int(parts[0]) <= 4:
        raise ValueError("leave out the channels, and give (height, width)")
    least, usual, most = map(parse_size, parts)
    sizes = SizeRange(least, usual, most)
    if sizes.opt not in sizes:
        raise ValueError("keep MIN <= OPT <= MAX, in height and in width")
    return sizes.min if sizes.min == sizes.max else sizes


def parse_batch(value: Any) -> Batch:
    """Read `8`, `"1:8:32"` or `(1, 8, 32)`."""
    parts = _parts(value, ":")
    if len(parts) not in (1, 3) or not all(part.isdecimal() for part in parts):
        raise ValueError("give N or MIN:OPT:MAX, such as 8 or 1:8:32")
    if len(parts) == 1:
        parts *= 3
    batch = Batch(*map(int, parts))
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


def parse_output_names(value: Any) -> tuple[str, ...]:
    """Read `"logits,pred_boxes"` or a list of names."""
    names = tuple(dict.fromkeys(_parts(value, ",")))
    if not names or "" in names:
        raise ValueError("give the outputs' names with commas")
    return names


@dataclass(frozen=True)
class AskedLength:
    """One entry of `--input-lengths`. With no `axis`, it is the input's first that is longer than 1."""

    name: str
    axis: int | None
    min: int
    max: int


def parse_lengths(value: Any) -> tuple[AskedLength, ...]:
    """Read `"input_ids=4:64,boxes[1]=1:8"`, or a dict such as `{"input_ids": (4, 64)}`."""
    entries = _parts(value, ",")
    if isinstance(value, Mapping):
        entries = [f"{name}={':'.join(_parts(bounds, ':'))}" for name, bounds in value.items()]
    asked = []
    for entry in entries:
        if not (match := re.fullmatch(r"(.+?)(?:\[(\d+)\])?=(\d+):(\d+)", entry)):
            raise ValueError("give NAME=MIN:MAX or NAME[AXIS]=MIN:MAX with commas, such as input_ids=4:64")
        asked.append(AskedLength(match[1], int(match[2]) if match[2] else None, int(match[3]), int(match[4])))
    if not all(1 <= each.min < each.max <= MAX_LENGTH for each in asked):
        raise ValueError(f"keep 1 <= MIN < MAX <= {MAX_LENGTH}")
    return tuple(asked)


def _examples(value: Any) -> Path | dict[str, Any]:
    if isinstance(value, (str, os.PathLike)):
        return Path(value)
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise ValueError("give a dict from each argument's name to its value, or an .npz file")
    return dict(value)


def parse_colour(value: Any) -> tuple[float, ...]:
    """Read `"white"`, `"#727272"`, or numbers from 0 to 1: one, or one for each channel."""
    try:
        shares = tuple(map(float, _parts(value, ",")))
    except ValueError:
        shares = tuple(level / 255 for level in ImageColor.getrgb(str(value))[:3])
    if not shares or not all(0 <= share <= 1 for share in shares):
        raise ValueError("give numbers from 0 to 1, or a name such as white or #727272")
    return shares


def _known_dialect(name: str) -> str:
    if name not in DIALECTS:
        raise ValueError(f"choose one of {', '.join(DIALECTS)}")
    return name


_Listed = BeforeValidator(lambda value: _parts(value, ","))
_Unordered = BeforeValidator(lambda value: _parts(list(value) if isinstance(value, (Set, range)) else value, ","))
_Size = Annotated[Size, BeforeValidator(parse_size)]
_Colour = Annotated[tuple[float, ...], PlainValidator(parse_colour)]
_Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]


class Overrides(Options):
    """The user's statements about what a checkpoint's tensors cannot reveal. They win over any config file."""

    revision: str | None = option("REVISION", "Branch, tag or commit of a hub model. Default: main.")
    base: Annotated[str, BeforeValidator(str)] | None = option(
        "SOURCE", "The base model of a PEFT adapter. Default: the one that the adapter's config names."
    )
    config: Path | None = option("FILE.yaml", "The YAML config that a Microsoft checkpoint was trained with.")
    dialect: Annotated[str, AfterValidator(_known_dialect)] | None = option(
        "NAME",
        f"Whose rules for padding and shifting windows the model follows: {', '.join(DIALECTS)}. "
        "Default: guessed from the tensor names.",
    )
    weights: Literal["ema", "raw"] | None = option(
        None, "Take the averaged (EMA) or the raw weights of a training checkpoint. Default: ema if present."
    )
    head: str | None = option("LAYER", "Name of the linear layer that gives the logits, if there are several.")
    pooling: Pooling | None = option(None, "How the last feature map is pooled before the head.")
    unused: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], _Listed] | None = option(
        "NAMES", "Modules or tensors that inference does not use, with commas; * matches anything."
    )
    task: TaskName | None = option(
        "TASK",
        "What the outputs mean: single-label, multi-label or regression for a classifier; segmentation, regions, "
        "panoptic, instances, detection, depth, matte or image for a whole model. "
        "Default: what the model's config or class says.",
    )
    window: Annotated[tuple[Annotated[int, Field(ge=1, le=MAX_WINDOW)], ...], _Listed] | None = option(
        "N[,N...]", "Side of the attention window: one number, or one for each stage."
    )
    pretrained_window: Annotated[tuple[Annotated[int, Field(ge=0)], ...], _Listed] | None = option(
        "N[,N...]", "Swin V2: the window sides that the model was pretrained with, such as 12,12,12,6."
    )
    built_for: _Size | None = option(
        "SIZE", "The image size that a timm or transformers V2 model was constructed with, which fixes its windows."
    )
    qk_scale: Positive | None = option("NUMBER", "Swin V1: the factor on the attention scores.")
    norm_eps: Positive | None = option("NUMBER", "Epsilon of every LayerNorm.")
    activation: Activation | None = option(None, "Activation function of each block's MLP.")
    labels: Path | tuple[str, ...] | None = option("FILE", "UTF-8 file of class names: one on each line, or JSON.")
    resize: ResizeMode | None = option(
        "RULE", f"How an image is brought to the input size: {', '.join(get_args(ResizeMode))}."
    )
    crop_fraction: Annotated[float, Field(ge=0.1, le=1)] | None = option(
        "FRACTION", "The share of the resized image's side that the centre crop keeps, such as 0.875."
    )
    crop_offset: CropOffset | None = option(None, "How the centre crop's offset is rounded when the margin is odd.")
    shortest_edge: _Side | None = option("PIXELS", "With a size range: scale each image's shorter side to this.")
    longest_edge: _Side | None = option("PIXELS", "With a size range: keep each image's longer side within this.")
    full_scale: Positive | None = option("VALUE", FULL_SCALE_HELP)
    bands: Bands | None = option("1,2,3", BANDS_HELP)
    interpolation: Interpolation | None = option(None, "The filter that resizes images.")
    pad_colour: _Colour | None = option(
        "COLOUR", "The colour of padding: a name such as white, or R,G,B from 0 to 1. Default: that of --resize."
    )
    background: _Colour | None = option(
        "COLOUR", "Lay transparent pixels on this colour. --resize square pads with it too. Default: drop alpha."
    )
    channel_order: ChannelOrder | None = option(
        None, "The order in which the model takes colours. Images, --mean and --std are RGB either way."
    )
    mean: Annotated[tuple[float, ...], _Listed] | None = option(
        "R,G,B", "The mean to subtract from each channel, on a scale of 0 to 1."
    )
    std: Annotated[tuple[Positive, ...], _Listed] | None = option(
        "R,G,B", "The standard deviation to divide each channel by, on a scale of 0 to 1."
    )


class GraphOptions(Options):
    """The shapes, precision and outputs of the graph to export."""

    size: Annotated[Size | SizeRange, PlainValidator(parse_sizes)] | None = option("SIZE", SIZE_HELP)
    size_multiple: _Side | None = option(
        "N",
        "With a range of sizes: take only sides that are multiples of this, and pad images to them. "
        "Default: export finds it by trying the model.",
    )
    precision: Precision = option(None, "The arithmetic that the bundle uses.", default="fp32")
    backend: Backend = option(None, "The runtime to build for.", default="onnxruntime")
    batch: Annotated[Batch, BeforeValidator(parse_batch)] = option(
        "N|MIN:OPT:MAX", "A fixed batch size, or a range such as 1:8:32.", default=Batch()
    )
    outputs: Annotated[tuple[Output, ...], BeforeValidator(parse_outputs)] | None = option(
        "NAMES",
        "What the graph returns: any of logits, features (each stage's map) and embedding, with commas; or model, "
        "for your module's whole forward pass. Default: logits, or features if there is no head.",
    )
    example_inputs: Annotated[Path | dict[str, Any], PlainValidator(_examples)] | None = option(
        "FILE.npz", "With --outputs model: an example of each input besides the image, under its argument's name."
    )
    per_image_inputs: Annotated[tuple[str, ...], BeforeValidator(parse_input_names)] | None = option(
        "NAMES",
        "With --outputs model: the example inputs whose first axis has one row for each image, with commas, or none. "
        "Default: export guesses, and lists its guess.",
    )
    fixed_inputs: Annotated[tuple[str, ...], BeforeValidator(parse_input_names)] | None = option(
        "NAMES",
        "With --outputs model: the example inputs whose value holds for every image, with commas. The bundle stores "
        "them. Any other input must be given with each image.",
    )
    input_lengths: Annotated[tuple[AskedLength, ...], PlainValidator(parse_lengths)] | None = option(
        "NAME=MIN:MAX",
        "With --outputs model: the example inputs whose length varies, with commas. NAME[AXIS] picks another axis than "
        "the first that is longer than 1.",
    )
    keep: Annotated[tuple[str, ...], BeforeValidator(parse_output_names)] | None = option(
        "NAMES",
        "With --outputs model: the outputs to keep, with commas; * matches anything. What only "
        "the others need is pruned.",
    )
    output_scale: OutputScale | None = option(
        None,
        "The numbers of a matte, a one-class mask, regions or a picture: from 0 to 1 (unit), logits, normalised as the "
        "input is, from 0 to 255 (bytes) or from -1 to 1 (signed). Default: export tests the model to find out.",
    )
    stuff: Annotated[tuple[str, ...], _Unordered] | None = option(
        "CLASSES",
        "With --task panoptic: the classes that have no instances, such as sky. Give labels, indices or ranges such as "
        "80-132, with commas, or none. Default: those that a OneFormer's processor states.",
    )
    prompt: str | None = option("TEXT", "For a model that finds what a text names: the bundle's default prompt.")
    prompt_length: Annotated[int, Field(ge=4, le=4096)] | None = option(
        "TOKENS", "The longest prompt that the bundle takes. Default: 32, or the length of --prompt if that is more."
    )
    tokenizer: Path | None = option("PATH", "The tokenizer's folder or tokenizer.json, if the model's folder has none.")
    mixes_images: bool = option(
        None,
        "With --outputs model: allow a batch above 1 although an image's result depends on the other images in its "
        "batch.",
        default=False,
    )
    input_type: InputType = option(
        None, "float32 takes normalised NCHW; uint8 takes NHWC pixels, which the graph normalises.", default="float32"
    )
    opset: Annotated[Literal[17, 19], BeforeValidator(int)] = option(
        None, "The ONNX opset. At 19, TensorRT's INT8 matrix products can write FP16.", default=17
    )
    lowering: Lowering | None = option(
        None,
        "Write the window shift and partition as one Gather, or as Slice and Concat nodes. "
        "The fused CPU kernels need gather. Default: gather.",
    )


class CalibrationOptions(Options):
    """How INT8 scales are calibrated for TensorRT."""

    calibration_data: Path | None = option(
        "FOLDER", "Typical images, for TensorRT's INT8 scales, FP16 ranges, and the precision plan on a CPU."
    )
    calibration_cache: Path | None = option("FILE", "File of INT8 scales: read if it exists, and written if not.")
    calibration_method: RangeMethod = option(None, "How each activation's range is chosen.", default="search")
    calibration_sqnr: float = option(
        "DB", "Keep the most sensitive layers in FP16 until held-out images reach this SQNR.", default=25.0
    )


class EngineOptions(Options):
    """How the TensorRT engine is built."""

    engine: Literal["auto", "tensorrt", "tensorrt-rtx", "none"] = option(
        None,
        "Which TensorRT package builds the engine. With none, run `swin-deploy build` on the target machine later.",
        default="auto",
    )
    compute_capability: Annotated[str, Field(pattern=r"^\d{1,2}\.\d$")] | None = option(
        "MAJOR.MINOR", "The GPU to build for, such as 8.0. Default: this machine's GPU, or 8.0 if it has none."
    )
    workspace_mib: Annotated[int, Field(ge=1, le=2**20)] | None = option("MIB", "Limit on TensorRT's scratch memory.")
    timing_cache: Path | None = option("FILE", "File of TensorRT's kernel timings, which speeds up later builds.")


class OneSize(Options):
    """The input size for a command that runs bundles at one size."""

    size: Annotated[Size, BeforeValidator(parse_size_or_volume)] | None = option(
        "SIZE", "Input size: 224 or HEIGHTxWIDTH. Default: each bundle's own size, or the OPT of its range."
    )


class ExportLimits(Limits):
    """The limits and the images of the parity gate that ends an export."""

    check_data: Path | None = option(
        "FOLDER", "Images on which the bundle is compared with PyTorch. Default: synthetic images."
    )
    max_drop: Annotated[float, Field(ge=0)] | None = option(
        "POINTS",
        "On labelled images: do not replace the bundle in --output if accuracy falls by more than this. "
        "Default: 1, and only if the fall is beyond its confidence interval.",
    )
