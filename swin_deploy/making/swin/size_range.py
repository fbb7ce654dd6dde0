"""A Swin for a range of sizes: whether its source can run them all, and which of them the gate must try."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

from swin_deploy.bundle.sizes import SizeRange, size_text
from swin_deploy.errors import InputError
from swin_deploy.making.options import MAX_PIXELS, MAX_SIDE
from swin_deploy.making.swin.dialects import PADDING_RELATIVE
from swin_deploy.making.swin.spec import Spec
from swin_deploy.making.swin.windows import UnrunnableSize, windows_by_stage
from swin_deploy.support.arrays import Arrays, Size


def needed_multiple(spec: Spec) -> int:
    return spec.patch if spec.dialect.name.startswith("timm") and spec.built_for else 1


def stepped(sizes: SizeRange, multiple: int) -> SizeRange:
    if found := sizes.with_step(multiple):
        return found
    raise InputError(f"The range {sizes} has no two sizes in multiples of {multiple}. Widen it, or give one --size.")


def check_range(spec: Spec, weights: Arrays, sizes: SizeRange) -> None:
    """Refuse a range unless the source runs every size in it with the same windows."""
    dialect = spec.dialect
    refusal = f"The {spec.dialect.name} model cannot take the range {sizes}"
    if dialect.ragged == "error":
        raise InputError(
            f"{refusal}: it runs only maps of whole windows, so no range works. Export one bundle for each size; "
            f"--dialect {PADDING_RELATIVE[dialect.name]} pads instead, which changes the outputs."
        )
    if sizes.multiple % needed_multiple(spec):
        raise InputError(
            f"{refusal}: with strict_img_size=False it runs only whole patches. "
            f"Give a --size-multiple that {spec.patch} divides, or none."
        )
    if "position" in weights and dialect.position_resize != "always":
        raise InputError(
            f"{refusal}: its absolute position embedding does not follow every size, so no range works. "
            "Export one bundle for each size."
        )
    if not (cause := _obstacle(spec, sizes)):
        return
    if any(math.isqrt(len(table)) ** 2 != len(table) for name, table in weights.items() if name.endswith(".table")):
        raise InputError(
            f"{refusal}: {cause}. It was trained with an oblong window, so keep that side at its trained length."
        )
    for side in range(min(sizes.min) + 1, MAX_SIDE):
        low = (max(sizes.min[0], side), max(sizes.min[1], side))
        opt, high = ((max(size[0], low[0]), max(size[1], low[1])) for size in (sizes.opt, sizes.max))
        high = (2 * side, 2 * side) if high == low else high
        # The corners must also agree with larger sizes, or this would name a range of one shrunken window.
        if math.prod(high) <= MAX_PIXELS and not _obstacle(spec, SizeRange(low, opt, (MAX_SIDE, MAX_SIDE))):
            raise InputError(f"{refusal}: {cause}. Use --size {SizeRange(low, opt, high)}.")
    raise InputError(f"{refusal}: {cause}. Check --built-for and --window.")


def _obstacle(spec: Spec, sizes: SizeRange) -> str | None:
    """A window never shrinks as its map grows, so the corners speak for the whole range."""
    windows = {}
    for size in sizes.corners:
        try:
            windows[size] = [even.window for even, _ in windows_by_stage(spec, size)]
        except UnrunnableSize as reason:
            return f"at {size_text(size)}, {reason}"
    for size, own in windows.items():
        for stage, (window, usual) in enumerate(zip(own, windows[sizes.max], strict=True), 1):
            if window != usual:
                return f"at {size_text(size)}, stage {stage}'s window shrinks to {size_text(window)}"
    return None


def trial_sizes(spec: Spec, sizes: SizeRange) -> tuple[Size, ...]:
    """`covering_sizes` for a checkpoint."""
    period = spec.patch * 2 ** (len(spec.stages) - 1) * (max(stage.window for stage in spec.stages) + 1)
    return covering_sizes(sizes, period, lambda size: _cases(spec, size))


def covering_sizes(
    sizes: SizeRange, period: int, cases_at: Callable[[Size], set[tuple[object, ...]]]
) -> tuple[Size, ...]:
    """The corners, OPT, and small sizes that between them pad, shift and merge in every way that the range can.

    `cases_at` names the ways that one size takes. Every way occurs within `period` pixels of the smallest size.
    """
    step = sizes.multiple
    ends = zip(sizes.min, sizes.max, strict=True)
    rows, columns = (range(low, min(low + max(period, step), high) + 1, step) for low, high in ends)
    # Each axis is decided by itself, but for the rules that stop both shifts, so three lines of sizes are enough.
    lines = (
        itertools.product(rows, columns[:1]),
        itertools.product(rows[:1], columns),
        zip(rows, columns, strict=False),
    )
    cases = {size: cases_at(size) for size in itertools.chain(*lines) if size in sizes}
    chosen = list(dict.fromkeys([*sizes.corners, sizes.opt]))
    seen = set().union(*map(cases_at, chosen))
    while True:
        best = max(cases, key=lambda size: (len(cases[size] - seen), -math.prod(size)))
        if cases[best] <= seen:
            return tuple(sorted(chosen, key=lambda size: (math.prod(size), size)))
        chosen.append(best)
        seen |= cases[best]


def _cases(spec: Spec, size: Size) -> set[tuple[object, ...]]:
    cases: set[tuple[object, ...]] = {("whole patches", *(side % spec.patch == 0 for side in size))}
    for stage, (_, odd) in enumerate(windows_by_stage(spec, size)):
        cases.add(("shift", stage, odd.shift))
        for axis in (0, 1):
            cases.add(("padded", stage, axis, odd.padded_grid[axis] != odd.grid[axis]))
            cases.add(("odd", stage, axis, odd.grid[axis] % 2))
    return cases
