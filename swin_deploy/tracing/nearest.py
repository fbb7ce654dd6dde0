"""Nearest resizing to a stated size, with PyTorch's choice of pixels.

PyTorch multiplies an index by a ratio of the sizes, and ONNX Runtime divides it by the inverse. In float32 they pick
different pixels for about one pair of sizes in thirty, such as 16 and 122.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def target_lengths(input: Tensor, size: Any) -> Sequence[Any]:
    return size if isinstance(size, (tuple, list)) else [size] * (input.ndim - 2)


def picks_agree(input: Tensor, size: Any) -> bool:
    """Whether a Resize node is right for these very sizes."""
    for lengths in zip(input.shape[2:], target_lengths(input, size), strict=True):
        before, after = (np.float32(int(length)) for length in lengths)
        places = np.arange(after, dtype=np.float32)
        if (np.floor(places * (before / after)) != np.floor(places / (after / before))).any():
            return False
    return True


def gathered(input: Tensor, size: Any) -> Tensor:
    """One gather for each axis, the last first, so that the largest copies whole rows."""
    lengths = target_lengths(input, size)
    for axis in reversed(range(2, input.ndim)):
        before, after = map(_as_float, (input.shape[axis], lengths[axis - 2]))
        places = torch.arange(lengths[axis - 2]).float() * (before / after)
        input = input.index_select(axis, torch.minimum(places, before - 1).long())
    return input


def _as_float(length: Any) -> Tensor:
    return length.float() if torch.is_tensor(length) else torch.tensor(float(length))
