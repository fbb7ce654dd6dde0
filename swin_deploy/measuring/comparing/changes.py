"""How far two bundles' answers differ, in the measure that suits their kind."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from swin_deploy.bundle.limits import Limits
from swin_deploy.errors import InputError
from swin_deploy.measuring.comparing.pair import Pair
from swin_deploy.scoring.truth import Measures
from swin_deploy.serving.runners.checks.verdicts import WORST_IMAGES
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.support.sqnr import EXTREME_DB, comparable, decibels, energies
from swin_deploy.tasks import Classes
from swin_deploy.tasks.base import WITHOUT_TIES

# A regression's answer has changed if it moved by more than this percentage, and a tensor if its SQNR is below this.
_MOST_RELATIVE_ERROR = 1
_LEAST_SQNR = 20


@dataclass(frozen=True)
class ChangedImage:
    """One image's own figures. For a classifier or a regression, `new` and `old` are its two answers."""

    name: str
    position: int
    changed: bool
    measures: Measures
    new: str | None = None
    old: str | None = None

    @property
    def answers(self) -> str | None:
        return f"{self.old} became {self.new}" if self.old else None


@dataclass(frozen=True)
class ChangedAnswers:
    """`measures` compare NEW's answers with OLD's over all the images."""

    images: int
    changed: int
    measures: Measures
    most_changed: list[ChangedImage]


class Changes(ABC):
    """The running comparison of a pair's answers."""

    def __init__(self, pair: Pair) -> None:
        self._pair = pair
        self._total: Array = np.zeros(())
        self._count = 0
        self._differing: list[tuple[float, ChangedImage]] = []

    @staticmethod
    def of(pair: Pair) -> Changes:
        manifest = pair.old.manifest
        if pair.task:
            return _OfTask(pair)
        if not manifest.scores:
            return _OfTensors(pair)
        return _OfValues(pair) if manifest.task == "regression" else _OfClasses(pair)

    def add(self, position: int, new: Any, old: Any) -> None:
        counts = self._counts(new, old)
        self._total = self._total + counts
        self._count += 1
        if measures := self._measures(counts):
            changed, distance = self._judged(measures)
            if distance > 0:
                name = self._pair.images.name(position)
                image = ChangedImage(name, position, changed, measures, self._answer(new), self._answer(old))
                self._differing.append((distance, image))

    def result(self) -> ChangedAnswers:
        differing = [image for _, image in sorted(self._differing, key=lambda each: -each[0])]
        changed = [image for image in differing if image.changed]
        shown = (changed or differing)[:WORST_IMAGES]
        return ChangedAnswers(self._count, len(changed), self._measures(self._total), shown)

    @abstractmethod
    def _counts(self, new: Any, old: Any) -> Array:
        """Those of one image, which can be added to those of others."""

    @abstractmethod
    def _measures(self, counts: Array) -> Measures: ...

    @abstractmethod
    def _judged(self, measures: Measures) -> tuple[bool, float]:
        """Whether an image's answer counts as changed, and a distance that is 0 for equal answers."""

    def _answer(self, result: Any) -> str | None:
        return None


class _OfClasses(Changes):
    def _counts(self, new: Classes, old: Classes) -> Array:
        assert new.probabilities is not None
        assert old.probabilities is not None
        shift = np.abs(new.probabilities - old.probabilities).max()
        return np.array([self._chosen(new) == self._chosen(old), shift, 1])

    def _measures(self, counts: Array) -> Measures:
        same, shift, images = counts.tolist()
        return {"agreement": 100 * same / images, "probability_shift": 100 * shift / images}

    def _judged(self, measures: Measures) -> tuple[bool, float]:
        changed = not measures["agreement"]
        return changed, 100 - measures["agreement"] + measures["probability_shift"]

    def _answer(self, result: Classes) -> str:
        assert result.probabilities is not None
        labels = self._pair.labels
        names = (f"{labels[i] if labels else i} ({result.probabilities[i]:.0%})" for i in self._chosen(result))
        return ", ".join(names) or "no label"

    def _chosen(self, result: Classes) -> list[int]:
        if self._pair.old.manifest.task == "multi-label":
            return np.flatnonzero(result.logits > 0).tolist()
        return [result.index]


class _OfValues(Changes):
    def _counts(self, new: Classes, old: Classes) -> Array:
        shared = np.isfinite(new.logits) & np.isfinite(old.logits)
        before = old.logits[shared]
        return np.array([np.abs(new.logits[shared] - before).sum(), np.abs(before).sum(), len(before)], np.float64)

    def _measures(self, counts: Array) -> Measures:
        error, total, values = counts.tolist()
        if not values:
            return {}
        return {"relative_error": 100 * error / (total or error or 1), "mean_difference": error / values}

    def _judged(self, measures: Measures) -> tuple[bool, float]:
        return measures["relative_error"] > _MOST_RELATIVE_ERROR, measures["mean_difference"]

    def _answer(self, result: Classes) -> str:
        return ", ".join(f"{value:.4g}" for value in result.logits)


class _OfTensors(Changes):
    """Embeddings, features and any other outputs. The figures are those of the output that differs most."""

    def __init__(self, pair: Pair) -> None:
        super().__init__(pair)
        new, old = pair.new.manifest.signature, pair.old.manifest.signature
        self._names = [name for name in old.outputs if new.outputs.get(name) == old.outputs[name]]
        if not self._names:
            raise InputError("The two bundles have no output of one name and shape. Export both at one --size.")

    def _counts(self, new: Arrays, old: Arrays) -> Array:
        """[outputs, 4]: the energies of the signal and the error, the cosine, and 1."""
        counts = []
        for name in self._names:
            before, after = (side.astype(np.float64) for side in comparable(old[name][None], new[name][None]))
            signal, error = energies(before, after)[0]
            cosine = float(error == 0)
            if 0 < error < np.inf and signal and after.any():
                cosine = np.vdot(before, after) / np.sqrt(signal * np.vdot(after, after))
            counts.append((signal, error, cosine, 1))
        return np.array(counts)

    def _measures(self, counts: Array) -> Measures:
        signal, error, cosine, images = counts.T
        return {"sqnr": min(map(decibels, signal, error)), "cosine_similarity": float(100 * min(cosine / images))}

    def _judged(self, measures: Measures) -> tuple[bool, float]:
        return measures["sqnr"] < _LEAST_SQNR, EXTREME_DB - measures["sqnr"]


class _OfTask(Changes):
    """An image has changed if it misses the limit that the gate sets on the task's main measure."""

    def __init__(self, pair: Pair) -> None:
        super().__init__(pair)
        assert pair.task
        self._task = pair.task

    def _counts(self, new: Any, old: Any) -> Array:
        return self._task.compare_results(old, new)

    def _measures(self, counts: Array) -> Measures:
        return {name: each for name, each in self._task.measures(counts).items() if not name.endswith(WITHOUT_TIES)}

    def _judged(self, measures: Measures) -> tuple[bool, float]:
        limit = self._task.limits(Limits())[0]
        figure = measures[limit.measure.removesuffix(WITHOUT_TIES)]
        best = EXTREME_DB if limit.measure == "psnr" else 100
        return not limit.is_met_by(figure), figure if limit.at_most else best - figure
