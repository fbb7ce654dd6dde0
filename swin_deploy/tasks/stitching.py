"""Blending the tiles of a task whose result is one number for each pixel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np

from swin_deploy.images.placement import Placement
from swin_deploy.images.tiles import Blender, Tile
from swin_deploy.support.arrays import Array, Arrays, Size

R = TypeVar("R")


class PlaneStitcher(Generic[R]):
    """`plane` gives a tile's [rows, columns], and `finish` makes the result from that of the whole image."""

    def __init__(self, size: Size, plane: Callable[[Arrays, Placement], Array], finish: Callable[[Array], R]) -> None:
        self._whole = np.empty(size, np.float32)
        self._blender = Blender(scale=1, channels=1)
        self._plane = plane
        self._finish = finish

    def add(self, tile: Tile, outputs: Arrays) -> None:
        for rows, done in self._blender.add(tile, self._plane(outputs, tile.placement)[..., None]):
            self._whole[rows] = done[..., 0]

    def result(self) -> R:
        return self._finish(self._whole)
