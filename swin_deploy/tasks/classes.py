"""A classifier's result."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from swin_deploy.bundle.decoding import TaskName
from swin_deploy.support.arrays import Array
from swin_deploy.tasks.base import softmax
from swin_deploy.tasks.results import BaseResult


@dataclass(frozen=True, eq=False)
class Classes(BaseResult):
    """The scores of every class. A regression has no `probabilities`, and its values are the `logits`."""

    logits: Array
    probabilities: Array | None
    labels: tuple[str, ...]

    @classmethod
    def of(cls, logits: Array, labels: tuple[str, ...], task: TaskName) -> Classes:
        probabilities = None
        if task == "multi-label":
            probabilities = np.exp(-np.logaddexp(0, -logits))  # A sigmoid that keeps the smallest values.
        elif task != "regression":
            probabilities = softmax(logits)
        return cls(logits, probabilities, labels)

    @property
    def index(self) -> int:
        """The class with the highest score."""
        return int(self.logits.argmax())

    @property
    def label(self) -> str:
        return self._label(self.index)

    def to_dict(self, top: int = 5) -> dict[str, Any]:
        """The `top` likeliest classes. A regression gives all its values instead, in order and with no probability."""
        if self.probabilities is None:
            values = self.logits.tolist()
            return {"classes": [self._entry(index, None) | {"value": value} for index, value in enumerate(values)]}
        likeliest = np.argsort(-self.logits, kind="stable")[:top].tolist()
        return {"classes": [self._entry(index, float(self.probabilities[index])) for index in likeliest]}

    def _entry(self, index: int, probability: float | None) -> dict[str, Any]:
        logit = json_number(float(self.logits[index]))
        return {"index": index, "label": self._label(index), "probability": probability, "logit": logit}

    def _label(self, index: int) -> str:
        return self.labels[index] if self.labels else str(index)


def json_number(value: float) -> float | None:
    """Models use minus infinity as a mask, and JSON has no such number."""
    return None if value == -math.inf else value
