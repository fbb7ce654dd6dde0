"""What a part may ask of the geometry. `fixed.py` and `dynamic.py` have the two sets of answers.

Tokens are [batch, tokens, channels]. In windows they are [batch, windows * area, channels].
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from swin_deploy.exporters.builder import Graph
from swin_deploy.making.swin.rules import PatchRule, WindowRules
from swin_deploy.support.arrays import Array, Size


@dataclass(frozen=True)
class GridValue:
    """A map's rows and columns that are known only at run time: the graph's value `name`, halved so many times."""

    name: str
    halvings: int = 0


Grid = Size | GridValue
_Grid = TypeVar("_Grid", Size, GridValue)


class Partition(ABC):
    """The nodes that move one block's tokens into windows and heads, and back.

    `shifted` and `padded` say whether that is so at any size that the graph takes.
    """

    shifted: bool
    padded: bool

    @abstractmethod
    def to_windows(self, g: Graph, x: str) -> str:
        """Shift and pad the tokens, and put them in the order of the windows."""

    @abstractmethod
    def from_windows(self, g: Graph, x: str) -> str:
        """Undo `to_windows`."""

    @abstractmethod
    def masks(self, g: Graph) -> tuple[str, str]:
        """The distinct masks, and the index of the one that each window takes."""

    @abstractmethod
    def add_masks(self, g: Graph, bias: str) -> str:
        """The position bias plus each window's mask, in a shape that can be added to the scores."""

    def precomputed_offsets(self, bias: Array) -> Array | None:
        """The result of `add_masks` as a constant, or None if that is not known or would be too large to store."""
        return None

    @abstractmethod
    def split_heads(self, g: Graph, x: str) -> str:
        """From tokens in windows to a shape that ends in [area, heads, head width]."""

    @abstractmethod
    def heads_first(self, g: Graph, tensors: list[str]) -> list[str]:
        """From `split_heads` to a shape that ends in [area, head width]."""

    @abstractmethod
    def transpose_keys(self, g: Graph, keys: str) -> str:
        """Swap the last two axes."""

    @abstractmethod
    def join_heads(self, g: Graph, x: str) -> str:
        """From `heads_first` back to tokens in windows."""


class WindowAxisPartition(Partition):
    """A partition whose number of windows is not known, so they get an axis of their own and attention has rank 5."""

    def __init__(self, area: int, width: int, heads: int) -> None:
        self._area = area
        self._width = width
        self._heads = heads

    def split_heads(self, g: Graph, x: str) -> str:
        return g.op("Reshape", x, [0, -1, self._area, self._heads, self._width // self._heads])

    def heads_first(self, g: Graph, tensors: list[str]) -> list[str]:
        return [g.op("Transpose", tensor, perm=[0, 1, 3, 2, 4]) for tensor in tensors]

    def transpose_keys(self, g: Graph, keys: str) -> str:
        return g.op("Transpose", keys, perm=[0, 1, 2, 4, 3])

    def join_heads(self, g: Graph, x: str) -> str:
        return g.op("Reshape", g.op("Transpose", x, perm=[0, 1, 3, 2, 4]), [0, -1, self._width])


class Geometry(ABC, Generic[_Grid]):
    """The source of one graph's indices and shapes. `owner` is the part that asks, and names what is stored."""

    @abstractmethod
    def partition(self, grid: _Grid, rules: WindowRules, width: int, heads: int, owner: str) -> Partition:
        """One block's windows."""

    @abstractmethod
    def neighbours(self, g: Graph, x: str, grid: _Grid, width: int, owner: str) -> str:
        """Join each 2x2 group of tokens, for a merge."""

    @abstractmethod
    def may_be_odd(self, grid: _Grid) -> bool:
        """Whether `neighbours` pads."""

    @abstractmethod
    def halved(self, grid: _Grid) -> _Grid:
        """The grid after a merge."""

    @abstractmethod
    def patches(
        self, g: Graph, image: str, size: _Grid, patch: int, rule: PatchRule, embed: Callable[[str, _Grid], str]
    ) -> tuple[str, _Grid]:
        """Pad an NCHW image as the rule says, and call `embed(image, grid)`. Returns its result and the grid."""

    @abstractmethod
    def flatten(self, g: Graph, x: str, grid: _Grid, width: int) -> str:
        """From [batch, channels, rows, columns] to [batch, channels, tokens]."""

    @abstractmethod
    def position_embedding(self, g: Graph, planes: Array, grid: _Grid) -> str:
        """An absolute position embedding [channels, rows, columns], resized to the grid, as [tokens, channels]."""

    @abstractmethod
    def as_value(self, g: Graph, grid: _Grid) -> str:
        """The grid as a value of two int64s."""

    @abstractmethod
    def finish(self, g: Graph) -> None:
        """Called once, after every part has been written."""
