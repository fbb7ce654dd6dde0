"""What the layers ask of the geometry, and the answers that are constants for one input size.

Tokens are [batch, tokens, channels], and in windows [batch, windows * area, channels]. `windows.py` completes the
constant geometry in two ways, and `ranged.py` has the other source of it: a small subgraph of the input's shape.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

from swin_deploy.exporters.builder import Graph
from swin_deploy.static.geometry import Windows
from swin_deploy.static.model import Block, StaticSwin
from swin_deploy.values.spec import Array, Size


class Geometry(ABC):
    fixed = True

    @abstractmethod
    def partition(self, g: Graph, x: str, windows: Windows, width: int, owner: str) -> str:
        """Shift and pad the tokens, and put them in the order of the windows."""

    @abstractmethod
    def restore(self, g: Graph, x: str, windows: Windows, width: int, owner: str) -> str:
        """Undo `partition`."""

    @abstractmethod
    def neighbours(self, g: Graph, x: str, grid: Size, width: int, owner: str) -> str:
        """Join each 2x2 group of tokens, for a merge."""

    def stem(self, g: Graph, x: str, model: StaticSwin, embed: Callable[[str], str]) -> str:
        """Pad [batch, channels, height, width] as the stem's rule says, and embed it. This is a graph's first call."""
        grid = model.stages[0][0].windows.grid
        missing = [max(count * model.spec.patch - side, 0) for count, side in zip(grid, model.size, strict=True)]
        return embed(g.op("Pad", x, [0, 0, 0, 0, 0, 0, *missing]) if any(missing) else x)

    def flattened(self, g: Graph, x: str, block: Block) -> str:
        """From a block's map in [batch, channels, rows, columns] to [batch, channels, tokens]."""
        return g.op("Reshape", x, [-1, block.stage.width, math.prod(block.windows.grid)])

    def as_map(self, g: Graph, x: str, block: Block) -> str:
        """Undo `flattened`."""
        return g.op("Reshape", x, [-1, block.stage.width, *block.windows.grid])

    def position(self, g: Graph, embedding: Array) -> str:
        """The absolute position embedding, as [tokens, channels]."""
        return g.parameter("position", embedding)

    def pads(self, windows: Windows) -> bool:
        return windows.padded

    def pads_merge(self, grid: Size) -> bool:
        return bool(grid[0] % 2 or grid[1] % 2)

    def masks(self, g: Graph, block: Block) -> tuple[str, str]:
        """The distinct masks, and each window's kind."""
        masks, kinds = block.windows.masks
        return g.parameter(f"{block.name}.masks", masks), g.parameter(f"{block.name}.kinds", kinds)

    def masked(self, g: Graph, bias: str, block: Block) -> str:
        """The bias with each window's mask. ONNX Runtime expands the few masks at load, and TensorRT as it runs."""
        masks, kinds = self.masks(g, block)
        offsets = g.op("Add", g.op("Gather", g.op("Unsqueeze", masks, [1]), kinds), bias)
        return g.op("Reshape", offsets, [1, -1, block.windows.area, block.windows.area])

    def by_window(self, g: Graph, x: str, block: Block) -> str:
        """Tokens in windows, with [area, heads, depth] as the last axes."""
        return g.op("Reshape", x, [-1, block.windows.area, block.stage.heads, block.stage.width // block.stage.heads])

    def by_head(self, g: Graph, parts: list[str], block: Block) -> list[str]:
        """From `by_window` to a shape that ends in [area, depth], and that the offsets can be added in."""
        windows, heads = block.windows, block.stage.heads
        parts = [g.op("Transpose", part, perm=[0, 2, 1, 3]) for part in parts]
        # With windows folded into heads, one rank-4 constant serves any batch.
        shape = [-1, windows.count * heads, windows.area, block.stage.width // heads]
        return [g.op("Reshape", part, shape) for part in parts] if windows.shifted else parts

    def transposed(self, g: Graph, key: str) -> str:
        return g.op("Transpose", key, perm=[0, 1, 3, 2])

    def joined(self, g: Graph, x: str, block: Block) -> str:
        """From `by_head` back to tokens in windows."""
        windows, heads = block.windows, block.stage.heads
        if windows.shifted:
            x = g.op("Reshape", x, [-1, heads, windows.area, block.stage.width // heads])
        x = g.op("Transpose", x, perm=[0, 2, 1, 3])
        return g.op("Reshape", x, [-1, windows.count * windows.area, block.stage.width])
