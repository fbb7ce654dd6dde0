"""The sizes at which a whole model is tried across a range, chosen from the grids that its parts were seen to have."""

from __future__ import annotations

import math

from swin_deploy.bundle.sizes import SizeRange
from swin_deploy.making.parts.from_module.submodule import Submodule
from swin_deploy.making.swin.size_range import covering_sizes
from swin_deploy.support.arrays import Size


def trial_sizes(parts: list[Submodule], sizes: SizeRange) -> tuple[Size, ...]:
    """Sizes that between them make every part pad, shift and merge in each way that it can."""
    strides = [max(round(sizes.opt[0] / part.grid[0]), 1) for part in parts]

    def cases_at(size: Size) -> set[tuple[object, ...]]:
        cases: set[tuple[object, ...]] = {("odd image", axis, size[axis] % 2) for axis in (0, 1)}
        grid = size
        grid_at_opt = sizes.opt
        for part, stride in zip(parts, strides, strict=True):
            if part.grid != grid_at_opt:  # Traced layers have resized the map since the last part.
                grid = (math.ceil(size[0] / stride), math.ceil(size[1] / stride))
            cases |= {(part.name, *case) for case in part.size_cases(grid)}
            grid = part.grid_after(grid)
            grid_at_opt = part.grid_after(part.grid)
        return cases

    windows = (max(part.parts[0].checked_windows(part.grid).window) for part in parts)
    period = max((stride * (window + 1) for stride, window in zip(strides, windows, strict=True)), default=2)
    return covering_sizes(sizes, period, cases_at)
