"""Where an image lies in the graph's input."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from swin_deploy.bundle.decoding import Cover
from swin_deploy.support.arrays import Array, Size


@dataclass(frozen=True)
class Placement:
    """An image of the size `image` was resized to `scaled`, and laid on an input of the size `canvas`.

    `offset` is where its top left corner lies. That is negative for a crop.
    If the image was padded before it was resized, its edges lie within the input's pixels. `offset` and `scaled` are
    then rounded, and `remainders` has what each of the two lost on each axis.
    """

    image: Size
    scaled: Size
    canvas: Size
    offset: Size = (0, 0)
    remainders: tuple[tuple[float, float], ...] = ()

    @classmethod
    def filling(cls, size: Size) -> Placement:
        """The placement of an image that is the input as it is."""
        return cls(size, size, size, (0,) * len(size))

    @property
    def within_canvas(self) -> Placement:
        """That of the part of the scaled image which the model sees, taken as an image of its own."""
        ends = [self._on_canvas(axis) for axis in range(len(self.canvas))]
        size = tuple(stop - start for start, stop in ends)
        return Placement(size, size, self.canvas, tuple(start for start, _ in ends))

    def span(self, axis: int) -> tuple[float, float]:
        """Exactly where the scaled image starts on the canvas, and its length."""
        of_offset, of_length = self.remainders[axis] if self.remainders else (0, 0)
        return self.offset[axis] + of_offset, self.scaled[axis] + of_length

    def seen(self, axis: int) -> range:
        """The image's rows, or for axis 1 its columns, that the model sees. There is always at least one."""
        ratio = self.image[axis] / self.scaled[axis]
        start, stop = (round((end - self.offset[axis]) * ratio) for end in self._on_canvas(axis))
        start = min(start, self.image[axis] - 1)
        return range(start, max(stop, start + 1))

    def _on_canvas(self, axis: int) -> tuple[int, int]:
        return max(self.offset[axis], 0), min(self.offset[axis] + self.scaled[axis], self.canvas[axis])


def placed_by_cover(cover: Cover, planes: Array, placement: Placement) -> tuple[Array, Placement]:
    """The map, and where the image lies on it. Its last cells also stand for a remainder that was rounded off."""
    if not any(cover.origin):
        cells = (math.ceil(side / cover.stride) for side in placement.canvas)
        lacking = [(0, max(needed - own, 0)) for needed, own in zip(cells, planes.shape[1:], strict=True)]
        planes = np.pad(planes, [(0, 0), *lacking], "edge")
    canvas = tuple(round(cells * cover.stride) for cells in planes.shape[1:])
    offset = tuple(start - origin for start, origin in zip(placement.offset, cover.origin, strict=True))
    return planes, replace(placement, canvas=canvas, offset=offset)
