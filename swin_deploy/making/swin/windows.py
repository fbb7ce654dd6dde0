"""Which tokens share a window: each dialect's rules, resolved to constants for one input size."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from swin_deploy.making.swin.rules import PatchRule, WindowRules
from swin_deploy.making.swin.spec import Spec
from swin_deploy.support.arrays import Array, Size


class UnrunnableSize(Exception):
    """The source library itself fails at this size. `for_padding` means that it would run if it padded its maps."""

    def __init__(self, reason: str, for_padding: bool = False) -> None:
        super().__init__(reason)
        self.for_padding = for_padding


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class Windows:
    """The partition of one block's map. In an index, the token count stands for padding."""

    grid: Size
    window: Size
    shift: Size
    roll_first: bool
    mask_value: float

    @classmethod
    def of(cls, grid: Size, rules: WindowRules) -> Windows:
        return cls(grid, rules.window, rules.shift_on(grid), rules.roll_first, rules.mask_value)

    @property
    def rules(self) -> WindowRules:
        """Rules that give this window and shift on any map."""
        return WindowRules(self.window, self.shift, self.roll_first, self.mask_value)

    @property
    def padded_grid(self) -> Size:
        return round_up(self.grid[0], self.window[0]), round_up(self.grid[1], self.window[1])

    @property
    def counts(self) -> Size:
        """Windows down and across."""
        return self.padded_grid[0] // self.window[0], self.padded_grid[1] // self.window[1]

    @property
    def count(self) -> int:
        return self.counts[0] * self.counts[1]

    @property
    def area(self) -> int:
        return self.window[0] * self.window[1]

    @property
    def padded(self) -> bool:
        return self.padded_grid != self.grid

    @property
    def shifted(self) -> bool:
        return any(self.shift)

    def _partition(self, values: Array) -> Array:
        down, across = self.counts
        height, width = self.window
        return values.reshape(down, height, across, width).swapaxes(1, 2).reshape(self.count, self.area)

    def _sources(self, axis: int) -> Array:
        """For each row or column of the rolled, padded map, the one of the real map that it shows."""
        real = self.grid[axis]
        slots = np.arange(self.padded_grid[axis])
        if self.roll_first:
            return np.where(slots < real, (slots + self.shift[axis]) % real, real)
        return (slots + self.shift[axis]) % len(slots)

    @cached_property
    def gather(self) -> Array:
        """[windows, area]: the token in each slot."""
        height, width = self.grid
        rows = self._sources(0)[:, None]
        columns = self._sources(1)[None, :]
        tokens = np.where((rows < height) & (columns < width), rows * width + columns, height * width)
        return self._partition(tokens).astype(np.int32)

    @cached_property
    def scatter(self) -> Array:
        """[tokens]: the slot of each token."""
        return np.argsort(self.gather, axis=None)[: self.grid[0] * self.grid[1]].astype(np.int32)

    @cached_property
    def masks(self) -> tuple[Array, Array]:
        """The distinct masks [kinds, area, area], and the kind of each window.

        Only windows on the last row or column straddle a seam, so there are at most four kinds however
        large the map is. Kind 0 is all zeros.
        """
        rows, columns = (
            np.arange(side) >= side - shift for side, shift in zip(self.padded_grid, self.shift, strict=True)
        )
        regions = self._partition(2 * rows[:, None] + columns[None, :])
        distinct, kinds = np.unique(np.vstack([0 * regions[:1], regions]), axis=0, return_inverse=True)
        masks = np.where(distinct[:, :, None] != distinct[:, None, :], np.float32(self.mask_value), np.float32(0))
        return masks, kinds.ravel()[1:].astype(np.int32)


def merge_index(grid: Size) -> Array:
    """[tokens after, 4]: the tokens that a merge joins, at offsets (0,0), (1,0), (0,1) and (1,1)."""
    height, width = grid
    tokens = np.full((round_up(height, 2), round_up(width, 2)), height * width, np.int32)
    tokens[:height, :width] = np.arange(height * width).reshape(grid)
    return np.stack([tokens[dy::2, dx::2].ravel() for dx in (0, 1) for dy in (0, 1)], axis=1)


def merged_grid(grid: Size) -> Size:
    return (grid[0] + 1) // 2, (grid[1] + 1) // 2


def patch_grid(size: Size, patch: int, rule: PatchRule) -> Size:
    """Patches down and across."""
    height, width = size
    if rule == "pad":
        return (height + patch - 1) // patch, (width + patch - 1) // patch
    if rule == "overpad" and (height % patch or width % patch):
        return height // patch + 1, width // patch + 1
    return height // patch, width // patch


def stem_grid(spec: Spec, size: Size) -> Size:
    return patch_grid(size, spec.patch, spec.dialect.stem)


def windows_by_stage(spec: Spec, size: Size) -> list[tuple[Windows, Windows]]:
    """For each stage, the partitions of its even and its odd blocks."""
    dialect = spec.dialect
    grid = stem_grid(spec, size)
    if not min(grid):
        raise UnrunnableSize(f"the image is smaller than one {spec.patch}x{spec.patch} patch")
    stages = []
    for i, stage in enumerate(spec.stages):
        window, shift = _window_and_shift(spec, i, grid)
        even, odd = (
            Windows(grid, window, offset, dialect.ragged == "roll-then-pad", dialect.mask_value)
            for offset in ((0, 0), shift)
        )
        if dialect.ragged == "error":
            if even.padded:
                raise UnrunnableSize(f"stage {i + 1}'s {grid[0]}x{grid[1]} map is not whole windows", for_padding=True)
            if stage is not spec.stages[-1] and (grid[0] % 2 or grid[1] % 2):
                raise UnrunnableSize(
                    f"stage {i + 1}'s {grid[0]}x{grid[1]} map is odd and cannot be merged", for_padding=True
                )
        stages.append((even, odd))
        grid = merged_grid(grid)
    return stages


def _window_and_shift(spec: Spec, stage: int, grid: Size) -> tuple[Size, Size]:
    side = spec.stages[stage].window
    rule = spec.dialect.small_map
    height, width = grid
    if spec.built_for and rule.startswith("shrink"):
        height, width = (-(-(length // spec.patch) // 2**stage) for length in spec.built_for)
        if rule == "shrink-by-height":
            height = width = spec.built_for[0] // spec.patch // 2**stage
        if not min(height, width):
            raise UnrunnableSize(f"it was built for too small an image to reach stage {stage + 1}")
    if rule == "keep" or min(height, width) > side:
        return (side, side), (side // 2, side // 2)
    per_axis = (side // 2 if height > side else 0, side // 2 if width > side else 0)
    if rule == "shrink-axis":
        return (min(height, side), min(width, side)), per_axis
    if rule == "unshift-axis":
        return (side, side), per_axis
    if rule == "unshift-both" and min(height, width) < side:
        raise UnrunnableSize(
            f"stage {stage + 1}'s {height}x{width} map is smaller than its window of {side}", for_padding=True
        )
    return (min(height, width),) * 2, (0, 0)
