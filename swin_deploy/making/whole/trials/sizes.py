"""The sizes at which a whole model is tried across a range, chosen from its submodules' grids."""

from __future__ import annotations

import math

from swin_deploy.bundle.sizes import SizeRange
from swin_deploy.making.parts.from_module.submodule import Submodule
from swin_deploy.making.swin.size_range import covering_sizes
from swin_deploy.support.arrays import Size


def trial_sizes(submodules: list[Submodule], sizes: SizeRange) -> tuple[Size, ...]:
    """Sizes that between them make every submodule pad, shift and merge in each way that it can."""
    strides = [max(round(sizes.opt[0] / submodule.grid[0]), 1) for submodule in submodules]

    def cases_at(size: Size) -> set[tuple[object, ...]]:
        cases: set[tuple[object, ...]] = {("odd image", axis, size[axis] % 2) for axis in (0, 1)}
        grid = size
        grid_at_opt = sizes.opt
        for submodule, stride in zip(submodules, strides, strict=True):
            if submodule.grid != grid_at_opt:  # Traced layers have resized the map since the last submodule.
                grid = (math.ceil(size[0] / stride), math.ceil(size[1] / stride))
            cases |= {(submodule.name, *case) for case in submodule.size_cases(grid)}
            grid = submodule.grid_after(grid)
            grid_at_opt = submodule.grid_after(submodule.grid)
        return cases

    windows = (max(submodule.parts[0].checked_windows(submodule.grid).window) for submodule in submodules)
    period = max((stride * (window + 1) for stride, window in zip(strides, windows, strict=True)), default=2)
    return covering_sizes(sizes, period, cases_at)
