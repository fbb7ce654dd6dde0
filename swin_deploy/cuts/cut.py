"""A part that our nodes can stand in for: its weights, its rules, and how its submodule is called."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from swin_deploy.eager.plain import PlainSwin
from swin_deploy.static.geometry import Windows, stem_grid
from swin_deploy.static.model import Block, StaticSwin, folded_block
from swin_deploy.values.network import PartKind
from swin_deploy.values.sizes import SizeRange
from swin_deploy.values.spec import Arrays, Size, Spec

# [batch, tokens, channels], [batch, rows, columns, channels] and [batch, channels, rows, columns].
Layout = Literal["tokens", "map", "planes"]
# Among a submodule's results after the first, this stands for the grid of the first.
GRID = object()


@dataclass(frozen=True)
class Cut:
    """`spec` has one stage, and `weights` are named after the cut. `grid` is that of the input, at the bundle's size.

    `stops` says where the shift ends on a map no larger than the window: on that axis, on both, or nowhere. `rest` is
    what the submodule returns after its tensor, if it returns a tuple.
    """

    name: str
    path: str
    kind: PartKind
    spec: Spec
    weights: Arrays = field(repr=False)
    grid: Size
    takes: Layout
    gives: Layout = "tokens"
    rest: tuple[Any, ...] | None = None
    window: Size = (1, 1)
    shift: Size = (0, 0)
    stops: Literal["axis", "both"] | None = None

    @property
    def width(self) -> int:
        """That of the result."""
        return self.spec.stages[0].width * (1 + (self.kind == "merge"))

    def grid_after(self, grid: Any) -> Any:
        """This also takes the traced sizes of a range."""
        side = {"block": 1, "merge": 2, "stem": self.spec.patch}[self.kind]
        spare = 0 if self.kind == "stem" and self.spec.dialect.stem == "drop" else side - 1
        return grid if side == 1 else tuple((length + spare) // side for length in grid)

    def windows(self, grid: Size) -> Windows:
        """The partition at one size."""
        small = [length <= side for length, side in zip(grid, self.window, strict=True)]
        stopped = {None: [False] * 2, "axis": small, "both": [any(small)] * 2}[self.stops]
        shift = (self.shift[0] * (not stopped[0]), self.shift[1] * (not stopped[1]))
        dialect = self.spec.dialect
        return Windows(grid, self.window, shift, dialect.ragged == "roll-then-pad", dialect.mask_value)

    def pinned(self, sizes: SizeRange | None) -> StaticSwin:
        """The part as a model of one block, for the layers to write."""
        windows = self.windows(stem_grid(self.spec, self.grid) if self.kind == "stem" else self.grid)
        block = Block(self.name, self.spec.stages[0], replace(windows, shift=self.shift) if sizes else windows)
        folded = folded_block(self.spec, self.weights, block) if self.kind == "block" else {}
        return StaticSwin(self.spec, self.grid, ((block,),), self.weights | folded, sizes)

    def result(self, y: Tensor, grid: Any) -> Any:
        """What the submodule would return, from tokens and their grid."""
        if self.gives != "tokens":
            y = y.reshape(-1, grid[0], grid[1], self.width)
            y = y.permute(0, 3, 1, 2) if self.gives == "planes" else y
        return y if self.rest is None else (y, *(tuple(grid) if item is GRID else item for item in self.rest))


class PlainCut(PlainSwin):
    """A cut in the plain eager code, which shares no geometry with our nodes."""

    def __init__(self, cut: Cut) -> None:
        super().__init__(cut.spec, cut.weights, False)
        self._cut = cut

    def halves(self) -> list[tuple[str, Callable[[Tensor], Tensor]]]:
        """The steps from map to map. Only a block has two, and names for them."""
        if self._cut.kind == "block":
            return [
                (name, partial(self._half_block, i=0, j=1, half=n)) for n, name in enumerate(("attention", "MLP"), 1)
            ]
        if self._cut.kind == "merge":
            return [("", partial(self._merge, name=self._cut.name))]
        return [("", lambda x: self._stem(x.permute(0, 3, 1, 2)))]

    def through(self, x: Tensor) -> Tensor:
        for _, step in self.halves():
            x = step(x)
        return x

    def _name(self, i: int, j: int) -> str:
        return self._cut.name

    def _window(self, i: int, height: int, width: int) -> tuple[Size, Size]:
        return self._cut.window, self._cut.windows((height, width)).shift


def first_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    return next((item for item in (*args, *kwargs.values()) if isinstance(item, Tensor)), None)


def grid_of(x: Tensor, layout: Layout, module: nn.Module, arguments: list[Any]) -> Any:
    """Rows and columns: from the shape, a pair among the arguments or attributes, or else those of a square."""
    if layout != "tokens":
        return (x.shape[1], x.shape[2]) if layout == "map" else (x.shape[2], x.shape[3])
    tokens = int(x.shape[1])
    stated: list[Any] = [tuple(getattr(module, key, None) for key in "HW"), getattr(module, "input_resolution", None)]
    pair: Any
    for pair in (*arguments, *itertools.pairwise(arguments), *stated, (math.isqrt(tokens),) * 2):
        if is_pair(pair) and int(pair[0]) * int(pair[1]) == tokens:
            return tuple(pair)
    return None


def is_pair(value: Any) -> bool:
    """Two whole numbers, which are tensors while a model is traced."""
    return (
        isinstance(value, (tuple, list))
        and len(value) == 2
        and all(type(n) is int or (torch.is_tensor(n) and n.ndim == 0 and not n.is_floating_point()) for n in value)
    )


def as_map(x: Tensor, layout: Layout, grid: Size) -> Tensor:
    return x.permute(0, 2, 3, 1) if layout == "planes" else x.reshape(len(x), *grid, -1)
