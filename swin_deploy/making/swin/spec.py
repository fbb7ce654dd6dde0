"""A frozen description of one Swin: architecture, geometry rules and preprocessing."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Literal

from swin_deploy.bundle.decoding import TaskName
from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.support.arrays import Size

Activation = Literal["gelu", "gelu-tanh", "relu", "silu"]
Pooling = Literal["average", "max"]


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
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    labels: tuple[str, ...] = ()
    pooling: Pooling = "average"
    neck: Literal["batch", "layer"] | None = None
    neck_eps: float = 1e-5
    task: TaskName = "single-label"

    @property
    def usual_head(self) -> bool:
        """Whether the head is the one that every library has."""
        return self.pooling == "average" and not self.neck

    def embedding_norm(self, weights: Container[str]) -> tuple[str, float]:
        """The norm that the embedding is pooled after, and its epsilon. A backbone has one for its last stage."""
        own = f"{stage_name(len(self.stages) - 1)}.norm"
        return (own, self.outer_eps) if f"{own}.weight" in weights else ("norm", self.eps)


def stage_name(stage: int) -> str:
    """The name of a stage, and of its output, from its zero-based index."""
    return f"stage{stage + 1}"


def block_name(stage: int, block: int) -> str:
    """The name of a block, from zero-based indices."""
    return f"{stage_name(stage)}.block{block + 1}"


def merge_name(stage: int) -> str:
    """The name of the patch merging that follows a stage."""
    return f"{stage_name(stage)}.merge"
