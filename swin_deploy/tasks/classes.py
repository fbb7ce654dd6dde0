"""A classifier's result."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from swin_deploy.bundle.decoding import TaskName
from swin_deploy.support.arrays import Array
from swin_deploy.tasks.base import softmax


@dataclass(frozen=True, eq=False)
class Classes:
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
        return self.labels[self.index] if self.labels else str(self.index)
