"""SQNR, agreement and accuracy, accumulated batch by batch."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from swin_deploy.values.results import Accuracy, ImageResult
from swin_deploy.values.spec import Array, Arrays, Task

# Reports are JSON, which has no infinity: an exact match is +200 dB and a NaN is -200.
_EXTREME_DB = 200.0
_MASK = 1e4


def decibels(signal: float, noise: float) -> float:
    if not (math.isfinite(signal) and math.isfinite(noise)) or (noise and not signal):
        return -_EXTREME_DB
    return min(max(10 * math.log10(signal / noise), -_EXTREME_DB), _EXTREME_DB) if noise else _EXTREME_DB


def energies(reference: Array, output: Array) -> Array:
    """[images, 2]: each image's sum of squared reference values and of squared errors."""
    if reference.shape != output.shape:
        return np.full((len(reference), 2), np.nan)
    with np.errstate(invalid="ignore", over="ignore"):
        parts = (reference, output - reference)
        return np.stack([np.square(p.reshape(len(p), p[:1].size), dtype=np.float64).sum(axis=1) for p in parts], axis=1)


def sqnr(reference: Array, output: Array) -> float:
    return decibels(*energies(reference, output).sum(axis=0))


def comparable(reference: Array, output: Array) -> tuple[Array, Array]:
    """A whole model's output and its reference, as floats whose SQNR means something.

    Masked places hold infinity or a huge constant, which would drown any error, so they count only where they differ.
    Integers are equal or not, and a single difference is the worst score.
    """
    if reference.shape != output.shape:
        return reference, output
    same = reference == output
    if reference.dtype.kind != "f":
        return np.ones(same.shape), np.where(same, 1, np.nan)
    masked = same & (np.abs(reference) >= _MASK)
    return np.where(masked, 0, reference), np.where(masked, 0, output)


def relative_error(reference: Arrays, first: Arrays, second: Arrays) -> float:
    """The squared distance between two results, with each output weighed by the reference's energy."""
    return float(
        sum(energies(first[name], second[name])[:, 1].sum() / np.square(y).sum() for name, y in reference.items())
    )


class Tally:
    """One artifact against the reference. `classify` also counts classes, in the way that suits the task."""

    def __init__(self, classify: bool = False, task: Task = "single-label", scores: str | None = "logits") -> None:
        self._scores = scores or ""
        self._classify, self._task = classify and task != "regression", task
        self.images: list[ImageResult] = []
        self._totals: dict[str, Array] = defaultdict(lambda: np.zeros(2))
        # For each image and side: the five likeliest classes, or which labels are on.
        self._choices: list[Array] = []
        self._lone_errors: list[float] = []

    def add(self, names: list[str], reference: Arrays, outputs: Arrays) -> None:
        each = {name: energies(expected, outputs[name]) for name, expected in reference.items()}
        for name, values in each.items():
            self._totals[name] += values.sum(axis=0)
        if (scores := self._scores) in reference and reference[scores].shape[1:] == (1,):
            self._lone_errors += each[scores][:, 1].tolist()
        for row, image in enumerate(names):
            classes = []
            if self._classify and scores in reference and reference[scores].shape == outputs[scores].shape:
                both = np.stack([side[scores][row] for side in (reference, outputs)])
                self._choices.append(both > 0 if self._task == "multi-label" else np.argsort(-both)[:, :5])
                classes = both.argmax(axis=1).tolist()
            self.images.append(
                ImageResult(
                    image, min((decibels(*values[row]) for values in each.values()), default=_EXTREME_DB), *classes
                )
            )

    def add_aside(self, name: str, reference: Array, output: Array) -> None:
        """A tensor that has no row for each image."""
        self._totals[name] += energies(reference[None], output[None])[0]

    def classify_as(self, other: Tally) -> None:
        """Take agreement and accuracy from another comparison of the same images."""
        self._choices = other._choices

    def worst_first(self) -> list[ImageResult]:
        """A lone output may be near zero by chance, so its error is set against its mean square if that is more."""
        images = self.images
        if self._lone_errors:
            usual = self._totals[self._scores][0] / len(images)
            pairs = zip(images, self._lone_errors, strict=True)
            images = [replace(image, sqnr=max(image.sqnr, decibels(usual, error))) for image, error in pairs]
        return sorted(images, key=lambda image: image.sqnr)

    @property
    def outputs(self) -> dict[str, float]:
        return {name: decibels(*total) for name, total in self._totals.items()}

    @property
    def sqnr(self) -> float:
        """That of the worst output."""
        return min(self.outputs.values())

    @property
    def agreement(self) -> float | None:
        """The share of images with the same top class, or with the very same labels."""
        if not self._choices:
            return None
        chosen = np.stack(self._choices)[..., : None if self._task == "multi-label" else 1]
        return 100 * int((chosen[:, 0] == chosen[:, 1]).all(axis=1).sum()) / len(chosen)

    @property
    def share_on(self) -> float:
        """How often a multi-label model turns a label on, which is how often luck would get the folder's."""
        return float(np.mean([choice[1] for choice in self._choices]))

    def accuracy(self, truth: list[int]) -> tuple[Accuracy, ...]:
        """A class folder names one label of an image, and says nothing of its others."""
        if not self._choices:
            return ()
        chosen, wanted = np.stack(self._choices), np.array(truth)
        if self._task == "single-label":
            hits = chosen == wanted[:, None, None]
            return tuple(_paired(k, *hits[:, :, :k].any(axis=2).T) for k in (1, 5))
        if chosen.shape[2] == 1:
            return (replace(_paired(1, *(chosen[..., 0] == wanted[:, None]).T), measure="yes or no"),)
        return (replace(_paired(1, *chosen[np.arange(len(wanted)), :, wanted].T), measure="own label on"),)


def _paired(k: int, reference: Array, bundle: Array) -> Accuracy:
    """Agresti and Min's interval for paired proportions, which stays honest when no image differs."""
    count = len(reference) + 2
    gained, lost = int((bundle & ~reference).sum()) + 0.5, int((reference & ~bundle).sum()) + 0.5
    centre = (gained - lost) / count
    radius = 1.96 * math.sqrt(gained + lost - (gained - lost) ** 2 / count) / count
    interval = (100 * max(centre - radius, -1), 100 * min(centre + radius, 1))
    return Accuracy(k, 100 * float(reference.mean()), 100 * float(bundle.mean()), interval)
