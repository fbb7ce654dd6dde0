"""The synthetic batches that a module is run on while it is being loaded."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.images.preprocess import normalise
from swin_deploy.images.synthetic import dead_leaves, extreme_images
from swin_deploy.support.arrays import Array, Size


@dataclass(frozen=True)
class TrialImages:
    """Makes normalised NCHW batches for one model."""

    channels: int
    preprocessing: Preprocessing

    def batch(self, size: Size, seeds: Sequence[int]) -> Array:
        return self._normalised(np.stack([dead_leaves(seed, size, self.channels) for seed in seeds]))

    def bytes_of_one(self, size: Size) -> int:
        return 4 * self.channels * math.prod(size)

    def extremes(self, size: Size) -> Array:
        return self._normalised(np.stack(extreme_images(size, self.channels)))

    def _normalised(self, pixels: Array) -> Array:
        return normalise(pixels.astype(np.float32), self.preprocessing)
