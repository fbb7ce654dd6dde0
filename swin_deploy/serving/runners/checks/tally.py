"""SQNR, agreement and accuracy, accumulated batch by batch."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from swin_deploy.bundle.decoding import TaskName
from swin_deploy.bundle.parity_report import Accuracy, ImageResult
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.support.sqnr import EXTREME_DB, comparable, decibels, energies

# Variation is measured on about this many values of each output, and needs this many images beyond the first.
_VARIATION_VALUES = 4093
_LEAST_VARIATION_IMAGES = 3
# An output that varies by less than this share of its energy does not depend on the image, but for rounding.
_CONSTANT = 1e-10


class _Variation:
    """How much one output differs from image to image, and how much its error does, by Welford's method."""

    def __init__(self) -> None:
        self._counts: dict[tuple[int, ...], int] = defaultdict(int)
        self._means: dict[tuple[int, ...], Array] = {}
        self._squares = np.zeros(2)
        self._energy = 0.0

    def add(self, reference: Array, output: Array) -> None:
        """One image's values."""
        shape = reference.shape
        places = np.linspace(0, reference.size - 1, min(reference.size, _VARIATION_VALUES)).astype(int)
        signal = reference.flat[places].astype(np.float64)
        with np.errstate(invalid="ignore", over="ignore"):
            values = np.stack([signal, output.flat[places] - signal])
            self._counts[shape] += 1
            mean = self._means.setdefault(shape, values)
            self._means[shape] = mean + (values - mean) / self._counts[shape]
            self._squares += ((values - mean) * (values - self._means[shape])).sum(axis=1)
            self._energy += float(np.square(signal).sum())

    @property
    def sqnr(self) -> float | None:
        """None if there are too few images, or if the output does not depend on them."""
        images = sum(count - 1 for count in self._counts.values())
        if images < _LEAST_VARIATION_IMAGES or not self._squares[0] > _CONSTANT * self._energy:
            return None
        return decibels(*self._squares)


class Tally:
    """The running comparison of one way to run a model with the reference.

    With `classify` it also counts classes in the output named `scores`, in the way that suits the task.
    """

    def __init__(self, classify: bool = False, task: TaskName = "single-label", scores: str | None = "logits") -> None:
        self._scores = scores or ""
        self._classify = classify and task != "regression"
        self._task = task
        self.images: list[ImageResult] = []
        self._totals: dict[str, Array] = defaultdict(lambda: np.zeros(2))
        self._variations: dict[str, _Variation] = defaultdict(_Variation)
        # For each image and side: the five likeliest classes, or which labels are on.
        self._choices: list[Array] = []
        self._lone_errors: list[float] = []

    def add(self, names: list[str], reference: Arrays, outputs: Arrays) -> None:
        """A batch of the images with these names. Every output has a row for each."""
        each = {name: energies(expected, outputs[name]) for name, expected in reference.items()}
        for name, values in each.items():
            self._totals[name] += values.sum(axis=0)
            if reference[name].shape == outputs[name].shape:
                for row in range(len(values)):
                    self._variations[name].add(reference[name][row, ...], outputs[name][row, ...])
        scores = self._scores
        if scores in reference and reference[scores].shape[1:] == (1,):
            self._lone_errors += each[scores][:, 1].tolist()
        for row, image in enumerate(names):
            classes = []
            if self._classify and scores in reference and reference[scores].shape == outputs[scores].shape:
                both = np.stack([side[scores][row] for side in (reference, outputs)])
                self._choices.append(both > 0 if self._task == "multi-label" else np.argsort(-both)[:, :5])
                classes = both.argmax(axis=1).tolist()
            worst = min((decibels(*values[row]) for values in each.values()), default=EXTREME_DB)
            self.images.append(ImageResult(image, worst, *classes))

    def add_comparable(self, names: list[str], reference: Arrays, outputs: Arrays) -> None:
        """As `add`, for outputs that may be integers or hold masks."""
        pairs = {name: comparable(expected, outputs[name]) for name, expected in reference.items()}
        self.add(
            names, {name: pair[0] for name, pair in pairs.items()}, {name: pair[1] for name, pair in pairs.items()}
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
    def unseen(self) -> list[str]:
        """The outputs that were empty or zero on both sides for every image, so that nothing was compared."""
        return [name for name, total in self._totals.items() if not total.any()]

    @property
    def variations(self) -> dict[str, float]:
        """The SQNR of each output once its mean over the images is taken away, which a large constant cannot raise."""
        return {name: variation.sqnr for name, variation in self._variations.items() if variation.sqnr is not None}

    @property
    def sqnr(self) -> float:
        """That of the worst output."""
        return min(self.outputs.values(), default=EXTREME_DB)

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

    def accuracy(self, truth: dict[int, int]) -> tuple[Accuracy, ...]:
        """On the images whose class is given, by position. A class folder says nothing of an image's other labels."""
        if not self._choices:
            return ()
        chosen = np.stack([self._choices[position] for position in truth])
        wanted = np.array(list(truth.values()))
        if self._task == "single-label":
            hits = chosen == wanted[:, None, None]
            return tuple(paired_accuracy(k, *hits[:, :, :k].any(axis=2).T) for k in (1, 5))
        if chosen.shape[2] == 1:
            return (replace(paired_accuracy(1, *(chosen[..., 0] == wanted[:, None]).T), measure="yes or no"),)
        return (replace(paired_accuracy(1, *chosen[np.arange(len(wanted)), :, wanted].T), measure="own label on"),)


def paired_accuracy(k: int, reference: Array, bundle: Array) -> Accuracy:
    """Agresti and Min's interval for paired proportions, which stays honest when no image differs."""
    count = len(reference) + 2
    gained = int((bundle & ~reference).sum()) + 0.5
    lost = int((reference & ~bundle).sum()) + 0.5
    centre = (gained - lost) / count
    radius = 1.96 * math.sqrt(gained + lost - (gained - lost) ** 2 / count) / count
    interval = (100 * max(centre - radius, -1), 100 * min(centre + radius, 1))
    return Accuracy(k, 100 * float(reference.mean()), 100 * float(bundle.mean()), interval)
