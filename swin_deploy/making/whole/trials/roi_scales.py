"""Settling the scales that torchvision's R-CNNs guess for their feature maps.

They guess at their first image, and keep the guess for all later ones. Padding misleads them if that image is only,
say, 42 pixels high. So for a range, the model is taken as it is after one image of the usual size.
"""

from __future__ import annotations

from contextlib import suppress

import torch

from swin_deploy.making.whole.eager.forward import ForwardPass

_POOLER = "MultiScaleRoIAlign"
_GUESSES = ("scales", "map_levels")


def settle_roi_scales(forward: ForwardPass) -> None:
    if not forward.signature.sizes:
        return
    with forward.borrowed.lent() as module, torch.no_grad():
        poolers = [layer for layer in module.modules() if any(kind.__name__ == _POOLER for kind in type(layer).mro())]
        if not poolers:
            return
        with suppress(Exception):  # The trials will say why it fails.
            forward.call(module, forward.inputs(forward.images(forward.signature.size)))
        for pooler in poolers:
            forward.borrowed.lend_with(pooler, {name: getattr(pooler, name) for name in _GUESSES})
