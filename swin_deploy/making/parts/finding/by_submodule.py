"""Finding the submodules that our parts reproduce. No class name is trusted, and attributes only suggest rules."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from swin_deploy.making.parts.from_module.sites import GRID, Layout, Site, grid_of, is_pair
from swin_deploy.making.parts.from_module.submodule import ACCEPTED_DB, EXACT_DB, Mismatch, Record, Stress, Submodule
from swin_deploy.making.parts.kinds import submodule_kinds

# A stress magnifies rounding too. A clamp or another activation leaves far less than this.
_ACCEPTED_UNDER_STRESS_DB = 55.0
_LARGE_INPUT = Stress("large inputs", input_factor=1000.0)
_FLAT_INPUT = Stress("a flat input", input_factor=0.0)


@dataclass(frozen=True)
class Call:
    """One call of a submodule, as it happened. `x` is its first tensor, and `repeat` calls it with another there."""

    path: str
    module: nn.Module
    x: Tensor
    arguments: list[Any]
    result: Any
    repeat: Callable[[Tensor], Any]
    is_first: bool

    def record(self, site: Site) -> Record:
        grid = grid_of(self.x, site.takes, self.module, self.arguments)
        if not grid or self.x.dtype != torch.float32:
            raise Mismatch("its input is not a float32 map of known rows and columns")
        y = _main(self.result)
        return Record(self.module, site, grid, self.x, y, lambda x: _main(self.repeat(x)), self.is_first)


@dataclass(frozen=True)
class Match:
    """A site, and every set of rules that has reproduced its calls so far, with the best first."""

    site: Site
    candidates: list[Submodule]


def find_lookalikes(module: nn.Module) -> dict[str, type[Submodule]]:
    """The submodules whose tensors are shaped like one of our kinds, by path.

    For each kind these are the smallest such submodules. One that lies inside one of another kind is left to that.
    """
    found: dict[str, type[Submodule]] = {}
    for kind in submodule_kinds():
        smallest: list[str] = []
        for path, inner in reversed(list(module.named_modules())):
            if not any(_contains(path, other) for other in smallest) and _looks_like(kind, inner):
                smallest.append(path)
        found |= dict.fromkeys(smallest, kind)
    return {path: kind for path, kind in found.items() if not any(_contains(other, path) for other in found)}


def first_match(kind: type[Submodule], name: str, call: Call, every: bool) -> Match:
    """The rules that reproduce a call: the best, or `every` one, for calls at other sizes to choose among."""
    plain = kind.from_module(name, call.module)
    assert plain is not None
    for site in _possible_sites(plain, call):
        record = call.record(site)
        if parts := _reproducing(replace(plain, grid=record.grid).candidates(record), record, every):
            _check_under_stress(parts[0], record)
            return Match(site, parts)
    raise Mismatch("no dialect's rules reproduce its output")


def narrowed(match: Match, call: Call) -> Match:
    """The rules of a match that also reproduce a call at another size or batch."""
    if not (parts := _reproducing(match.candidates, call.record(match.site), every=True)):
        raise Mismatch("no one set of rules reproduces it at every size of the range")
    return Match(match.site, parts)


def _contains(outer: str, inner: str) -> bool:
    return outer != inner and (not outer or inner.startswith(f"{outer}."))


def _looks_like(kind: type[Submodule], module: nn.Module) -> bool:
    try:
        return kind.from_module("", module) is not None
    except Mismatch:
        return True


def _possible_sites(candidate: Submodule, call: Call) -> Iterator[Site]:
    """Each pair of layouts that the tensors' ranks and widths allow."""
    y = _main(call.result)
    width_in, width_out = candidate.widths
    rest = None
    if not isinstance(call.result, Tensor):
        rest = tuple(_further_result(item, y.numel() // (len(y) * width_out)) for item in call.result[1:])
    for takes, gives in itertools.product(_layouts(call.x, width_in), _layouts(y, width_out)):
        yield Site(call.path, takes, gives, rest)


def _further_result(item: Any, tokens: int) -> Any:
    """We compute no second tensor. The survey later checks that the model does not miss it."""
    if torch.is_tensor(item):
        return None
    return GRID if is_pair(item) and math.prod(item) == tokens else item


def _layouts(x: Tensor, width: int) -> list[Layout]:
    channel_axes: dict[int, dict[Layout, int]] = {3: {"tokens": 2}, 4: {"map": 3, "planes": 1}}
    return [layout for layout, axis in channel_axes.get(x.ndim, {}).items() if x.shape[axis] == width]


def _reproducing(candidates: Iterable[Submodule], record: Record, every: bool) -> list[Submodule]:
    """The best first."""
    scores: dict[Hashable, float] = {}
    accepted = []
    for candidate in candidates:
        behaviour = candidate.behaviour_on(record.grid)
        if behaviour not in scores:
            scores[behaviour] = min(record.score(candidate), EXACT_DB)
        if scores[behaviour] >= ACCEPTED_DB:
            accepted.append(candidate)
        if scores[behaviour] == EXACT_DB and not every:
            break
    accepted.sort(key=lambda candidate: -scores[candidate.behaviour_on(record.grid)])
    return accepted if every else accepted[:1]


def _check_under_stress(candidate: Submodule, record: Record) -> None:
    for stress in (_LARGE_INPUT, _FLAT_INPUT, *candidate.stresses(record.module)):
        stressed, changed = record.under(stress, candidate)
        if stressed.score(changed) < _ACCEPTED_UNDER_STRESS_DB:
            raise Mismatch(f"it differs from ours on {stress.description}, as a clamp or another function would")


def _main(result: Any) -> Tensor:
    y = result[0] if type(result) in (tuple, list) and result else result
    if not isinstance(y, Tensor):
        raise Mismatch("it does not return a tensor, alone or first in a tuple")
    return y
