"""Deciding whether a model is told which part of its input is padding."""

from __future__ import annotations

from dataclasses import replace

from swin_deploy.errors import InputError
from swin_deploy.making.sources.adapters import takes_argument
from swin_deploy.making.whole.eager.forward import ForwardPass
from swin_deploy.making.whole.eager.padding_mask import MASK_ARGUMENT, padding_colour
from swin_deploy.making.whole.trials.behaviour import first_difference


def needs_mask(forward: ForwardPass) -> bool:
    """Whether images are padded with one colour, and the model acts on a `pixel_mask` that the user has not given."""
    signature = forward.signature
    settings = forward.preprocessing
    is_padded = signature.sizes is not None or settings.resize in ("fit", "edges")
    if not is_padded or settings.keeps_every_pixel or settings.padding or signature.takes_volumes:
        return False
    with forward.borrowed.lent() as module:
        if MASK_ARGUMENT in forward.examples | forward.constants or not takes_argument(module, MASK_ARGUMENT):
            return False
    masked = replace(forward, preprocessing=replace(settings, masks_padding=True))
    pixel_values = forward.images()
    pixel_values[:, :, pixel_values.shape[2] // 2 :] = padding_colour(settings, signature)
    try:
        unmasked = forward.run(pixel_values)
    except InputError:  # The mask is a required argument, or else the survey will say why the model does not run.
        return True
    return bool(first_difference(unmasked, masked.run(pixel_values)))
