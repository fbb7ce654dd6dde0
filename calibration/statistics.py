"""Streaming statistics of each linear layer's input. Their size does not depend on the number of images."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from swin_deploy.support.arrays import Array

BINS = 8192


class Extremes:
    """The lowest and highest value of each channel, with zero always included."""

    def __init__(self) -> None:
        self.low = self.high = torch.zeros(())

    def add(self, x: Tensor) -> None:
        self.low = torch.minimum(self.low, x.amin(0))
        self.high = torch.maximum(self.high, x.amax(0))

    @property
    def magnitude(self) -> Array:
        return torch.maximum(-self.low, self.high).numpy()


class Histogram:
    """The distribution of the smoothed input. Each value counts once, or by its squared gradient."""

    def __init__(self, extremes: Extremes, smoothing: Array) -> None:
        self._smoothing = torch.from_numpy(smoothing)
        self.low = float((extremes.low / self._smoothing).min())
        self.high = float((extremes.high / self._smoothing).max())
        self._width = max(self.high - self.low, 1e-12) / (BINS - 1)
        self._zero = round(-self.low / self._width)
        self.mass = np.zeros(BINS)

    def add(self, x: Tensor, gradient: Tensor | None = None) -> None:
        places = (x * (1 / (self._smoothing * self._width))).add_(self._zero + 0.5).clamp_(0, BINS - 1)
        weights = None if gradient is None else (gradient * self._smoothing).square_().flatten()
        self.mass += torch.bincount(places.short().flatten(), weights, BINS).numpy()

    @property
    def centres(self) -> Array:
        return (np.arange(BINS) - self._zero) * self._width
