"""Whether a checkpoint's own code can run an input size, and which size it can run instead."""

from __future__ import annotations

import itertools
import math

from swin_deploy.errors import InputError
from swin_deploy.making.options import MAX_SIDE
from swin_deploy.making.swin.dialects import PADDING_RELATIVE
from swin_deploy.making.swin.spec import Spec
from swin_deploy.making.swin.windows import UnrunnableSize, Windows, stem_grid, windows_by_stage
from swin_deploy.support.arrays import Arrays, Size


def checked_windows(spec: Spec, weights: Arrays, size: Size) -> list[tuple[Windows, Windows]]:
    """Work out the windows, or explain why the source cannot run this size and what it can run."""
    try:
        return _windows_at(spec, weights, size)
    except UnrunnableSize as reason:
        remedies = []
        if nearest := _nearest_size(spec, weights, size):
            remedies.append(f"Use --size {nearest[0]}x{nearest[1]}, the nearest that it can")
        if (relative := PADDING_RELATIVE.get(spec.dialect.name)) and reason.for_padding:
            remedies.append(f"--dialect {relative} pads instead, which changes the outputs")
        raise InputError(
            f"The {spec.dialect.name} model cannot run at {size[0]}x{size[1]}: {reason}. "
            f"{'; '.join(remedies) or 'Check --built-for and --window'}."
        ) from None


def _windows_at(spec: Spec, weights: Arrays, size: Size) -> list[tuple[Windows, Windows]]:
    if "position" in weights and stem_grid(spec, size) != weights["position"].shape[1:]:
        rule = spec.dialect.position_resize
        if rule == "never" or (rule == "whole-patches" and any(side % spec.patch for side in size)):
            raise UnrunnableSize("its absolute position embedding does not fit")
    return windows_by_stage(spec, size)


def _nearest_size(spec: Spec, weights: Arrays, size: Size) -> Size | None:
    def runs(candidate: Size) -> bool:
        try:
            return bool(_windows_at(spec, weights, candidate))
        except UnrunnableSize:
            return False

    squares = [side for side in range(spec.patch, MAX_SIDE + 1, spec.patch) if runs((side, side))]
    heights, widths = ([*sorted(squares, key=lambda side: abs(side - own))[:4], own] for own in size)
    candidates = filter(runs, [*itertools.product(heights, widths), spec.size])
    return min(candidates, key=lambda candidate: math.dist(candidate, size), default=None)
