"""Finding where a model's map lies on its input, by changing lines of the input and seeing where the map changes."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from swin_deploy.bundle.decoding import Cover
from swin_deploy.bundle.sizes import size_text
from swin_deploy.errors import InputError
from swin_deploy.making.parts.from_module.sites import first_tensor
from swin_deploy.making.whole.eager.forward import ForwardPass, intercept
from swin_deploy.support.arrays import Array, Size
from swin_deploy.tasks.base import as_planes

# Where the changed lines are, as shares of a side. A map may lack the rest.
_PLACES = (0.22, 0.33, 0.41, 0.5, 0.61, 0.69, 0.78)
_STRIDES = (1 / 8, 1 / 4, 1 / 3, 1 / 2, 1, 2, 3, 4, 8, 16, 32)
# A step of size that changes the rounding at none of the usual strides.
_GROWTH = 64
# A map whose size follows the input's is taken to span it, unless another place fits this many times as well.
_CLEARLY_BETTER = 3


@dataclass(frozen=True)
class _Responses:
    """Along one axis: the middles of the changed lines in pixels, and of the map's changes in cells."""

    side: int
    cells: int
    lines: Array
    changes: Array

    def misses(self, stride: float, origin: float) -> Array:
        return self.lines - (origin + stride * self.changes)


def cover_of(forward: ForwardPass, name: str, cells: dict[Size, Size], blocks: Collection[str] = ()) -> Cover | None:
    """None if the map spans the input, as one at a stride does whichever way it rounds.

    `cells` has the map's size for each size that has been run, with the usual one first. `blocks` are the paths of
    submodules that keep the shape of their input.
    """
    if all(own == size for size, own in cells.items()):
        return None
    probe = _Probe(forward, name, blocks)
    uneven, strides = probe.uneven_among(cells)
    sizes = list(dict.fromkeys((*uneven[:2], forward.signature.size)))

    def cover(stride: float, origin: tuple[int, int]) -> Cover:
        ends = [side - origin[i] - own[i] * stride for size, own in cells.items() for i, side in enumerate(size)]
        return Cover(stride, origin, math.ceil(max(0, *origin, *ends)))

    if len(strides) == 1 and not uneven and np.array_equal(np.multiply(cells[sizes[0]], strides[0]), sizes[0]):
        return None  # There is nowhere else for it to lie.
    if uneven and len(strides) == 1:
        exact = probe.origin_of_padding(sizes[0], strides[0])
        if exact == (0, 0) or (exact and len(cells) == 1):  # In a range, any other origin moves with the size.
            return cover(strides[0], exact)
    responses = [probe.responses(size) for size in sizes]
    found = None
    if all(len(axis.lines) > 2 for axes in responses for axis in axes):
        spanning = _error([axis.misses(axis.side / axis.cells, 0) for axes in responses for axis in axes])
        error, stride, origin = min(
            (_error_at(responses, stride, origin), stride, origin)
            for stride in strides
            for origin in _origins(sizes[0], cells[sizes[0]], stride)
        )
        if spanning <= (error if uneven else max(_CLEARLY_BETTER * error, stride)):
            return None
        scatter = _error([_off_the_line(axis) for axes in responses for axis in axes])
        if error <= 2 * scatter + stride / 2:
            found = cover(stride, origin)
    if uneven and not found:
        raise InputError(
            f"The model's {name} is {size_text(cells[sizes[0]])} for an input of {size_text(sizes[0])}, and trial "
            "images do not show which part of the input it covers. Crop or pad it to the input's size in your module."
        )
    return found


@dataclass(frozen=True)
class _Probe:
    forward: ForwardPass
    name: str
    blocks: Collection[str]

    def uneven_among(self, cells: dict[Size, Size]) -> tuple[list[Size], Sequence[float]]:
        """The sizes whose maps are a cell or more from the size that their stride gives, and the possible strides."""
        size, own = next(iter(cells.items()))
        strides: Sequence[float] = _STRIDES
        try:
            larger = self._cells(tuple(side + _GROWTH for side in size))
        except InputError:  # It runs at no other size.
            candidates = [np.array(stride) for stride in _STRIDES]
        else:
            growth = np.subtract(larger, own)
            if growth.min() <= 0:  # Its map has one size.
                return [], strides
            candidates = [_GROWTH / growth]
            strides = [stride for stride in strides if np.allclose(stride, candidates[0])] or strides
        uneven = [
            size
            for size, own in cells.items()
            if not any((np.abs(np.divide(size, stride) - own) < 1).all() for stride in candidates)
        ]
        return uneven, strides

    def origin_of_padding(self, size: Size, stride: float) -> tuple[int, int] | None:
        """A model that pads or crops its input gives the same map for an input that we have padded or cropped so."""
        batch = self.forward.images(size)
        plain = self._map(batch)
        errors = {}
        for origin in _origins(size, plain.shape[1:], stride):
            fitted = batch
            for axis, start, cells in zip((2, 3), origin, plain.shape[1:], strict=True):
                fitted = fitted.take(range(start, start + round(cells * stride)), axis, mode="clip")
            with suppress(InputError, ValueError):  # A model that trims its input may have nothing left.
                if (other := self._map(fitted)).shape == plain.shape:
                    errors[origin] = (
                        np.median(np.abs(other - plain)) if plain.dtype.kind == "f" else np.mean(other != plain)
                    )
        ranked = sorted(errors, key=errors.__getitem__)
        return ranked[0] if ranked[1:] and _CLEARLY_BETTER * errors[ranked[0]] < errors[ranked[1]] else None

    def responses(self, size: Size) -> list[_Responses]:
        """Each run changes one row and one column, about a cell wide, to the opposite end of the scale."""
        batch = self.forward.images(size)
        plain = self._map(batch)
        opposite = np.where(batch > batch.mean(), batch.min(), batch.max())
        widths = [max(round(side / cells), 1) for side, cells in zip(size, plain.shape[1:], strict=True)]
        found: list[list[tuple[float, float, float]]] = [[], []]
        for place in _PLACES:
            top, left = starts = [int(place * side - width / 2) for side, width in zip(size, widths, strict=True)]
            changed = batch.copy()
            for line in (np.s_[..., top : top + widths[0], :], np.s_[..., left : left + widths[1]]):
                changed[line] = opposite[line]
            moved = self._map(changed)
            change = np.abs(moved - plain) if plain.dtype.kind == "f" else moved != plain
            for axis in (0, 1):
                found[axis].append((starts[axis] + widths[axis] / 2, *_peak(change.mean(axis=(0, 2 - axis)))))
        responses = []
        for side, cells, (lines, changes, heights) in zip(size, plain.shape[1:], map(np.transpose, found), strict=True):
            clear = heights > heights.max() / 4
            responses.append(_Responses(side, cells, lines[clear], changes[clear]))
        return responses

    def _cells(self, size: Size) -> Size:
        """The map's size. The blocks are passed over, as they take much time and cannot change that."""
        batch = self.forward.images(size)
        with self.forward.observed(batch) as module:
            intercept(module, self.blocks, lambda call: first_tensor(call.arguments))
            return tuple(self.forward.call(module, self.forward.inputs(batch))[self.name].shape[-2:])

    def _map(self, batch: Array) -> Array:
        return as_planes(np.nan_to_num(self.forward.run(batch)[self.name][0].numpy(), posinf=0, neginf=0))


def _peak(profile: Array) -> tuple[float, float]:
    """The middle and the height of what stands out in a profile."""
    excess = profile - np.median(profile)
    weights = (excess - excess.max() / 3).clip(0)
    if not weights.any():
        return 0, 0
    return np.average(np.arange(len(profile)) + 0.5, weights=weights), excess.max()


def _origins(size: Size, cells: Size, stride: float) -> list[tuple[int, int]]:
    """With the map in the middle of the input, or at its start or its end."""
    rows, columns = (side - count * stride for side, count in zip(size, cells, strict=True))
    return [(int(share * rows), int(share * columns)) for share in (0.5, 0, 1)]


def _error_at(responses: list[list[_Responses]], stride: float, origin: tuple[int, int]) -> float:
    return _error([axis.misses(stride, start) for axes in responses for axis, start in zip(axes, origin, strict=True)])


def _off_the_line(axis: _Responses) -> Array:
    terms = np.stack([axis.changes, np.ones(len(axis.changes))], axis=1)
    return axis.lines - terms @ np.linalg.lstsq(terms, axis.lines, rcond=None)[0]


def _error(misses: list[Array]) -> float:
    return float(np.sqrt(np.mean(np.square(np.concatenate(misses)))))
