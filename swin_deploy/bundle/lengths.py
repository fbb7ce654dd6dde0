"""A length of a model's other inputs that varies, such as that of a prompt."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from swin_deploy.support.arrays import Arrays


@dataclass(frozen=True)
class Length:
    """Any length from `min` to `max`. `opt` is that of the examples.

    axes: each input and axis that has this length. The axis counts any batch axis too.
    """

    axes: tuple[tuple[str, int], ...]
    min: int
    opt: int
    max: int

    @property
    def name(self) -> str:
        """What the graph calls it."""
        name, axis = self.axes[0]
        return f"{name}_{axis}"

    @property
    def trials(self) -> list[int]:
        """The other lengths than `opt` at which the gate runs the model."""
        return sorted({self.min, (self.opt + self.max) // 2, self.max} - {self.opt})

    def resized(self, examples: Arrays, length: int) -> Arrays:
        """The examples at another length. The two ends stay, as a prompt's are special, and the rest is repeated."""
        middle = np.arange(1, self.opt - 1) if self.opt > 2 else np.arange(self.opt)
        places = np.array([0, *np.resize(middle, max(length - 2, 0)), self.opt - 1])[:length]
        resized = dict(examples)
        for name, axis in self.axes:
            resized[name] = resized[name].take(places, axis)
        return resized

    def __str__(self) -> str:
        return f"{self.min} to {self.max}"
