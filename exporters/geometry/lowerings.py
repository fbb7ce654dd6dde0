"""Two ways to write shift, padding and partition: slices and reshapes, or one constant gather."""

from __future__ import annotations

import numpy as np

from swin_deploy.exporters.builder import FunctionBody, Graph
from swin_deploy.making.swin.windows import Windows, merge_index, round_up
from swin_deploy.support.arrays import Size


class Slices:
    """The lowering that writes the roll as constant slices and a concat, and the partition as reshapes."""

    def partition(self, g: Graph, x: str, windows: Windows, width: int, owner: str) -> str:
        down, across = windows.counts
        height, side = windows.window
        if windows.shifted or windows.padded:
            x = g.op("Reshape", x, [-1, *windows.grid, width])
            if windows.roll_first:
                x = _pad(g, _roll(g, x, windows.grid, windows.shift), windows.grid, windows.padded_grid)
            else:
                x = _roll(g, _pad(g, x, windows.grid, windows.padded_grid), windows.padded_grid, windows.shift)
        x = _swap_middle(g, x, [-1, down, height, across, side * width])
        return g.op("Reshape", x, [-1, windows.count * windows.area, width])

    def restore(self, g: Graph, x: str, windows: Windows, width: int, owner: str) -> str:
        down, across = windows.counts
        height, side = windows.window
        x = _swap_middle(g, x, [-1, down, across, height, side * width])
        if windows.shifted or windows.padded:
            x = g.op("Reshape", x, [-1, *windows.padded_grid, width])
            back = (-windows.shift[0], -windows.shift[1])
            if windows.roll_first:
                x = _roll(g, _crop(g, x, windows), windows.grid, back)
            else:
                x = _crop(g, _roll(g, x, windows.padded_grid, back), windows)
        return g.op("Reshape", x, [-1, windows.grid[0] * windows.grid[1], width])

    def neighbours(self, g: Graph, x: str, grid: Size, width: int, owner: str) -> str:
        even = (round_up(grid[0], 2), round_up(grid[1], 2))
        if even != grid:
            x = _pad(g, g.op("Reshape", x, [-1, *grid, width]), grid, even)
        x = g.op("Reshape", x, [-1, even[0] // 2, 2, even[1], width])
        x = g.op("Transpose", x, perm=[0, 1, 3, 2, 4])
        return g.op("Reshape", x, [-1, even[0] * even[1] // 4, 4 * width])


class Gathers:
    """The lowering that writes all three as one gather. Padding is a zero token appended to the sequence."""

    def partition(self, g: Graph, x: str, windows: Windows, width: int, owner: str) -> str:
        if _in_order(g, windows):
            return x
        return _gather(g, x, f"{owner}.gather", windows.gather.ravel(), windows.padded)

    def restore(self, g: Graph, x: str, windows: Windows, width: int, owner: str) -> str:
        return x if _in_order(g, windows) else _gather(g, x, f"{owner}.scatter", windows.scatter, False)

    def neighbours(self, g: Graph, x: str, grid: Size, width: int, owner: str) -> str:
        index = merge_index(grid)
        x = _gather(g, x, f"{owner}.gather", index.ravel(), index.size != grid[0] * grid[1])
        return g.op("Reshape", x, [-1, len(index), 4 * width])


def _in_order(g: Graph, windows: Windows) -> bool:
    """Whether the gathers can be left out. A function's body serves many blocks, so it always keeps them."""
    idle = windows.counts[1] == 1 and not windows.padded and not windows.shifted
    return idle and not isinstance(g, FunctionBody)


def _gather(g: Graph, x: str, name: str, index: np.ndarray, padded: bool) -> str:
    if padded:
        x = g.op("Pad", x, [0, 0, 0, 0, 1, 0])
    return g.op("Gather", x, g.parameter(name, index), axis=1)


def _swap_middle(g: Graph, x: str, shape: list[int]) -> str:
    if 1 in shape[2:4]:
        return x
    return g.op("Transpose", g.op("Reshape", x, shape), perm=[0, 1, 3, 2, 4])


def _roll(g: Graph, x: str, grid: Size, shift: Size) -> str:
    """Move the map up and left by `shift`, wrapping around."""
    for axis, length, offset in zip((1, 2), grid, shift, strict=True):
        if cut := offset % length:
            parts = (g.op("Slice", x, [start], [end], [axis]) for start, end in ((cut, length), (0, cut)))
            x = g.op("Concat", *parts, axis=axis)
    return x


def _pad(g: Graph, x: str, grid: Size, padded: Size) -> str:
    if grid == padded:
        return x
    return g.op("Pad", x, [0, 0, 0, 0, 0, padded[0] - grid[0], padded[1] - grid[1], 0])


def _crop(g: Graph, x: str, windows: Windows) -> str:
    return g.op("Slice", x, [0, 0], list(windows.grid), [1, 2]) if windows.padded else x
