"""What the manifest records of how a task reads a model's outputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

ClassTask = Literal["single-label", "multi-label", "regression"]
# The tasks whose results lie in the image's own pixels.
SpatialTask = Literal["segmentation", "regions", "panoptic", "instances", "detection", "depth", "matte", "image"]
TaskName = Literal[ClassTask, SpatialTask]
SPATIAL_TASKS: tuple[SpatialTask, ...] = get_args(SpatialTask)

# The ways in which models lay their results out. docs/tasks.md describes each.
Form = Literal[
    "map",
    "volume",
    "mask-queries",
    "oneformer-queries",
    "softmax-queries",
    "sigmoid-queries",
    "phrase-queries",
    "boxes",
]
# What an output holds.
Role = Literal["map", "logits", "masks", "boxes", "scores", "labels"]
# The numbers of a matte, a one-class mask, regions or a picture: from 0 to 1, logits, normalised as the input is,
# from 0 to 255, or from -1 to 1.
OutputScale = Literal["unit", "logits", "input", "bytes", "signed"]
# The number that stands for a probability of one half.
HALF_WAY: dict[OutputScale, float] = {"unit": 0.5, "logits": 0, "bytes": 127.5, "signed": 0}
# How a graph resizes: to the nearest cell, or linearly, with the centres or else the corners of the cells aligned.
Sampling = Literal["nearest", "linear", "corners"]
# The inputs that a tokenizer makes of a prompt.
PROMPT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


@dataclass(frozen=True)
class Cover:
    """Where a map lies on the input, if it does not span it: it lacks a border, or keeps the model's own padding.

    stride: the side of one of its cells, in the input's pixels.
    origin: the input's row and column at which it starts.
    border: the most pixels that it lacks at any edge.
    """

    stride: float
    origin: tuple[int, int]
    border: int


@dataclass(frozen=True)
class Enlargement:
    """The resize to the input's size that ends a segmenter's graph. The task needs only the scores before it.

    scores, dtype: the name of that tensor in the graph, and its type.
    switch: a constant of the graph. If it is false, the resize has next to no work, and its result means nothing.
    """

    scores: str
    dtype: str
    sampling: Sampling
    switch: str | None = None


@dataclass(frozen=True)
class Decoding:
    """The manifest's `decoding` section.

    outputs: the name of the output that has each role.
    classes: how many classes a mask has, how many regions there are, or how many channels a picture has.
    threshold: the least score of a detection or a segment that is kept by default.
    mask_side: the side that the library resizes masks to before it reads them, if it does.
    tile_step: tiles start at multiples of this, so that they cut the image into the same windows.
    reduce_labels: the model was trained on masks in which 0 means unlabelled, and class 0 is stored as 1.
    prompt: the text of the stored example of the prompt, if it was given as text.
    needs_prompt: the stored example of the prompt is ours, and stands for nothing that the user asked for.
    stuff: the classes that have no instances, so that the segments of each are fused into one.
    """

    form: Form
    outputs: dict[Role, str]
    classes: int = 1
    scale: OutputScale = "unit"
    threshold: float = 0.5
    mask_side: int | None = None
    tile_step: int = 1
    reduce_labels: bool = False
    prompt: str | None = None
    needs_prompt: bool = False
    cover: Cover | None = None
    stuff: tuple[int, ...] = ()

    @property
    def border(self) -> int:
        """The pixels that the model must see around a part of an image, to give a result for all of that part."""
        return self.cover.border if self.cover else 0
