"""A range of input sizes."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from swin_deploy.values.spec import Size


@dataclass(frozen=True)
class SizeRange:
    """Any height and any width from `min` to `max`, each by itself, and the size to tune for."""

    min: Size
    opt: Size
    max: Size

    @property
    def corners(self) -> list[Size]:
        return list(dict.fromkeys(itertools.product((self.min[0], self.max[0]), (self.min[1], self.max[1]))))

    def __contains__(self, size: tuple[int, ...]) -> bool:
        return all(low <= side <= high for low, side, high in zip(self.min, size, self.max, strict=True))

    def __str__(self) -> str:
        return ":".join(map(size_text, (self.min, self.opt, self.max)))


def size_text(size: Size) -> str:
    return "x".join(map(str, size))
