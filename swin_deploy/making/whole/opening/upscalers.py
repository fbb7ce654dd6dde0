"""An upscaler's bare weights, such as SwinIR's, whose architecture spandrel recognises from the tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.errors import InputError, first_line, require
from swin_deploy.making.sources.files import open_weights
from swin_deploy.making.sources.hints import Hints

_TILE = 128
_EMA_KEYS = ("params_ema", "params-ema")


class Upscaler(nn.Module):
    """A network, called as spandrel calls it. It takes and gives pictures from 0 to 1."""

    def __init__(self, descriptor: Any) -> None:
        super().__init__()
        self.model = descriptor.model
        self.minds_tiles = descriptor.tiling.name != "SUPPORTED"
        self._call = descriptor._call_fn  # The public call runs in inference mode, which cannot be traced.

    def forward(self, image: Tensor) -> Tensor:
        return self._call(self.model, image)


def load_upscaler(path: Path, copy: str | None) -> tuple[nn.Module, Hints, int]:
    """The module, what is known of it, and its input's channels. `copy` picks the `ema` or the `raw` weights."""
    spandrel = require("spandrel", "Loading an upscaler's file")
    state, guesses = _chosen(open_weights(path), copy)  # Our reader runs none of the file's code.
    try:
        descriptor = spandrel.ModelLoader().load_from_state_dict(state)
    except Exception as error:
        cause = "it knows no such network" if isinstance(error, spandrel.UnsupportedModelError) else first_line(error)
        raise InputError(
            f"spandrel cannot load {path.name} ({cause}). Build the model in a function, and name that with "
            "--model file.py:function."
        ) from error
    if not isinstance(descriptor, spandrel.ImageModelDescriptor):
        raise InputError(f"{path.name} is for inpainting, which needs a mask too. Give an upscaler or a restorer.")
    requirements = descriptor.size_requirements
    window = getattr(descriptor.model, "window_size", 1)
    step = math.lcm(requirements.multiple_of, window if isinstance(window, int) else 1)
    side = math.ceil(max(_TILE, requirements.minimum) / step) * step
    preprocessing = Preprocessing("reflect", mean=(0.0,), std=(1.0,), size_divisor=step)
    hints = Hints(size=(side, side), preprocessing=preprocessing, task="image", guesses=guesses)
    return Upscaler(descriptor).eval(), hints, descriptor.input_channels


def _chosen(loaded: Mapping[str, Any], copy: str | None) -> tuple[dict[str, Any], tuple[str, ...]]:
    """BasicSR, which trained most upscalers, saves the raw weights as `params` and their average beside them."""
    ema = next((key for key in _EMA_KEYS if key in loaded), None)
    if copy == "ema" and not ema:
        raise InputError("No EMA weights were found in the checkpoint under any usual name. Remove --weights ema.")
    if not ema:
        return dict(loaded), ()
    if copy == "raw" and "params" not in loaded:
        raise InputError(f"The checkpoint holds only the EMA weights, under '{ema}'. Remove --weights raw.")
    is_guess = not copy and "params" in loaded
    guesses = (f"the EMA weights under '{ema}' are the ones to use (--weights)",) if is_guess else ()
    return dict(loaded["params" if copy == "raw" else ema]), guesses
