"""Semantic segmentation of a volume: a class for every voxel."""

from __future__ import annotations

from dataclasses import dataclass
from typing import IO

import numpy as np
from PIL import Image

from swin_deploy.images.preprocess import size_of
from swin_deploy.images.tiles import Tile
from swin_deploy.tasks.base import Stitcher
from swin_deploy.tasks.segmentation import Mask, Segmentation
from swin_deploy.values.placement import Placement
from swin_deploy.values.spec import Array, Arrays


class VolumeSegmentation(Segmentation):
    """The model gives [classes, slices, rows, columns] at its input's size. A `Mask` then has three axes."""

    def decode(self, outputs: Arrays, placement: Placement) -> Mask:
        classes = self._scores(self._as_one_map(outputs)).argmax(axis=0).reshape(placement.canvas)
        return Mask(classes[tuple(map(slice, placement.image))].astype(self._dtype), self.labels)

    def stitcher(self, image: Image.Image | Array, channels: int) -> Stitcher[Mask]:
        return _Stitcher(self, np.empty(size_of(image), self._dtype))

    @property
    def suffix(self) -> str:
        return ".npy"

    def write(self, result: Mask, file: IO[bytes]) -> None:
        np.save(file, result.classes)

    def compare(self, reference: Arrays, outputs: Arrays, placement: Placement) -> Array:
        slices, rows, columns = placement.canvas
        whole = Placement.filling((slices * rows, columns))
        return super().compare(self._as_one_map(reference), self._as_one_map(outputs), whole)

    def _as_one_map(self, outputs: Arrays) -> Arrays:
        """The slices one below another."""
        scores = self.output(outputs, "map")
        return {self.decoding.outputs["map"]: scores.reshape(len(scores), -1, scores.shape[-1])}


@dataclass(frozen=True)
class _Stitcher:
    """As in a picture, each voxel comes from the tile in which it is most central."""

    task: VolumeSegmentation
    classes: Array

    def add(self, tile: Tile, outputs: Arrays) -> None:
        in_volume = tuple(slice(span.own.start, span.own.stop) for span in tile.spans)
        in_tile = tuple(slice(span.own.start - span.start, span.own.stop - span.start) for span in tile.spans)
        self.classes[in_volume] = self.task.decode(outputs, tile.placement).classes[in_tile]

    def result(self) -> Mask:
        return Mask(self.classes, self.task.labels)
