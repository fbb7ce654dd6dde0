"""Finding, by trying a model, the step that its range of sizes needs, and how its own code pads an image to that.

A step is needed where the model fails between its multiples, or takes another branch there, as in "pad only if needed".
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from swin_deploy.bundle.preprocessing import Padding
from swin_deploy.bundle.sizes import SizeRange
from swin_deploy.errors import InputError
from swin_deploy.images.preprocess import normalise, padded
from swin_deploy.making.parts.finding.by_submodule import find_lookalikes
from swin_deploy.making.sources.code_lines import CodeLine
from swin_deploy.making.whole.eager.calls import name_of
from swin_deploy.making.whole.eager.forward import ForwardPass, SubmoduleCall, intercept
from swin_deploy.making.whole.eager.rewrites import Rewrites
from swin_deploy.making.whole.eager.watcher import Watcher
from swin_deploy.making.whole.trials.normalisation import first_convolved
from swin_deploy.support.arrays import Size

# Each branch that a size decided, and how. None means that the model failed.
Branches = frozenset[tuple[CodeLine, bool]] | None

# Sizes are tried near this side where the range allows, and never more than twice as far above its least.
_USUAL_SIDE = 256
_LARGEST_WINDOW = 64


def with_needed_step(forward: ForwardPass, may_refine: bool, unreplaced: Collection[str] = ()) -> ForwardPass:
    """With the smallest step at which the model acts alike. If there is none, the survey or the gate will say why.

    Unless `may_refine`, the range's own step is the only one that is tried. Branches do not count in a submodule that
    looks like one of ours, unless it is among the `unreplaced`.
    """
    assert forward.signature.sizes
    sizes = _needed_step(_Trials(forward, unreplaced), forward.signature.sizes, may_refine)
    return replace(forward, signature=replace(forward.signature, size=sizes.opt, sizes=sizes))


def _needed_step(trials: _Trials, sizes: SizeRange, may_refine: bool) -> SizeRange:
    step = sizes.multiple
    while stepped := sizes.with_step(step):
        if found := trials.acting_alike(stepped):
            return found if step == sizes.multiple or trials.needs(found) else sizes
        if not may_refine:
            break
        step = trials.step_after(step)
    return sizes


def own_padding(forward: ForwardPass, sizes: SizeRange, is_stated: bool) -> Padding | None:
    """The way to pad that gives the model's first convolution what the model's own padding gives it.

    A model that pads or resizes in another way is refused, unless the step `is_stated` by the user.
    """
    settings = forward.preprocessing
    missing = min(sizes.multiple - 1, 2)
    pixels = forward.pixels(0, tuple(side - missing for side in sizes.min))

    def convolved(image: Any) -> Any:
        return first_convolved(forward, normalise(np.stack([image] * forward.signature.batch.min), settings))

    own = convolved(pixels)
    if not missing or own is None:
        return None
    for way in get_args(Padding):
        ours = convolved(padded(pixels, sizes.min, replace(settings, padding=way)))
        if ours is not None and ours.shape == own.shape and np.allclose(ours, own, atol=1e-4):
            return way
    if ours is not None and ours.shape == own.shape and not is_stated:
        raise InputError(
            f"The model brings an image to a multiple of {sizes.multiple} in a way that our padding does not "
            f"reproduce, so other sizes would get other results. Give --size-multiple {sizes.multiple} to accept "
            "our padding, or export one --size."
        )
    return None


class _Trials:
    def __init__(self, forward: ForwardPass, unreplaced: Collection[str]) -> None:
        self._forward = forward
        self._pattern = forward.images()  # Only sizes matter here, so one batch is repeated to fill each.
        self._branches: dict[Size, Branches] = {}
        # The odd factor of each number that the model has divided a size by.
        self._odd_factors = {1}
        with forward.borrowed.lent() as module:
            self._lookalikes = [path for path in find_lookalikes(module) if path not in unreplaced]

    def step_after(self, step: int) -> int:
        """A model halves its maps and cuts them into windows, so a step is a power of two times an odd factor."""
        return min(odd * 2 ** (step // odd).bit_length() for odd in self._odd_factors)

    def acting_alike(self, sizes: SizeRange) -> SizeRange | None:
        """The range, or else its squares, if the model runs them all in the same way."""
        (top, left), (bottom, right) = _neighbours(sizes)
        if self._are_alike([(top, right), (bottom, left)], sizes):
            return sizes
        squares = sizes.with_step(sizes.multiple, square=True)
        if squares and self._branches_at((top, right)) is None and self._are_alike(_neighbours(squares), squares):
            return squares
        return None

    def needs(self, sizes: SizeRange) -> bool:
        """Whether the model acts otherwise beside each multiple. A branch at one special size calls for no step."""
        return all(
            any(self._branches_at((rows + gap, columns + gap)) != self._branches_at((rows, columns)) for gap in (1, -1))
            for rows, columns in _neighbours(sizes)
        )

    def _are_alike(self, neighbours: list[Size], sizes: SizeRange) -> bool:
        first = self._branches_at(neighbours[0])
        if first is None or self._branches_at(neighbours[1]) != first:
            return False
        return not first or all(self._branches_at(size) == first for size in self._roundest(sizes))

    def _roundest(self, sizes: SizeRange) -> Iterator[Size]:
        """The sizes that are likeliest to need no padding."""
        for odd in sorted(self._odd_factors):
            step = math.lcm(odd, sizes.multiple)
            ends = zip(sizes.min, sizes.max, strict=True)
            sides = [range(low + -low % step, min(high, low + 2 * _USUAL_SIDE) + 1, step) for low, high in ends]
            if all(sides):
                yield tuple(max(own, key=lambda side: side & -side) for own in sides)

    def _branches_at(self, size: Size) -> Branches:
        if size not in self._branches:
            self._branches[size] = self._try(size)
        return self._branches[size]

    def _try(self, size: Size) -> Branches:
        forward = self._forward
        pixel_values = self._pattern.take(range(size[0]), 2, mode="wrap").take(range(size[1]), 3, mode="wrap")
        try:
            with forward.borrowed.lent() as module, torch.no_grad(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                inputs = forward.inputs(pixel_values)
                watched = _Watched(module, forward, list(inputs), self._lookalikes, self._odd_factors)
                torch.jit._get_trace_graph(watched, tuple(inputs.values()))  # Only in a trace are sizes tensors.
        except Exception:
            try:
                forward.run(pixel_values)
            except InputError:
                return None
            return frozenset()  # The export's own trace will say what is wrong.
        branches = (each for each in watched.watcher.escapes if each.call == "__bool__" and not each.from_input)
        return frozenset((each.line, bool(each.value)) for each in branches)


def _neighbours(sizes: SizeRange) -> list[Size]:
    """Two sizes of the range that are one step apart on each axis that has a second length."""
    step = sizes.multiple
    usual = sizes.holding(tuple(min(side, _USUAL_SIDE) for side in sizes.opt))
    first = tuple(max(min(side, high - step), low) for side, low, high in zip(usual, sizes.min, sizes.max, strict=True))
    return [first, sizes.holding(tuple(side + step for side in first))]


class _Watched(nn.Module):
    """A lent module under a watcher, which skips the branches of submodules that our parts may replace."""

    def __init__(
        self, module: nn.Module, forward: ForwardPass, names: list[str], skipped: list[str], odd_factors: set[int]
    ) -> None:
        super().__init__()
        self.model = module
        self.watcher = Watcher(module)
        self._forward = forward
        self._names = names
        self._divisors = _Divisors(odd_factors)
        intercept(module, skipped, self._unwatched)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = dict(zip(self._names, tensors, strict=True))
        with Rewrites(), self._divisors, self.watcher.watching(inputs):
            return tuple(self._forward.call(self.model, inputs).values())

    def _unwatched(self, call: SubmoduleCall) -> Any:
        with self.watcher.paused():
            result = call.run()
            for tensor in result if isinstance(result, (tuple, list)) else [result]:
                if isinstance(tensor, Tensor) and tensor.ndim:
                    self.watcher.mark(tensor, self.watcher.marks(call.arguments))
        return result


class _Divisors(TorchFunctionMode):
    """Notes the odd factor of each whole number that a size is divided by."""

    def __init__(self, odd_factors: set[int]) -> None:
        super().__init__()
        self._odd_factors = odd_factors

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if name_of(func).strip("_") in ("mod", "remainder", "floordiv", "floor_divide") and args[1:]:
            size, divisor = args[:2]
            if isinstance(size, Tensor) and size.ndim == 0 and type(divisor) is int and divisor > 0:
                odd = divisor // (divisor & -divisor)
                if odd <= _LARGEST_WINDOW:
                    self._odd_factors.add(odd)
        return func(*args, **kwargs or {})
