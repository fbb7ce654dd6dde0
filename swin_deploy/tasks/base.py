"""What every task does: decode outputs, describe and draw its results, and measure agreement."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from PIL import Image

from swin_deploy.bundle.decoding import Decoding, OutputScale, Role, SpatialTask
from swin_deploy.bundle.limits import Limits
from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.errors import InputError
from swin_deploy.images.header import Header
from swin_deploy.images.placement import Placement, placed_by_cover
from swin_deploy.images.tiles import Tile
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.tasks.enlarged import stored
from swin_deploy.tasks.prompts import Phrase

R = TypeVar("R")

# The end of the name of a measure that does not count near ties.
WITHOUT_TIES = "_without_ties"


@dataclass(frozen=True)
class Limit:
    """The least, or with `at_most` the greatest, value that a measure may have."""

    measure: str
    value: float
    at_most: bool = False

    def is_met_by(self, figure: float) -> bool:
        return figure <= self.value if self.at_most else figure >= self.value


@dataclass(frozen=True)
class Stitcher(Generic[R]):
    """Builds one image's result from the outputs of its tiles, which are added row by row."""

    add: Callable[[Tile, Arrays], None]
    result: Callable[[], R]


@dataclass(frozen=True)
class Task(ABC, Generic[R]):
    """One job, as one bundle does it. `outputs` are always those of a single image, with no batch axis.

    threshold: the least score of a detection or a segment that is kept.
    phrases: those of the prompt, which stand in for the labels.
    """

    name: ClassVar[SpatialTask]
    # The keys that a result adds to a row. A value is a type, a dict of such values, or a list of one.
    columns: ClassVar[dict[str, Any]]
    # Whether a result is a map of the image, which can be saved.
    is_dense: ClassVar[bool] = True
    # Whether `threshold` applies to it.
    has_threshold: ClassVar[bool] = False
    # The cause, if it cannot run in tiles.
    why_no_tiles: ClassVar[str | None] = None
    # Whether a result is something to look at, so that it may be saved as a JPEG or a WebP.
    may_be_lossy: ClassVar[bool] = False
    # The keywords of `Limits` that apply to it, and its limit on each measure if none of those is given.
    limit_keywords: ClassVar[tuple[str, ...]] = ("min_agreement",)
    default_limits: ClassVar[dict[str, float]]
    # Whether its results on synthetic images say anything of those on real ones.
    suits_synthetic_images: ClassVar[bool] = False

    decoding: Decoding
    labels: tuple[str, ...]
    preprocessing: Preprocessing
    threshold: float
    phrases: tuple[Phrase, ...] = ()

    # From outputs to a result

    @abstractmethod
    def decode(self, outputs: Arrays, placement: Placement) -> R: ...

    @abstractmethod
    def stitcher(
        self, image: Image.Image | Array, channels: int, header: Header | None = None, in_strips: bool = False
    ) -> Stitcher[R]:
        """The image has one band more than `channels` if it has alpha.

        With `in_strips`, `image` is only the first tile of the scene that `header` describes. The result of a dense
        task is then asked for after each row of tiles, and has the rows which that has finished.
        """

    @abstractmethod
    def without_missing(self, result: R, missing: Array) -> R:
        """Where the image has no data, a result has none either. The result may be changed in place."""

    # From a result to what the user gets

    def joined(self, strips: Sequence[tuple[dict[str, Any], int]]) -> dict[str, Any]:
        """For a dense task, a result's `to_dict`, from that of each of its strips and the strip's number of pixels."""
        raise NotImplementedError

    @abstractmethod
    def describe(self, row: dict[str, Any]) -> list[str]:
        """A row's results as lines of text."""

    @property
    def suffix(self) -> str:
        """That of its results' files."""
        return ".png"

    @abstractmethod
    def draw(self, result: R, photograph: Image.Image) -> Image.Image:
        """The result for people to look at. The photograph is RGB, and may be drawn on."""

    @abstractmethod
    def difference(self, reference: R, result: R) -> Array:
        """[rows, columns] from 0 to 1, which shows where two results differ."""

    # Agreement

    def compare(self, reference: Arrays, outputs: Arrays, placement: Placement) -> Array:
        """Counts for one image, which can be added to those of others."""
        return self.compare_results(self.decode(reference, placement), self.decode(outputs, placement))

    @abstractmethod
    def compare_results(self, reference: R, result: R) -> Array:
        """As `compare`, for two models whose outputs need not be alike. No pixel is a near tie here."""

    def compare_each(self, references: Sequence[Arrays], outputs: Arrays, placement: Placement) -> list[Array]:
        """As `compare`, for several references."""
        return [self.compare(reference, outputs, placement) for reference in references]

    @abstractmethod
    def measures(self, counts: Array) -> dict[str, float]:
        """The figures for some counts, with the main one first. It is empty if there was nothing to compare."""

    def limits(self, asked: Limits) -> list[Limit]:
        """A limit that was asked for replaces the defaults. It is on the main measure, and counts near ties too."""
        (keyword,) = self.limit_keywords
        values = self.default_limits
        if keyword in asked.of_task:
            values = {next(iter(values)).removesuffix(WITHOUT_TIES): asked.of_task[keyword]}
        return [Limit(measure, value, keyword.startswith("max")) for measure, value in values.items()]

    # Helpers for the tasks

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(phrase.text for phrase in self.phrases) or self.labels

    def label(self, index: int) -> str:
        names = self.class_names
        return names[index] if index < len(names) else str(index)

    @property
    def takes_volumes(self) -> bool:
        return self.decoding.form == "volume"

    def output(self, outputs: Arrays, role: Role) -> Array:
        return np.asarray(outputs[self.decoding.outputs[role]])

    def placed_map(self, outputs: Arrays, placement: Placement) -> tuple[Array, Placement]:
        """The map as [channels, rows, columns], and a placement whose canvas it spans. A volume's has slices too."""
        if self.takes_volumes:
            return self.output(outputs, "map"), placement
        planes = as_planes(self.output(outputs, "map"))
        cover = self.decoding.cover
        return placed_by_cover(cover, planes, placement) if cover else (planes, placement)

    def check_finite(self, outputs: Arrays) -> None:
        """Minus infinity is allowed among class scores, where models use it as a mask."""
        for role, name in self.decoding.outputs.items():
            output = stored(outputs[name])
            if not output.size:
                continue
            may_mask = role in ("logits", "masks") or self.name in ("segmentation", "regions")
            ends = [output.max()] if may_mask else [output.max(), output.min()]
            if not np.isfinite(ends).all():
                problem = "NaN" if np.isnan(ends).any() else "infinity"
                raise InputError(
                    f"The output {name} contains {problem}. Check what the original model gives for this image."
                )


def from_0_to_1(planes: Array, scale: OutputScale, settings: Preprocessing) -> Array:
    """[channels, rows, columns] on this scale, brought to that from 0 to 1. Nothing is clipped."""
    if scale == "logits":
        return sigmoid(planes)
    if scale == "input":
        mean, std = (np.array(values, np.float32).reshape(-1, 1, 1) for values in (settings.mean, settings.std))
        return planes * std + mean
    if scale == "signed":
        return (planes + 1) / 2
    return planes / 255 if scale == "bytes" else planes


def sigmoid(logits: Array) -> Array:
    """It works in one array, as a large map's temporaries cost more than the arithmetic."""
    result = np.asarray(np.multiply(logits, -1.0))
    with np.errstate(over="ignore"):
        np.exp(result, out=result)
    result += 1
    return np.reciprocal(result, out=result)


def softmax(logits: Array) -> Array:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def as_planes(output: Array) -> Array:
    """[channels, rows, columns], for an output that may have no axis of channels."""
    return output.reshape(-1, *output.shape[-2:])
