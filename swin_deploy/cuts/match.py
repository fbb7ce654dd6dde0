"""Trying each dialect's rules on one recorded call, and keeping those that reproduce it.

A submodule's attributes only suggest what to try first.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor, nn

from swin_deploy.cuts.cut import GRID, Cut, Layout, PlainCut, as_map, grid_of, is_pair
from swin_deploy.cuts.structure import Found
from swin_deploy.sources.layouts import unfold_to_concat
from swin_deploy.values.measures import decibels
from swin_deploy.values.options import MAX_WINDOW
from swin_deploy.values.spec import Activation, Dialect, Size, Spec, Stage

# In dB of what the part adds. Rounding alone gives about 120, and no search goes on past the second figure.
_ACCEPTED, _EXACT = 80.0, 110.0
# The sum with the residual stream is rounded too, which a small update cannot be blamed for.
_STREAM_NOISE = 1e-13
_MASKS = (-100.0, -200.0, -1e4)
_LAYOUTS: tuple[Layout, ...] = get_args(Layout)


class Mismatch(Exception):
    """The message says why the part stays traced."""


@dataclass(frozen=True)
class Record:
    """One call. `again` repeats it, with whatever the submodule's parameters then hold."""

    module: nn.Module
    x: Tensor
    arguments: list[Any]
    result: Any
    again: Callable[[], Any]

    def score(self, cut: Cut) -> float:
        """The SQNR of our part on the first image."""
        grid, y = grid_of(self.x, cut.takes, self.module, self.arguments), _main(self.result)
        try:
            x = as_map(self.x[:1], cut.takes, grid)
            ours = PlainCut(cut).through(x)
        except (RuntimeError, IndexError, KeyError, TypeError):  # These rules do not even fit the tensors.
            return -math.inf
        if y.shape != _shape(len(self.x), ours.shape[1:], cut.gives):
            return -math.inf
        y = as_map(y[:1], cut.gives, cut.grid_after(grid))
        update, error, whole = (
            float(t.double().square().sum()) for t in (y - x if cut.kind == "block" else y, ours - y, y)
        )
        return decibels(max(update, whole * _STREAM_NOISE * 10 ** (_ACCEPTED / 10)), error)


def first_matches(name: str, path: str, found: Found, record: Record, every: bool) -> list[Cut]:
    """The rules that reproduce a call: the best, or `every` one, for other sizes to choose among."""
    if not found.weights:
        raise Mismatch("its tensors are not those of a V1 or V2 block")
    candidates = {"block": _blocks, "merge": _merges, "stem": _stems}[found.kind](
        _plain(name, path, found, record), record
    )
    if not (matches := still_matching(candidates, record, every)):
        raise Mismatch("no dialect's rules reproduce its output")
    return [_with_mask(cut, record) for cut in matches] if found.kind == "block" else matches


def still_matching(candidates: Iterable[Cut], record: Record, every: bool = True) -> list[Cut]:
    """The best first. Rules that come to the same windows at this size are run once."""
    scores: dict[Any, float] = {}
    matches = []
    for cut in candidates:
        if not (grid := grid_of(record.x, cut.takes, record.module, record.arguments)):
            continue
        windows = cut.windows(grid)
        order = windows.roll_first and windows.padded and windows.shifted
        key = (windows.window, windows.shift, order, cut.spec.dialect.stem, cut.takes, cut.gives, id(cut.weights))
        if key not in scores:
            scores[key] = record.score(cut)
        if scores[key] >= _ACCEPTED:
            matches.append((min(scores[key], _EXACT), cut))
        if scores[key] >= _EXACT and not every:
            break
    return [cut for _, cut in sorted(matches, key=lambda match: -match[0])][: None if every else 1]


def _plain(name: str, path: str, found: Found, record: Record) -> Cut:
    """The part with the commonest rules, and its way of being called."""
    x, y, weights = record.x, _main(record.result), found.weights
    eps = next(part.eps for part in record.module.modules() if isinstance(part, nn.LayerNorm))
    version: Literal[1, 2] = 1
    heads, hidden, channels, patch = 1, 0, 0, 1
    if found.kind == "block":
        version, width, hidden = (
            1 if "table" in weights else 2,
            len(weights["norm1.weight"]),
            len(weights["fc1.weight"]),
        )
        heads = weights["table"].shape[1] if version == 1 else len(weights["logit_scale"])
    elif found.kind == "merge":
        width = len(weights["reduction.weight"]) // 2
        version = 1 if len(weights["norm.weight"]) == 4 * width else 2
    else:
        (width, channels, patch, _), name = weights["proj.weight"].shape, "stem"
    takes: Layout = "tokens" if x.ndim == 3 else "map" if found.kind != "stem" and x.shape[-1] == width else "planes"
    if (
        x.ndim not in (3, 4)
        or x.dtype != torch.float32
        or not (grid := grid_of(x, takes, record.module, record.arguments))
    ):
        raise Mismatch("its input is not a float32 map of known rows and columns")
    stage, dialect = Stage(width, 2, heads, hidden, 1), Dialect("own", "pad", "pad-then-roll", "keep")
    spec = Spec(version, dialect, channels, patch, (stage,), 0, grid, eps=eps, outer_eps=eps)
    cut = Cut(name, path, found.kind, spec, {f"{name}.{key}": array for key, array in weights.items()}, grid, takes)
    cut = replace(cut, gives="tokens" if y.ndim == 3 else "map" if takes == "tokens" else takes)
    if isinstance(record.result, Tensor):
        return cut
    # No other tensor is computed. Whether one is missed shows when the whole model runs.
    rest: list[Any] = [None if torch.is_tensor(item) else item for item in record.result[1:]]
    return replace(
        cut,
        rest=tuple(
            GRID if is_pair(item) and math.prod(item) * len(y) * cut.width == y.numel() else item for item in rest
        ),
    )


def _stems(cut: Cut, record: Record) -> Iterator[Cut]:
    rules: tuple[Literal["pad", "drop"], ...] = ("drop", "pad")
    for rule, gives in itertools.product(rules, _LAYOUTS):
        yield replace(_ruled(cut, stem=rule), gives=gives)


def _merges(cut: Cut, record: Record) -> Iterator[Cut]:
    yield cut
    joined = 2 * cut.width  # OpenMMLab orders the four neighbours' channels in another way.
    yield replace(cut, weights={k: unfold_to_concat(a) if a.shape[-1] == joined else a for k, a in cut.weights.items()})


def _blocks(cut: Cut, record: Record) -> list[Cut]:
    """The arithmetic does not depend on the size, so it is settled here, with the geometry that fits best."""
    geometries = list(_geometries(cut, record.module))
    if not geometries:
        raise Mismatch(f"its window is unknown, or has a side above {MAX_WINDOW}")
    distinct = list({each.windows(cut.grid): each for each in reversed(geometries)}.values())[::-1]
    specs = list(_arithmetic(cut.spec, record.module))
    best = _best((replace(each, spec=replace(specs[0], dialect=each.spec.dialect)) for each in distinct), record)
    best = _best((replace(best, spec=replace(spec, dialect=best.spec.dialect)) for spec in specs), record)
    ordered = sorted(geometries, key=lambda each: each.windows(cut.grid) != best.windows(cut.grid))
    return [replace(each, spec=replace(best.spec, dialect=each.spec.dialect)) for each in ordered]


def _best(candidates: Iterable[Cut], record: Record) -> Cut:
    scored = []
    for cut in candidates:
        scored.append((record.score(cut), cut))
        if scored[-1][0] >= _EXACT:
            break
    return max(scored, key=lambda pair: pair[0])[1]


def _geometries(cut: Cut, module: nn.Module) -> Iterator[Cut]:
    table = cut.weights.get(f"{cut.name}.table")
    stated = _pairs(module, "window_size") + ([] if table is None else [((math.isqrt(len(table)) + 1) // 2,) * 2])
    for window in dict.fromkeys(stated):
        fits = table is None or len(table) == (2 * window[0] - 1) * (2 * window[1] - 1)
        if not fits or min(window) < 1 or max(window) > MAX_WINDOW:
            continue
        halves = itertools.product((0, window[0] // 2), (0, window[1] // 2))
        for shift in dict.fromkeys([*_pairs(module, "shift_size"), *halves]):
            if not all(0 <= offset < side for offset, side in zip(shift, window, strict=True)):
                continue
            stops: list[Any] = [None, "axis", "both"] if any(shift) else [None]
            for stop, order in itertools.product(stops, ("pad-then-roll", "roll-then-pad")[: 1 + any(shift)]):
                yield replace(_ruled(cut, ragged=order), window=window, shift=shift, stops=stop)


def _arithmetic(spec: Spec, module: nn.Module) -> Iterator[Spec]:
    numbers = [getattr(part, key, None) for part in module.modules() for key in ("scale", "scaling")]
    scales = [n for n in numbers if isinstance(n, float) and spec.version == 1]
    trained = [pair[0] for pair in _pairs(module, "pretrained_window_size")]
    options = (dict.fromkeys([*scales, None]), dict.fromkeys([*trained, 0]), get_args(Activation))
    for scale, pretrained, activation in itertools.product(*options):
        stages = (replace(spec.stages[0], pretrained_window=pretrained),)
        yield replace(spec, qk_scale=scale, stages=stages, activation=activation)


def _with_mask(cut: Cut, record: Record) -> Cut:
    """What a mask adds shows only in scores that are as large, so V2's scale is raised to its limit for one call."""
    scale = next((p for p in record.module.parameters() if p.ndim == 3), None)
    if scale is None or not cut.windows(cut.grid).shifted:
        return cut
    own, scale.data = scale.data, torch.full_like(scale.data, math.log(100))
    try:
        sharp = replace(record, result=record.again())
    finally:
        scale.data = own
    weights = cut.weights | {f"{cut.name}.logit_scale": np.full(scale.numel(), math.log(100), np.float32)}
    best = _best((replace(_ruled(cut, mask_value=value), weights=weights) for value in _MASKS), sharp)
    return replace(best, weights=cut.weights)


def _ruled(cut: Cut, **rules: Any) -> Cut:
    return replace(cut, spec=replace(cut.spec, dialect=replace(cut.spec.dialect, **rules)))


def _pairs(module: nn.Module, attribute: str) -> list[Size]:
    values = (getattr(part, attribute, None) for part in module.modules())
    pairs = (value if isinstance(value, (tuple, list)) else (value, value) for value in values)
    return [(int(pair[0]), int(pair[1])) for pair in pairs if is_pair(pair)]


def _main(result: Any) -> Tensor:
    y = result[0] if type(result) in (tuple, list) and result else result
    if not isinstance(y, Tensor):
        raise Mismatch("it does not return a tensor, alone or first in a tuple")
    return y


def _shape(rows: int, sides: torch.Size, layout: Layout) -> tuple[int, ...]:
    height, width, channels = sides
    return {
        "tokens": (rows, height * width, channels),
        "map": (rows, *sides),
        "planes": (rows, channels, height, width),
    }[layout]
