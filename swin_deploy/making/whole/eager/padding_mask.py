"""The `pixel_mask` of a padded image, as an image processor gives it, found from the image itself."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

MASK_ARGUMENT = "pixel_mask"
# Among a forward pass's inputs. It differs from the argument's name, which an input of the user's may have.
PADDING_MASK = "the padding's mask"


@dataclass(frozen=True)
class PaddingColour:
    """A normalised colour, and how far each channel of the padding may be from it."""

    channels: tuple[float, ...]
    tolerance: tuple[float, ...]

    def mask_of(self, image: Tensor) -> Tensor:
        """0 in the last rows and columns that hold only this colour, and 1 elsewhere or if it fills the image."""
        colour, tolerance = (torch.tensor(values).reshape(-1, 1, 1) for values in (self.channels, self.tolerance))
        is_picture = (~((image - colour).abs() <= tolerance)).float().amax(1)
        rows = _up_to_last(is_picture.amax(2))
        columns = _up_to_last(is_picture.amax(1))
        return (rows[:, :, None] & columns[:, None, :]).long()


def _up_to_last(flags: Tensor) -> Tensor:
    places = torch.arange(flags.shape[1]).float() + 1
    last = (flags * places).amax(1, keepdim=True)
    return (places <= last) | (last == 0)
