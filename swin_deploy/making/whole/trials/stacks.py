"""Finding out whether a size such as 6x64x176 is that of a volume, or of a stack of pictures such as six cameras'."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from swin_deploy.bundle.sizes import size_text
from swin_deploy.errors import InputError
from swin_deploy.images.preprocess import normalise
from swin_deploy.making.whole.eager.forward import ForwardPass, Stop


def with_layout(forward: ForwardPass) -> ForwardPass:
    """A volume's channels come before all its sides, and a stack's before the last two.

    That the model runs says too little, as one that reshapes its input runs on either.
    """
    size = forward.signature.size
    if len(size) == 2 or (len(size) == 3 and _keeps_channels_apart(forward)):
        return forward
    stacked = replace(
        forward,
        signature=replace(forward.signature, stacked=True),
        preprocessing=replace(forward.preprocessing, stacked=True),
    )
    if _keeps_channels_apart(stacked):
        return stacked
    if len(size) > 3:
        raise InputError(
            f"The model does not take a stack of pictures of --size {size_text(size)}, which for each item of a batch "
            f"has the shape {stacked.signature.input_shape}. Leave the batch and the channels out of the size."
        )
    return forward


def _keeps_channels_apart(forward: ForwardPass) -> bool:
    """Whether an input with one value for each channel reaches the first convolution as such."""
    signature = forward.signature
    channels = signature.channels
    seen = []

    def stop(layer: nn.Module, arguments: tuple[Any, ...]) -> None:
        x = arguments[0]
        if x.ndim == layer.get_parameter("weight").ndim and x.shape[1] == channels:
            seen.append(x[..., x.shape[-2] // 2, x.shape[-1] // 2].movedim(1, -1).reshape(-1, channels))
        raise Stop

    pixels = np.broadcast_to(np.linspace(40, 220, channels), (signature.batch.min, *signature.size, channels))
    # The survey says why a model does not run.
    with forward.borrowed.lent() as module, torch.no_grad(), suppress(Stop, Exception):
        for layer in module.modules():
            if isinstance(layer, (nn.Conv2d, nn.Conv3d)) and layer.in_channels == channels:
                layer.register_forward_pre_hook(stop)
        forward.call(module, forward.inputs(normalise(pixels, forward.preprocessing)))
    return bool(seen) and torch.allclose(seen[0], seen[0][:1], atol=1e-4) and len(seen[0][0].unique()) == channels
