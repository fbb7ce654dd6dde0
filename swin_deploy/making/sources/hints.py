"""What a config file or a live module says about a model, beyond its tensors."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any

from swin_deploy.bundle.decoding import TaskName
from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.bundle.sizes import SizeRange
from swin_deploy.images.transforms import Processor
from swin_deploy.making.swin.spec import Activation, Pooling
from swin_deploy.support.arrays import Size


@dataclass(frozen=True)
class Hints:
    """The settings that one config, module or set of flags states. None means that it does not say.

    Most fields become the `Spec` field of the same name. These are the others:

    - `depths`, `heads`, `classes` and `shape` are only checked against the tensors. `_shape_of` in guesses.py lists
      the keys of `shape`.
    - `usual_scale` says that attention is known to have the default scale.
    - `pixels` holds single fields of the preprocessing, for a source that does not state all of it.
    - `inexact` describes a step of the source's image processor that ours cannot reproduce. `exact_in_range` says that
      a bundle with a range of sizes can. `recolours` describes a step that no choice of resize can stand in for.
    - `processor` is transformers' own object, for the gate to compare with.
    - `sizes` is the range that a whole model's processor needs, and `reduce_labels` is as in `Decoding`.
    - `only_geometry` says that the mean and the std in `preprocessing` are not known.
    - `guesses` lists what had to be guessed in reading the source.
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
    task: TaskName | None = None
    pixels: dict[str, Any] | None = None
    inexact: str | None = None
    recolours: str | None = None
    processor: Processor | None = None
    exact_in_range: bool | None = None
    sizes: SizeRange | None = None
    reduce_labels: bool | None = None
    only_geometry: bool | None = None
    guesses: tuple[str, ...] | None = None

    def __or__(self, other: Hints) -> Hints:
        """Combine two sets of hints. Where both state a setting, `other` wins."""
        stated = {field.name: getattr(other, field.name) for field in fields(other)}
        stated["guesses"] = (*(self.guesses or ()), *(other.guesses or ()))
        kept = self
        if other.preprocessing:
            kept = replace(self, pixels=None, inexact=None, recolours=None, processor=None, only_geometry=None)
        return replace(kept, **{name: value for name, value in stated.items() if value is not None})
