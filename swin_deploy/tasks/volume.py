"""Semantic segmentation of a volume: a class for every voxel."""

from __future__ import annotations

from typing import IO

import numpy as np

from swin_deploy.images.placement import Placement
from swin_deploy.support.arrays import Arrays
from swin_deploy.tasks.segmentation import Mask, Segmentation, seen_part


class VolumeSegmentation(Segmentation):
    """The model gives [classes, slices, rows, columns] at its input's size. A `Mask` then has three axes."""

    def decode(self, outputs: Arrays, placement: Placement) -> Mask:
        return Mask(seen_part(*self._scores(outputs, placement)).argmax(axis=0).astype(self._dtype), self.labels)

    @property
    def suffix(self) -> str:
        return ".npy"

    def write(self, result: Mask, file: IO[bytes]) -> None:
        np.save(file, result.classes)
