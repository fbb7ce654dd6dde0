"""`interpolate` and adaptive averages, with PyTorch's sizes and its choice of pixels.

A Resize node holds its factor in float32, so at some sizes its result is a row longer. And where PyTorch multiplies an
index by a ratio, ONNX Runtime divides it by the inverse, which picks other pixels for about one pair of sizes in
thirty. So a Resize node is written only where it agrees, and one gather for each axis and tap elsewhere.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# Up to this sum of its result's sides, PyTorch resizes planes with its kernel for channels last.
_SMALL_SIDES = 128
# The parameter of PyTorch's cubic filter.
_CUBIC = -0.75


def interpolate(
    input: Tensor,
    one_size: bool,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """With `one_size`, only the batch varies."""
    sides = input.shape[2:]
    factors = None
    if scale_factor is None:
        size = _for_each(size, len(sides))
    else:
        factors = _for_each(scale_factor, len(sides))
        is_recomputed = recompute_scale_factor or mode == "area"
        if not is_recomputed and all(_resize_takes(factor, mode) for factor in factors):
            return F.interpolate(input, None, scale_factor, mode, align_corners, antialias=antialias)
        size = [(_double(side) * _double(by)).long().reshape(()) for side, by in zip(sides, factors, strict=True)]
        if is_recomputed or align_corners:  # Then the factors set only the size.
            factors = None

    if mode == "area":
        return adaptive_average(input, size, len(sides))
    if mode == "nearest-exact" or (mode == "nearest" and (factors or not (one_size and _picks_agree(sides, size)))):
        return _nearest(input, size, factors, is_exact=mode == "nearest-exact")
    if factors and not antialias:
        return _interpolated(input, size, factors, is_cubic=mode == "bicubic")
    if factors:  # The exporter refuses this, by its name.
        return F.interpolate(input, None, [float(factor) for factor in factors], mode, antialias=True)
    return F.interpolate(input, size, None, mode, align_corners, antialias=antialias)


def adaptive_average(input: Tensor, output_size: Any, axes: int) -> Tensor:
    """As a matrix product for each of the last axes. The exporter knows only a fixed size that the output divides."""
    sides = _for_each(output_size, axes)
    if all(not torch.is_tensor(side) and side == 1 for side in sides):
        return (F.adaptive_avg_pool1d, F.adaptive_avg_pool2d, F.adaptive_avg_pool3d)[axes - 1](input, 1)
    for axis in range(-1, -axes - 1, -1):
        if (count := sides[axis]) is not None:
            length = input.shape[axis]
            cell = torch.arange(count)[:, None]
            place = torch.arange(length)[None]
            inside = ((cell * length < (place + 1) * count) & (place * count < (cell + 1) * length)).to(input.dtype)
            input = (input.transpose(axis, -1) @ (inside / inside.sum(1, keepdim=True)).T).transpose(axis, -1)
    return input


def _for_each(value: Any, axes: int) -> list[Any]:
    return list(value) if isinstance(value, (tuple, list)) else [value] * axes


def _double(number: Any) -> Tensor:
    """It has an axis, as the exporter writes all arithmetic on single numbers in float32."""
    return number.double().reshape(1) if torch.is_tensor(number) else torch.tensor([number], dtype=torch.float64)


def _float(number: Any) -> Tensor:
    return number.float() if torch.is_tensor(number) else torch.tensor(float(number))


def _resize_takes(factor: Any, mode: str) -> bool:
    """Whether a Resize node with this factor is right at every size."""
    if torch.is_tensor(factor) or mode == "nearest-exact":
        return False
    if mode == "nearest":
        return factor in (0.125, 0.25, 0.5) or (factor % 1 == 0 and float(np.float32(1 / factor)) >= 1 / factor)
    # Between 1 and 1.5, a short axis keeps its length, and PyTorch then copies it.
    return factor % (1 / 64) == 0 and not 1 < factor < 1.5


def _picks_agree(sides: Sequence[Any], size: Sequence[Any]) -> bool:
    """Whether a nearest Resize node is right for these very sizes."""
    for lengths in zip(sides, size, strict=True):
        before, after = (np.float32(int(length)) for length in lengths)
        places = np.arange(after, dtype=np.float32)
        if (np.floor(places * (before / after)) != np.floor(places / (after / before))).any():
            return False
    return True


def _nearest(input: Tensor, size: Sequence[Any], factors: Sequence[Any] | None, is_exact: bool) -> Tensor:
    """The last axis goes first, so that the largest gather copies whole rows."""
    skips_factor = factors and not is_exact and _skips_factors(input, size)
    for axis in reversed(range(2, input.ndim)):
        before = _float(input.shape[axis])
        after = _float(size[axis - 2])
        step = _double(factors[axis - 2]).reciprocal().float() if factors else before / after
        if torch.is_tensor(skips_factor):
            step = torch.where(skips_factor & ((after == before) | (after == 2 * before)), before / after, step)
        places = torch.arange(size[axis - 2]).float()
        if is_exact:
            places = places + 0.5
        input = input.index_select(axis, torch.minimum(places * step, before - 1).long())
    return input


def _skips_factors(input: Tensor, size: Sequence[Any]) -> Tensor | None:
    """Whether PyTorch would take the kernel that ignores the factor of an axis which is kept or doubled."""
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(input.ndim)
    if layout and input.is_contiguous(memory_format=layout) and int(input.shape[1]) > 3:
        return torch.tensor(True)
    return size[0] + size[1] <= _SMALL_SIDES if input.ndim == 4 else None


def _interpolated(input: Tensor, size: Sequence[Any], factors: Sequence[Any], is_cubic: bool) -> Tensor:
    """Linear or cubic sampling, at the places that the factors give."""
    for axis in reversed(range(2, input.ndim)):
        before = _float(input.shape[axis])
        step = _double(factors[axis - 2]).reciprocal().float()
        if not is_cubic:
            step = torch.where(_float(size[axis - 2]) == before, torch.ones(1), step)
        places = (torch.arange(size[axis - 2]).float() + 0.5) * step - 0.5
        terms = []
        for tap in (-1, 0, 1, 2) if is_cubic else (0, 1):
            source = places.floor() + tap
            distance = (places - source).abs()
            weight = _cubic_weight(distance, is_near=tap in (0, 1)) if is_cubic else 1 - distance
            taken = input.index_select(axis, torch.minimum(source.relu(), before - 1).long())
            terms.append(taken * weight.to(input.dtype).reshape(-1, *[1] * (input.ndim - axis - 1)))
        input = sum(terms[1:], terms[0])
    return input


def _cubic_weight(distance: Tensor, is_near: bool) -> Tensor:
    if is_near:
        return ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance * distance + 1
    return _CUBIC * (((distance - 5) * distance + 8) * distance - 4)
