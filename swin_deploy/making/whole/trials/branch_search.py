"""Finding the sizes and batches at which a replaced submodule's Python takes a path that no run has taken yet.

It is not traced, so no guard sees its branches. Our parts are compared with it on each of its paths instead.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from swin_deploy.bundle.signature import Signature
from swin_deploy.making.parts.from_module.sites import Site, grid_of, is_pair
from swin_deploy.making.whole.eager.forward import SubmoduleCall
from swin_deploy.making.whole.trials.followed_sizes import Decision, SizeFollower
from swin_deploy.support.arrays import Array, Size


@dataclass(frozen=True)
class _Path:
    """What one call decided, with the size of the image and the submodule's own grid."""

    size: Size
    grid: Size
    decisions: list[Decision]


class BranchSearch:
    """The paths that each submodule has taken so far."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._paths: dict[str, list[_Path]] = defaultdict(list)

    def observe(self, call: SubmoduleCall, x: Tensor, site: Site, image_shape: tuple[int, ...]) -> None:
        """Make the call again, with its sizes followed. The caller puts the submodule's state back."""
        follower = SizeFollower()
        plain_grid = tuple(grid_of(x, site.takes, call.module, call.arguments))
        grid = tuple(follower.number(side, operator.itemgetter(1 + axis)) for axis, side in enumerate(plain_grid))
        batch = follower.number(image_shape[0], operator.itemgetter(0)) * len(x) // image_shape[0]
        shapes = {
            "tokens": (batch, grid[0] * grid[1], x.shape[-1]),
            "map": (batch, *grid, x.shape[-1]),
            "planes": (batch, x.shape[1], *grid),
        }
        own_input = x.clone()
        follower.follow(own_input, shapes[site.takes])
        if (getattr(call.module, "H", None), getattr(call.module, "W", None)) == plain_grid:
            call.module.H, call.module.W = grid
        arguments = _with_grid(call.arguments, plain_grid, grid)
        keywords = dict(zip(call.kwargs, arguments[len(call.args) :], strict=True))
        followed = replace(call, args=tuple(arguments[: len(call.args)]), kwargs=keywords)
        with suppress(Exception):  # Code that insists on plain numbers has shown its decisions up to there.
            follower.run(call.module, lambda: followed.run_with(x, own_input))
        self._paths[call.name].append(_Path(image_shape[2:], plain_grid, follower.decisions))

    def decides_in_own_code(self, name: str) -> bool:
        return any(not each.line.in_library for path in self._paths[name] for each in path.decisions)

    def untried(self, name: str) -> tuple[int, Size] | None:
        """A small batch and image size at which the submodule would take a new path."""
        paths = self._paths[name]
        if not paths or not all(path.decisions for path in paths):
            return None
        batch = self._signature.batch
        batches = np.arange(batch.min, batch.max + 1)
        (heights, rows), (widths, columns) = (self._sides(paths, axis) for axis in (0, 1))
        cases = np.ix_(*(values.astype(float) for values in (batches, rows, columns)))
        is_new = np.ones((1, 1, 1), bool)
        if self._signature.sizes and self._signature.sizes.square and len(rows) == len(columns):
            is_new = np.eye(len(rows), dtype=bool)[None]
        with np.errstate(all="ignore"):
            for path in paths:
                same = (each.formula(cases) == each.outcome for each in path.decisions)
                is_new = is_new & ~functools.reduce(np.logical_and, same)
        if not is_new.any():
            return None
        place = np.unravel_index(is_new.argmax(), is_new.shape)
        size = (int(heights[place[1]]), int(widths[place[2]]))
        return int(batches[place[0]]), self._signature.sizes.holding(size) if self._signature.sizes else paths[0].size

    def _sides(self, paths: list[_Path], axis: int) -> tuple[Array, Array]:
        """An image's side for each length that this axis of the grid takes, and those lengths.

        Between the sizes that have been run they are estimates, which each further run improves.
        """
        sizes = self._signature.sizes
        if not sizes:
            return np.array([paths[0].size[axis]]), np.array([paths[0].grid[axis]])
        seen = sorted({path.size[axis]: path.grid[axis] for path in paths}.items())
        sides = np.arange(sizes.min[axis], sizes.max[axis] + 1, sizes.multiple)
        estimates = np.rint(np.interp(sides, [side for side, _ in seen], [length for _, length in seen]))
        lengths = np.unique(estimates)
        groups = (sides[estimates == length] for length in lengths)
        return np.array([group[len(group) // 2] for group in groups]), lengths


def _with_grid(arguments: list[Any], plain: Size, followed: Size) -> list[Any]:
    """The arguments, with the followed grid wherever they state it as a pair or as two numbers in a row."""
    arguments = [type(each)(followed) if _is_grid(each, plain) else each for each in arguments]
    for place in range(len(arguments) - 1):
        if _is_grid(arguments[place : place + 2], plain):
            arguments[place : place + 2] = followed
    return arguments


def _is_grid(value: Any, grid: Size) -> bool:
    return is_pair(value) and tuple(value) == grid and not hasattr(value, "_fields")
