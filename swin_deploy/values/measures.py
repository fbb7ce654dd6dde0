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
# A value this large that both sides have exactly is taken for a mask.
_MASK = 1e4
# Variation is measured on about this many values of each output, and needs this many images beyond the first.
_VARIATION_VALUES = 4093
_LEAST_VARIATION_IMAGES = 3
# An output that varies by less than this share of its energy does not depend on the image, but for rounding.
_CONSTANT = 1e-10


def decibels(signal: float, noise: float) -> float:
    if not (math.isfinite(signal) and math.isfinite(noise)):
        return -_EXTREME_DB
    if not noise:
        return _EXTREME_DB
    if not signal:
        return -_EXTREME_DB
    return min(max(10 * math.log10(signal / noise), -_EXTREME_DB), _EXTREME_DB)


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
    """An output and its reference, as floats whose SQNR means something.

    Masked places hold NaN, infinity or a huge constant, which would drown any error, so they count only where they
    differ. Integers are equal or not, and a single difference is the worst score.
    """
    if reference.shape != output.shape:
        return reference, output
    if reference.dtype.kind != "f":
        return np.ones(reference.shape), np.where(reference == output, 1, np.nan)
    if reference.min(initial=0) > -_MASK and reference.max(initial=0) < _MASK:
        return reference, output
    masked = (reference == output) & (np.abs(reference) >= _MASK)
    masked |= np.isnan(reference) & np.isnan(output)
    return np.where(masked, 0, reference), np.where(masked, 0, output)


def relative_error(reference: Arrays, first: Arrays, second: Arrays) -> float:
    """The squared distance between two results, with each output weighed by the reference's energy."""
    return float(
        sum(energies(first[name], second[name])[:, 1].sum() / np.square(y).sum() for name, y in reference.items())
    )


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

    def __init__(self, classify: bool = False, task: Task = "single-label", scores: str | None = "logits") -> None:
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
            worst = min((decibels(*values[row]) for values in each.values()), default=_EXTREME_DB)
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
        return min(self.outputs.values(), default=_EXTREME_DB)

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
        chosen = np.stack(self._choices)
        wanted = np.array(truth)
        if self._task == "single-label":
            hits = chosen == wanted[:, None, None]
            return tuple(_paired(k, *hits[:, :, :k].any(axis=2).T) for k in (1, 5))
        if chosen.shape[2] == 1:
            return (replace(_paired(1, *(chosen[..., 0] == wanted[:, None]).T), measure="yes or no"),)
        return (replace(_paired(1, *chosen[np.arange(len(wanted)), :, wanted].T), measure="own label on"),)


def _paired(k: int, reference: Array, bundle: Array) -> Accuracy:
    """Agresti and Min's interval for paired proportions, which stays honest when no image differs."""
    count = len(reference) + 2
    gained = int((bundle & ~reference).sum()) + 0.5
    lost = int((reference & ~bundle).sum()) + 0.5
    centre = (gained - lost) / count
    radius = 1.96 * math.sqrt(gained + lost - (gained - lost) ** 2 / count) / count
    interval = (100 * max(centre - radius, -1), 100 * min(centre + radius, 1))
    return Accuracy(k, 100 * float(reference.mean()), 100 * float(bundle.mean()), interval)
