"""The `pixel_mask` of a padded image, as an image processor gives it, found from the image itself."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.bundle.signature import Signature
from swin_deploy.images.inputs import as_bytes
from swin_deploy.images.preprocess import normalise
from swin_deploy.support.arrays import Array

MASK_ARGUMENT = "pixel_mask"
# Among a forward pass's inputs. It differs from the argument's name, which an input of the user's may have.
PADDING_MASK = "the padding's mask"
# In levels of 255. Preprocessing keeps a picture's last pixel further than this from the padding's colour.
_TOLERANCE = 0.25


def padding_colour(settings: Preprocessing, signature: Signature) -> Array:
    """Normalised, as [channels, 1, 1]."""
    fill = np.broadcast_to(255 * np.array(settings.fill or settings.mean, np.float32), (1, 1, 1, signature.channels))
    return normalise(as_bytes(fill) if signature.input_type == "uint8" else fill, settings)[0]


def padding_mask(image: Tensor, settings: Preprocessing, signature: Signature) -> Tensor:
    """0 in the last rows and columns that hold only the padding's colour, and 1 elsewhere or if it fills the image."""
    colour = torch.tensor(padding_colour(settings, signature))
    stds = settings.std[settings.channel_order]
    tolerance = torch.tensor([_TOLERANCE / (255 * std) for std in stds]).reshape(-1, 1, 1)
    is_picture = (~((image - colour).abs() <= tolerance)).float().amax(1)
    rows = _up_to_last(is_picture.amax(2))
    columns = _up_to_last(is_picture.amax(1))
    return (rows[:, :, None] & columns[:, None, :]).long()


def _up_to_last(flags: Tensor) -> Tensor:
    places = torch.arange(flags.shape[1]).float() + 1
    last = (flags * places).amax(1, keepdim=True)
    return (places <= last) | (last == 0)
