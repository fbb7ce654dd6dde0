"""How a submodule that we replace is called: the layout of its tensors, and where its grid is to be found."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from swin_deploy.support.arrays import Size

# [batch, tokens, channels], [batch, rows, columns, channels] and [batch, channels, rows, columns].
Layout = Literal["tokens", "map", "planes"]

# Among a submodule's results after the first, this stands for the rows and columns of the first.
GRID = object()


@dataclass(frozen=True)
class Site:
    """The place of one part in a user's module.

    path: the submodule's name, for `get_submodule`.
    takes, gives: the layouts of its input and of its result.
    rest: what it returns after its result, if it returns a tuple.
    """

    path: str
    takes: Layout
    gives: Layout
    rest: tuple[Any, ...] | None = None

    def result(self, tokens: Tensor, grid: Any, width: int) -> Any:
        """What the submodule would return, given the part's result as tokens."""
        y = tokens
        if self.gives != "tokens":
            y = y.reshape(-1, grid[0], grid[1], width)
        if self.gives == "planes":
            y = y.permute(0, 3, 1, 2)
        if self.rest is None:
            return y
        return y, *(tuple(grid) if item is GRID else item for item in self.rest)


def first_tensor(arguments: list[Any]) -> Tensor | None:
    return next((item for item in arguments if isinstance(item, Tensor)), None)


def grid_of(x: Tensor, layout: Layout, module: nn.Module, arguments: list[Any]) -> Any:
    """A map's rows and columns, or None if they are not known.

    For tokens they come from a pair among the call's arguments or the module's attributes, or else the map is square.
    """
    if layout == "map":
        return x.shape[1], x.shape[2]
    if layout == "planes":
        return x.shape[2], x.shape[3]
    tokens = int(x.shape[1])
    stated = [(getattr(module, "H", None), getattr(module, "W", None)), getattr(module, "input_resolution", None)]
    square = (math.isqrt(tokens), math.isqrt(tokens))
    pair: Any
    for pair in (*arguments, *itertools.pairwise(arguments), *stated, square):
        if is_pair(pair) and int(pair[0]) * int(pair[1]) == tokens:
            return tuple(pair)
    return None


def is_pair(value: Any) -> bool:
    """Whether this is two whole numbers. They are tensors while a model is traced."""

    def is_whole(number: Any) -> bool:
        if torch.is_tensor(number):
            return number.ndim == 0 and not number.is_floating_point()
        return type(number) is int

    return isinstance(value, (tuple, list)) and len(value) == 2 and all(map(is_whole, value))


def as_map(x: Tensor, layout: Layout, grid: Size) -> Tensor:
    """[batch, rows, columns, channels]."""
    return x.permute(0, 2, 3, 1) if layout == "planes" else x.reshape(len(x), *grid, -1)
