"""What a config file or a live module says about a model, beyond its tensors."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any

from swin_deploy.values.spec import Activation, Pooling, Preprocessing, Size, Task


@dataclass(frozen=True)
class Hints:
    """None means not stated. `depths`, `heads` and `classes` are only checked against the tensors.

    So is `shape`, by the names of `_shape_of` in guesses.py. `pixels` holds single fields of the preprocessing, and
    `inexact` says what of a stated preprocessing ours cannot do, unless it is `exact_in_range` of sizes.
    """

    dialect: str | None = None
    size: Size | None = None
    built_for: Size | None = None
    window: tuple[int, ...] | None = None
    pretrained_window: tuple[int, ...] | None = None
    qk_scale: float | None = None
    eps: float | None = None
    outer_eps: float | None = None
    activation: Activation | None = None
    preprocessing: Preprocessing | None = None
    labels: tuple[str, ...] | None = None
    depths: tuple[int, ...] | None = None
    heads: tuple[int, ...] | None = None
    classes: int | None = None
    usual_scale: bool | None = None
    shape: dict[str, Any] | None = None
    pooling: Pooling | None = None
    neck_eps: float | None = None
    task: Task | None = None
    pixels: dict[str, Any] | None = None
    inexact: str | None = None
    exact_in_range: bool | None = None
    guesses: tuple[str, ...] | None = None

    def __or__(self, other: Hints) -> Hints:
        """Both sets of hints; the right one wins where both speak."""
        stated = {field.name: getattr(other, field.name) for field in fields(other)}
        stated["guesses"] = (*(self.guesses or ()), *(other.guesses or ()))
        kept = replace(self, pixels=None, inexact=None) if other.preprocessing else self
        return replace(kept, **{name: value for name, value in stated.items() if value is not None})
