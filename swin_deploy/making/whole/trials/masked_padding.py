"""Deciding whether a model is told which part of its input is padding."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.errors import InputError
from swin_deploy.images.inputs import as_bytes
from swin_deploy.making.whole.eager.forward import ForwardPass, takes_argument
from swin_deploy.making.whole.eager.padding_mask import MASK_ARGUMENT, PaddingColour
from swin_deploy.making.whole.trials.behaviour import first_difference
from swin_deploy.making.whole.trials.images import TrialImages

# In levels of 255. Preprocessing keeps a picture's last pixel further than this from the padding's colour.
_TOLERANCE = 0.25


def needs_mask(forward: ForwardPass, settings: Preprocessing) -> bool:
    """Whether images are padded with one colour, and the model acts on a `pixel_mask` that the user has not given."""
    signature = forward.signature
    is_padded = signature.sizes is not None or settings.resize in ("fit", "edges")
    if not is_padded or settings.keeps_every_pixel or settings.padding or signature.takes_volumes:
        return False
    with forward.borrowed.lent() as module:
        if MASK_ARGUMENT in forward.examples | forward.constants or not takes_argument(module, MASK_ARGUMENT):
            return False
    masked = with_mask(forward, replace(settings, masks_padding=True))
    assert masked.padding
    size = signature.smallest_size
    pixel_values = TrialImages(signature.channels, settings).batch(size, range(signature.batch.min)).copy()
    pixel_values[:, :, size[0] // 2 :] = np.reshape(masked.padding.channels, (-1, 1, 1))
    try:
        unmasked = forward.run(pixel_values)
    except InputError:  # The mask is a required argument, or else the survey will say why the model does not run.
        return True
    return bool(first_difference(unmasked, masked.run(pixel_values)))


def with_mask(forward: ForwardPass, settings: Preprocessing) -> ForwardPass:
    """The forward pass that gives the model its padding's mask, if the settings say so."""
    if not settings.masks_padding:
        return forward
    shape = (forward.signature.channels,)
    mean, std, fill = (
        np.broadcast_to(255 * np.array(values, np.float32), shape)
        for values in (settings.mean, settings.std, settings.fill or settings.mean)
    )
    if forward.signature.input_type == "uint8":
        fill = as_bytes(fill)
    colour = PaddingColour(tuple(((fill - mean) / std).tolist()), tuple((_TOLERANCE / std).tolist()))
    return replace(forward, padding=colour)
