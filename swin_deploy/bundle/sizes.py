"""A range of input sizes."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from swin_deploy.support.arrays import Size


@dataclass(frozen=True)
class SizeRange:
    """Any height and any width from `min` to `max`, each by itself, and the size to tune for.

    multiple: the range's step. Every side is a multiple of it.
    square: the height and the width must be equal.
    """

    min: Size
    opt: Size
    max: Size
    multiple: int = 1
    square: bool = False

    @property
    def bounds(self) -> tuple[Size, Size, Size]:
        return self.min, self.opt, self.max

    @property
    def corners(self) -> list[Size]:
        corners = itertools.product((self.min[0], self.max[0]), (self.min[1], self.max[1]))
        return [size for size in dict.fromkeys(corners) if size in self]

    @property
    def rule(self) -> str:
        """What a size must be besides within the bounds, to follow them in a sentence."""
        step = f", in multiples of {self.multiple}" if self.multiple > 1 else ""
        return f"{step}, and square" if self.square else step

    def with_step(self, multiple: int, square: bool = False) -> SizeRange | None:
        """The sizes of this range that have this step, or None if there are not even two."""
        low, opt, high = self.bounds
        if square:
            low, opt, high = (max(low),) * 2, (max(opt),) * 2, (min(high),) * 2
        low = tuple(side + -side % multiple for side in low)
        high = tuple(side - side % multiple for side in high)
        if low == high or low[0] > high[0] or low[1] > high[1]:
            return None
        nearest = (round(side / multiple) * multiple for side in opt)
        return SizeRange(low, tuple(map(min, map(max, nearest, low), high)), high, multiple, square)

    def holding(self, size: Size) -> Size:
        """The smallest size of the range that an image of this size fits in, or else the largest."""
        sides = (max(size),) * 2 if self.square else size
        padded = (side + -side % self.multiple for side in sides)
        return tuple(map(min, map(max, padded, self.min), self.max))

    def __contains__(self, size: tuple[int, ...]) -> bool:
        return len(size) == 2 and self.holding(size) == tuple(size)

    def __str__(self) -> str:
        return ":".join(map(size_text, self.bounds))


def size_text(size: Size) -> str:
    return "x".join(map(str, size))
