"""SQNR, agreement and accuracy, accumulated batch by batch."""

from __future__ import annotations

import math
from collections import defaultdict

import numpy as np

from swin_deploy.values.results import Accuracy, ImageResult
from swin_deploy.values.spec import Array, Arrays

# Reports are JSON, which has no infinity: an exact match is +200 dB and a NaN is -200.
_EXTREME_DB = 200.0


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
        return np.stack([np.square(p.reshape(len(p), -1), dtype=np.float64).sum(axis=1) for p in parts], axis=1)


def sqnr(reference: Array, output: Array) -> float:
    return decibels(*energies(reference, output).sum(axis=0))


def relative_error(reference: Arrays, first: Arrays, second: Arrays) -> float:
    """The squared distance between two results, with each output weighed by the reference's energy."""
    return float(
        sum(energies(first[name], second[name])[:, 1].sum() / np.square(y).sum() for name, y in reference.items())
    )


class Tally:
    """One artifact against the reference."""

    def __init__(self, classify: bool = False) -> None:
        self._classify = classify
        self.images: list[ImageResult] = []
        self._totals: dict[str, Array] = defaultdict(lambda: np.zeros(2))
        self._tops: list[Array] = []

    def add(self, names: list[str], reference: Arrays, outputs: Arrays) -> None:
        each = {name: energies(expected, outputs[name]) for name, expected in reference.items()}
        for name, values in each.items():
            self._totals[name] += values.sum(axis=0)
        for row, image in enumerate(names):
            classes = []
            if self._classify and "logits" in reference:
                self._tops.append(np.stack([np.argsort(-side["logits"][row])[:5] for side in (reference, outputs)]))
                classes = self._tops[-1][:, 0].tolist()
            self.images.append(ImageResult(image, min(decibels(*values[row]) for values in each.values()), *classes))

    @property
    def outputs(self) -> dict[str, float]:
        return {name: decibels(*total) for name, total in self._totals.items()}

    @property
    def sqnr(self) -> float:
        """That of the worst output."""
        return min(self.outputs.values())

    @property
    def agreement(self) -> float | None:
        same = sum(image.reference_class == image.bundle_class for image in self.images)
        return 100 * same / len(self.images) if self._tops else None

    def accuracy(self, truth: list[int]) -> tuple[Accuracy, ...]:
        hits = np.stack(self._tops) == np.array(truth)[:, None, None]
        return tuple(_paired(k, *hits[:, :, :k].any(axis=2).T) for k in (1, 5))


def _paired(k: int, reference: Array, bundle: Array) -> Accuracy:
    """Agresti and Min's interval for paired proportions, which stays honest when no image differs."""
    count = len(reference) + 2
    gained, lost = int((bundle & ~reference).sum()) + 0.5, int((reference & ~bundle).sum()) + 0.5
    centre = (gained - lost) / count
    radius = 1.96 * math.sqrt(gained + lost - (gained - lost) ** 2 / count) / count
    interval = (100 * max(centre - radius, -1), 100 * min(centre + radius, 1))
    return Accuracy(k, 100 * float(reference.mean()), 100 * float(bundle.mean()), interval)
