"""Turning stored pixels upright, as the Orientation tag of EXIF and TIFF says."""

from __future__ import annotations

import numpy as np

from swin_deploy.support.arrays import Array, Size

# For each value of the tag: whether to swap rows and columns, and then which axes to flip.
_STEPS: dict[int, tuple[bool, tuple[int, ...]]] = {
    2: (False, (1,)),
    3: (False, (0, 1)),
    4: (False, (0,)),
    5: (True, ()),
    6: (True, (1,)),
    7: (True, (0, 1)),
    8: (True, (0,)),
}


def upright(pixels: Array, orientation: int) -> Array:
    swap, flipped_axes = _STEPS.get(orientation, (False, ()))
    return np.flip(pixels.swapaxes(0, 1) if swap else pixels, flipped_axes)


def swaps_axes(orientation: int) -> bool:
    return _STEPS.get(orientation, (False, ()))[0]


def to_stored(size: Size, orientation: int) -> Array:
    """The matrix that takes (x, y, 1) in the upright image to the same point among the stored pixels, of this size."""
    swap, flipped_axes = _STEPS.get(orientation, (False, ()))
    upright_size = size[::-1] if swap else size
    matrix = np.eye(3)
    for axis in flipped_axes:
        coordinate = 1 - axis
        matrix[coordinate, coordinate] = -1
        matrix[coordinate, 2] = upright_size[axis]
    return matrix[[1, 0, 2]] if swap else matrix
