"""Images of more than 8 bits: the white level that a file states, and warnings about one that does not suit them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from swin_deploy.support.arrays import Array

# 14-bit data in a 16-bit file reaches a quarter of the full scale.
_SMALL_SHARE = 0.25
# In satellite images, glints and clouds can be well above the nominal white.
_LARGE_SHARE = 3.0


def stretched(pixels: Array, bits: int, has_alpha: bool) -> tuple[Array, int | None]:
    """16-bit pixels that use only their lowest `bits`, scaled to 65535; and `bits`, if they did use no more."""
    white = 2**bits - 1
    colours = pixels[..., :-1] if has_alpha else pixels
    if colours.max() > white:
        return pixels, None
    table = np.rint(np.arange(white + 1) * (65535 / white)).astype(np.uint16)
    result = pixels.copy()
    scaled = result if pixels.max() <= white else result[..., :-1]
    for row in scaled:
        row[:] = table[row]
    return result, bits


@dataclass
class Levels:
    """Tracks the brightest pixel among images of more than 8 bits.

    `share` is that pixel divided by its image's white level, `white`. Both are 0 until such an image is added.
    """

    share: float = 0.0
    white: float = 0.0

    def add(self, pixels: Array, white: float) -> None:
        share = float(pixels.max()) / white
        if share >= self.share or not self.white:
            self.share = share
            self.white = white

    def warnings(self, rounded_to_8_bits: bool) -> list[str]:
        found = []
        if self.white and not _SMALL_SHARE < self.share < _LARGE_SHARE:
            found.append(
                f"Warning: the brightest pixel is {self.share * self.white:g}, {self.share:.0%} of the full scale of "
                f"{self.white:g}. If training scaled these images otherwise, give --full-scale (4095 for 12 bits)."
            )
        if self.white and rounded_to_8_bits:
            found.append(
                "Warning: these images have more than 8 bits, and this bundle's uint8 input rounds them to 8 bits. "
                "Export without --input-type."
            )
        return found
