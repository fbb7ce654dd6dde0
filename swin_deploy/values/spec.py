"""A frozen description of one Swin: architecture, geometry rules and preprocessing."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass
from typing import Any, Literal, get_args

from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = dict[str, Array]
# Rows and columns, or for a video or a volume slices, rows and columns.
Size = tuple[int, ...]
Activation = Literal["gelu", "gelu-tanh", "relu", "silu"]
ResizeMode = Literal["squash", "crop", "fit", "squash-crop", "border", "edges", "thumbnail", "mirror", "reflect"]
Padding = Literal["reflect", "symmetric", "edge", "mean", "black"]
CropOffset = Literal["round", "floor"]
Pooling = Literal["average", "max"]
ClassTask = Literal["single-label", "multi-label", "regression"]
# The tasks whose results lie in the image's own pixels.
SpatialTask = Literal["segmentation", "regions", "instances", "detection", "depth", "matte", "image"]
Task = Literal[ClassTask, SpatialTask]
SPATIAL_TASKS: tuple[SpatialTask, ...] = get_args(SpatialTask)
Interpolation = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]

INPUT_NAME = "pixel_values"


@dataclass(frozen=True)
class Dialect:
    """The rules on which implementations of Swin disagree.

    stem: an image that is not whole patches loses the remainder (`drop`) or is zero padded (`pad`).
        `overpad` also gives the other axis a whole extra patch when only one is ragged.
    ragged: what happens to a map that is not whole windows.
    small_map: what happens to a map no larger than the window.
        `shrink-both`: a square window of the shorter side, and no shift.
        `shrink-axis`: the window shrinks and the shift stops on each such axis.
        `shrink-by-height`: as `shrink-both`, but the width is ignored.
        `unshift-axis`: the window stays, and the shift stops on each such axis.
        `unshift-both`: no shift if the shorter side equals the window; an error if it is less.
        `keep`: window and shift stay.
    table_resize: how a V1 bias table is fitted to another window.
    position_resize: whether the absolute position embedding follows the image size.
    """

    name: str
    stem: Literal["drop", "pad", "overpad"]
    ragged: Literal["error", "pad-then-roll", "roll-then-pad"]
    small_map: Literal["shrink-both", "shrink-axis", "shrink-by-height", "unshift-axis", "unshift-both", "keep"]
    table_resize: Literal["bicubic", "geometric"] = "bicubic"
    position_resize: Literal["never", "always", "whole-patches"] = "never"
    mask_value: float = -100.0


@dataclass(frozen=True)
class Preprocessing:
    """How a photograph becomes the model's input. Mean and std are on a scale of 0 to 1.

    `squash` resizes to the input size. `crop` resizes until the input covers `crop_fraction` of the
    image and keeps the centre. `fit` resizes to fit inside the input and pads with the mean.
    `squash-crop` and `border` aim at the same larger frame as `crop`, by squashing or by fitting and centring.
    `width_fraction` replaces `crop_fraction` across, where the two differ. `full_scale` is the white level of
    images that have more than 8 bits.

    `edges` scales as a range does, below, and then as far as it must to fit the input. `thumbnail` is Donut's rule: it
    scales the shorter side to the input's, shrinks to fit, and centres on black; with `turn`, it first turns an image
    whose longer side lies the other way. `mirror` and `reflect` keep every pixel, and pad by mirroring: the first
    repeats the edge and always adds some, and the second does neither. Both pad to whole multiples of `size_divisor`.

    `fill` is the colour of the padding of `fit` and `edges`, if that is not the mean. Without `antialias`, an image is
    shrunk as PyTorch's `interpolate` does by default. With `round_down`, scaling by the edges rounds as torchvision's
    detectors do. With `masks_padding`, the graph finds the rows and columns of padding by their colour, and gives the
    model a `pixel_mask`.

    A bundle with a range of sizes neither squashes nor crops. It scales by the two edges, if they are given, then
    stretches to whole multiples of `size_divisor`, and scales further only to fit its range. If the range has a step,
    the image is then padded to that. `padding` is how the model's own code pads, and replaces the rule's own way.
    """

    resize: ResizeMode = "crop"
    crop_fraction: float = 0.875
    interpolation: Interpolation = "bicubic"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    crop_offset: CropOffset = "round"
    width_fraction: float | None = None
    full_scale: float | None = None
    shortest_edge: int | None = None
    longest_edge: int | None = None
    size_divisor: int | None = None
    fill: tuple[float, ...] | None = None
    antialias: bool = True
    turn: bool = False
    padding: Padding | None = None
    round_down: bool = False
    masks_padding: bool = False

    @property
    def crops(self) -> bool:
        return self.resize in ("crop", "squash-crop", "border")

    @property
    def keeps_every_pixel(self) -> bool:
        return self.resize in ("mirror", "reflect")


@dataclass(frozen=True)
class Stage:
    """One resolution. `window` is the configured side, before any small-map rule."""

    width: int
    depth: int
    heads: int
    hidden: int
    window: int
    pretrained_window: int = 0


@dataclass(frozen=True)
class Spec:
    """Everything about a model but its weights.

    `size` is the model's own input size. `built_for` is set where the source fixes its windows and
    shifts for one size and keeps them at any other. `eps` reaches the block norms and the last norm;
    `outer_eps` reaches the stem, merge and output norms. `neck` is a norm between the pooling and the head.
    """

    version: Literal[1, 2]
    dialect: Dialect
    channels: int
    patch: int
    stages: tuple[Stage, ...]
    classes: int
    size: Size
    built_for: Size | None = None
    eps: float = 1e-5
    outer_eps: float = 1e-5
    qk_scale: float | None = None
    activation: Activation = "gelu"
    preprocessing: Preprocessing = Preprocessing()
    labels: tuple[str, ...] = ()
    pooling: Pooling = "average"
    neck: Literal["batch", "layer"] | None = None
    neck_eps: float = 1e-5
    task: Task = "single-label"

    @property
    def usual_head(self) -> bool:
        """Whether the head is the one that every library has."""
        return self.pooling == "average" and not self.neck

    def embedding_norm(self, weights: Container[str]) -> tuple[str, float]:
        """The norm that the embedding is pooled after, and its epsilon. A backbone has one for its last stage."""
        own = f"{stage_name(len(self.stages) - 1)}.norm"
        return (own, self.outer_eps) if f"{own}.weight" in weights else ("norm", self.eps)

    def query_scale(self, stage: Stage) -> float:
        """The constant factor on attention scores. V2 has a learned one for each head instead."""
        return 1.0 if self.version == 2 else self.qk_scale or (stage.width // stage.heads) ** -0.5


def stage_name(stage: int) -> str:
    """The name of a stage, and of its output, from its zero-based index."""
    return f"stage{stage + 1}"


def block_name(stage: int, block: int) -> str:
    """The name of a block, from zero-based indices."""
    return f"{stage_name(stage)}.block{block + 1}"


def merge_name(stage: int) -> str:
    """The name of the patch merging that follows a stage."""
    return f"{stage_name(stage)}.merge"
