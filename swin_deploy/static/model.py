"""The static Swin: a value with no shape arithmetic left. Only the batch may vary."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field

import numpy as np

from swin_deploy.errors import InputError
from swin_deploy.static.geometry import UnrunnableSize, Windows, plan_windows, stem_grid
from swin_deploy.static.position import bicubic, position_bias
from swin_deploy.values.dialects import PADDING_RELATIVE
from swin_deploy.values.options import MAX_SIDE
from swin_deploy.values.sizes import SizeRange
from swin_deploy.values.spec import Arrays, Size, Spec, Stage, block_name

_FOLDED = (".table", ".cpb1.weight", ".cpb1.bias", ".cpb2.weight")


@dataclass(frozen=True)
class Block:
    name: str
    stage: Stage
    windows: Windows


@dataclass(frozen=True)
class StaticSwin:
    """Blocks by stage, and the checkpoint's weights with these changes.

    Each block has a `position_bias`. V1's attention scale is folded into the query weights, and V2's
    `logit_scale` is clamped and exponentiated. `position` is [tokens, channels]. A BatchNorm neck's weight is
    divided by its deviation. With a range of `sizes`, `size` is its OPT, the blocks' grids are not to be relied on,
    and `position` is still [channels, rows, columns].
    """

    spec: Spec
    size: Size
    stages: tuple[tuple[Block, ...], ...]
    weights: Arrays = field(repr=False)
    sizes: SizeRange | None = None


def pin(spec: Spec, weights: Arrays, size: Size) -> StaticSwin:
    """Resolve a model for one input size."""
    plans = checked_windows(spec, weights, size)
    folded = {name: array for name, array in weights.items() if not name.endswith(_FOLDED)}
    stages = tuple(
        tuple(Block(block_name(i, j), stage, plan[j % 2]) for j in range(stage.depth))
        for i, (stage, plan) in enumerate(zip(spec.stages, plans, strict=True))
    )
    for block in itertools.chain(*stages):
        folded |= folded_block(spec, weights, block)
    if spec.neck == "batch":
        folded["neck.weight"] = weights["neck.weight"] / np.sqrt(weights["neck.var"] + np.float32(spec.neck_eps))
    if "position" in weights:
        planes = bicubic(weights["position"], plans[0][0].grid)
        folded["position"] = np.ascontiguousarray(planes.reshape(len(planes), -1).T)
    return StaticSwin(spec, size, stages, folded)


def folded_block(spec: Spec, weights: Arrays, block: Block) -> Arrays:
    """The tensors of a block that `StaticSwin` adds or changes."""
    name, stage = block.name, block.stage
    folded = {f"{name}.position_bias": position_bias(spec, weights, name, stage, block.windows.window)}
    if spec.version == 2:
        limit = np.float32(math.log(100))
        return folded | {f"{name}.logit_scale": np.exp(np.minimum(weights[f"{name}.logit_scale"], limit))}
    for key in {f"{name}.qkv.weight", f"{name}.qkv.bias"} & weights.keys():
        folded[key] = weights[key].copy()
        folded[key][: stage.width] *= spec.query_scale(stage)
    return folded


def checked_windows(spec: Spec, weights: Arrays, size: Size) -> list[tuple[Windows, Windows]]:
    """Plan the windows, or explain why the source cannot run this size and what it can run."""
    try:
        return _plan(spec, weights, size)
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


def _plan(spec: Spec, weights: Arrays, size: Size) -> list[tuple[Windows, Windows]]:
    if "position" in weights and stem_grid(spec, size) != weights["position"].shape[1:]:
        rule = spec.dialect.position_resize
        if rule == "never" or (rule == "whole-patches" and any(side % spec.patch for side in size)):
            raise UnrunnableSize("its absolute position embedding does not fit")
    return plan_windows(spec, size)


def _nearest_size(spec: Spec, weights: Arrays, size: Size) -> Size | None:
    def runs(candidate: Size) -> bool:
        try:
            return bool(_plan(spec, weights, candidate))
        except UnrunnableSize:
            return False

    squares = [side for side in range(spec.patch, MAX_SIDE + 1, spec.patch) if runs((side, side))]
    heights, widths = ([*sorted(squares, key=lambda side: abs(side - own))[:4], own] for own in size)
    candidates = filter(runs, [*itertools.product(heights, widths), spec.size])
    return min(candidates, key=lambda candidate: math.dist(candidate, size), default=None)
