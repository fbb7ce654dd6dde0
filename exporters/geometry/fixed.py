"""The geometry of one input size: every index, mask and shape is a constant, and only the batch may vary."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from swin_deploy.bundle.recipes import Lowering
from swin_deploy.exporters.builder import FunctionBody, Graph
from swin_deploy.exporters.geometry.base import Geometry, Partition
from swin_deploy.exporters.geometry.lowerings import Gathers, Slices
from swin_deploy.making.swin.position import position_tokens
from swin_deploy.making.swin.rules import PatchRule, WindowRules
from swin_deploy.making.swin.windows import Windows, merged_grid, patch_grid
from swin_deploy.support.arrays import Array, Size

# Up to this many values, a block's bias and masks are stored already added. Swin-T at 224 just fits.
_MOST_PRECOMPUTED_OFFSETS = 2**19


class FixedGeometry(Geometry[Size]):
    """A geometry whose grids are pairs of numbers."""

    def __init__(self, lowering: Lowering) -> None:
        self._lowering = Slices() if lowering == "slices" else Gathers()

    def partition(self, grid: Size, rules: WindowRules, width: int, heads: int, owner: str) -> Partition:
        return _FixedPartition(self._lowering, Windows.of(grid, rules), width, heads, owner)

    def neighbours(self, g: Graph, x: str, grid: Size, width: int, owner: str) -> str:
        return self._lowering.neighbours(g, x, grid, width, owner)

    def may_be_odd(self, grid: Size) -> bool:
        return bool(grid[0] % 2 or grid[1] % 2)

    def halved(self, grid: Size) -> Size:
        return merged_grid(grid)

    def patches(
        self, g: Graph, image: str, size: Size, patch: int, rule: PatchRule, embed: Callable[[str, Size], str]
    ) -> tuple[str, Size]:
        grid = patch_grid(size, patch, rule)
        missing = [max(count * patch - side, 0) for count, side in zip(grid, size, strict=True)]
        if any(missing):
            image = g.op("Pad", image, [0, 0, 0, 0, 0, 0, *missing])
        return embed(image, grid), grid

    def flatten(self, g: Graph, x: str, grid: Size, width: int) -> str:
        return g.op("Reshape", x, [-1, width, math.prod(grid)])

    def position_embedding(self, g: Graph, planes: Array, grid: Size) -> str:
        return g.parameter("position", position_tokens(planes, grid))

    def as_value(self, g: Graph, grid: Size) -> str:
        return g.constant(np.array(grid, np.int64))

    def finish(self, g: Graph) -> None:
        """Constants are written as soon as they are asked for, so nothing is left to do."""


class _FixedPartition(Partition):
    """Windows are folded into the batch axis or into the heads, so that attention has rank 4."""

    def __init__(self, lowering: Slices | Gathers, windows: Windows, width: int, heads: int, owner: str) -> None:
        self.shifted = windows.shifted
        self.padded = windows.padded
        self._lowering = lowering
        self._windows = windows
        self._width = width
        self._heads = heads
        self._owner = owner

    def to_windows(self, g: Graph, x: str) -> str:
        return self._lowering.partition(g, x, self._windows, self._width, self._owner)

    def from_windows(self, g: Graph, x: str) -> str:
        return self._lowering.restore(g, x, self._windows, self._width, self._owner)

    def masks(self, g: Graph) -> tuple[str, str]:
        masks, kinds = self._windows.masks
        return g.parameter(f"{self._owner}.masks", masks), g.parameter(f"{self._owner}.kinds", kinds)

    def add_masks(self, g: Graph, bias: str) -> str:
        """ONNX Runtime expands the few masks at load, and TensorRT as it runs."""
        masks, kinds = self.masks(g)
        offsets = g.op("Add", g.op("Gather", g.op("Unsqueeze", masks, [1]), kinds), bias)
        return g.op("Reshape", offsets, [1, -1, self._windows.area, self._windows.area])

    def precomputed_offsets(self, bias: Array) -> Array | None:
        if self._windows.count * bias.size > _MOST_PRECOMPUTED_OFFSETS:
            return None
        masks, kinds = self._windows.masks
        return (masks[kinds, None] + bias).reshape(1, -1, self._windows.area, self._windows.area)

    def split_heads(self, g: Graph, x: str) -> str:
        if self._has_lone_head(g):
            return g.op("Reshape", x, [-1, self._windows.count, self._windows.area, self._width])
        return g.op("Reshape", x, [-1, self._windows.area, self._heads, self._width // self._heads])

    def heads_first(self, g: Graph, tensors: list[str]) -> list[str]:
        if self._has_lone_head(g):
            return tensors
        tensors = [g.op("Transpose", tensor, perm=[0, 2, 1, 3]) for tensor in tensors]
        if not self.shifted:
            return tensors
        # With windows folded into heads, one rank-4 constant of masks serves any batch.
        shape = [-1, self._windows.count * self._heads, self._windows.area, self._width // self._heads]
        return [g.op("Reshape", tensor, shape) for tensor in tensors]

    def transpose_keys(self, g: Graph, keys: str) -> str:
        return g.op("Transpose", keys, perm=[0, 1, 3, 2])

    def join_heads(self, g: Graph, x: str) -> str:
        windows = self._windows
        if not self._has_lone_head(g):
            if self.shifted:
                x = g.op("Reshape", x, [-1, self._heads, windows.area, self._width // self._heads])
            x = g.op("Transpose", x, perm=[0, 2, 1, 3])
        return g.op("Reshape", x, [-1, windows.count * windows.area, self._width])

    def _has_lone_head(self, g: Graph) -> bool:
        """TensorRT fuses no attention whose axis of heads has length 1, so the windows take that axis.

        A function's body serves blocks with any number of heads.
        """
        return self._heads == 1 and not isinstance(g, FunctionBody)
