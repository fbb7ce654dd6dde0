"""Noticing images that have more than 8 bits, and a white level that does not suit them."""

from __future__ import annotations

from dataclasses import dataclass

from swin_deploy.values.spec import Array

# 14-bit data in 16-bit files fills a quarter.
_SMALL_SHARE = 0.25
# Glints and clouds may be whiter than white, by some way.
_LARGE_SHARE = 3.0


@dataclass
class Levels:
    """The brightest deep pixel so far, as a share of `white`, which is 0 until there is one."""

    share: float = 0.0
    white: float = 0.0

    def add(self, pixels: Array, white: float) -> None:
        if (share := float(pixels.max()) / white) >= self.share or not self.white:
            self.share, self.white = share, white

    def warnings(self, rounded_to_8_bits: bool) -> list[str]:
        found = []
        if self.white and not _SMALL_SHARE < self.share < _LARGE_SHARE:
            found.append(
                f"Warning: the brightest pixel is {self.share * self.white:g}, {self.share:.0%} of the full scale of "
                f"{self.white:g}. If training scaled these images otherwise, give --full-scale (4095 for 12 bits)."
            )
        if self.white and rounded_to_8_bits:
            found.append(
                "Warning: this bundle's uint8 input rounds deep images to 8 bits. Export without --input-type."
            )
        return found
