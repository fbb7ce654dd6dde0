"""What the manifest records of how a task reads a model's outputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

# The ways in which models lay their results out. docs/tasks.md describes each.
Form = Literal["map", "volume", "mask-queries", "softmax-queries", "sigmoid-queries", "phrase-queries", "boxes"]
# What an output holds.
Role = Literal["map", "logits", "masks", "boxes", "scores", "labels"]
# The numbers of a matte, a one-class mask or a picture: from 0 to 1, logits, or normalised as the input is.
OutputScale = Literal["unit", "logits", "input"]
# The inputs that a tokenizer makes of a prompt.
PROMPT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


@dataclass(frozen=True)
class Decoding:
    """The manifest's `decoding` section.

    outputs: the name of the output that has each role.
    classes: how many classes a mask has, or how many channels a picture has.
    threshold: the least score of a detection that is kept by default.
    mask_side: the side that the library resizes masks to before it reads them, if it does.
    tile_step: tiles start at multiples of this, so that they cut the image into the same windows.
    reduce_labels: the model was trained on masks in which 0 means unlabelled, and class 0 is stored as 1.
    prompt: the text of the stored example of the prompt, if it was given as text.
    needs_prompt: the stored example of the prompt is ours, and stands for nothing that the user asked for.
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
