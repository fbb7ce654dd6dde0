"""Finding out which pixels a module expects, where no processor and no flag says."""

from __future__ import annotations

from collections.abc import MutableMapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from swin_deploy.bundle.decoding import SPATIAL_TASKS
from swin_deploy.bundle.guesses import Guess
from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.errors import InputError
from swin_deploy.images.transforms import Transform, at_centre, transformed
from swin_deploy.making.options import Overrides
from swin_deploy.making.sources.held_statistics import HeldStatistics, held_statistics
from swin_deploy.making.whole.eager.forward import ForwardPass, Stop
from swin_deploy.making.whole.opening.loaded_module import LoadedModule
from swin_deploy.making.whole.trials.behaviour import first_difference
from swin_deploy.support.arrays import Array

# The fields `mean` and `std` of `Preprocessing`, and `bgr` if the source states that too.
Statistics = dict[str, Any]

# Two greys, which a byte holds exactly.
_DARK = 0.2
_LIGHT = 0.8
# An output that is this well correlated with the input is a picture of it.
_PICTURE_CORRELATION = 0.8


def with_normalisation(loaded: LoadedModule, forward: ForwardPass, overrides: Overrides) -> LoadedModule:
    """The module with the mean and std that its transform, its first layers or its task call for, and the guess."""
    open_keys = [key for key in ("mean", "std") if getattr(overrides, key) is None]
    if loaded.normalisation == "stated" or not open_keys:
        return loaded
    statistics, reason = _likeliest(loaded, forward)
    preprocessing = replace(loaded.preprocessing, **{key: statistics[key] for key in open_keys})
    if statistics.get("bgr") and not overrides.channel_order:
        if loaded.task == "image":
            raise InputError(
                "The model's statistics are for blue, green and red, and the task image keeps a picture's order of "
                "channels. Reverse them in your module, both ways, and give --mean and --std."
            )
        preprocessing = replace(preprocessing, bgr=True)
    if not reason:
        return replace(loaded, preprocessing=preprocessing)
    values = " and ".join(f"the {key} is {_listed(statistics[key])}" for key in open_keys)
    guess = Guess(f"{values}, {reason} ({', '.join(f'--{key}' for key in open_keys)})", "pixels")
    return replace(loaded, preprocessing=preprocessing, guesses=(*loaded.guesses, guess))


def _likeliest(loaded: LoadedModule, forward: ForwardPass) -> tuple[Statistics, str | None]:
    """The statistics, and why they are assumed. They are no guess if the user's transform or classifier states them."""
    channels = loaded.channels
    usual: Statistics = {"mean": loaded.preprocessing.mean, "std": loaded.preprocessing.std}
    if loaded.transform and (found := _of_transform(loaded.transform, channels, forward)):
        return {key: values[loaded.preprocessing.channel_order] for key, values in found.items()}, None
    inside = None if forward.signature.takes_volumes else _normalisation_inside(forward)
    white = _white_level(*inside) if inside else None
    held = held_statistics(loaded.original, channels)
    if held and not white:
        if not _is_read(held, forward):
            if forward.signature.takes_volumes and channels != 3 and held.white != 1:
                raise InputError(
                    f"The model holds {held} in a scan's own units, and does not apply it. Give --full-scale, and "
                    "--mean and --std as shares of that; or --mean 0 --std 1 for scans that are normalised."
                )
            return held.settings, f"as the model holds them in {held}{held.order}, and does not apply them"
        if not inside or not np.allclose(inside, (0, 1), atol=1e-3):  # Otherwise they are for something else.
            white = held.white
    if white:
        return _unnormalised(channels, white), f"as the model normalises pixels from 0 to {white} by itself"
    if forward.signature.takes_volumes:
        return usual, "so the model takes floats as they are, and bytes from 0 to 1"
    if loaded.normalisation == "backbone":
        return usual, "as the timm backbone's config says" if loaded.task in SPATIAL_TASKS else None
    if loaded.task == "image" or (loaded.task not in SPATIAL_TASKS and _gives_a_picture(forward)):
        return _unnormalised(channels, 1), "as a model that gives a picture usually takes pixels from 0 to 1"
    return usual, "as for ImageNet"


def _unnormalised(channels: int, white: int) -> Statistics:
    return {"mean": (0.0,) * channels, "std": (1 / white,) * channels}


def _listed(values: tuple[float, ...]) -> str:
    return ",".join(f"{value:.4g}" for value in (values if len(set(values)) > 1 else values[:1]))


def _line_through(dark: Array, light: Array) -> tuple[Array, Array]:
    """For each channel, the mean and the std that take the two greys to these values."""
    with np.errstate(divide="ignore", invalid="ignore"):
        std = (_LIGHT - _DARK) / (light.astype(np.float64) - dark)
        return _DARK - dark * std, std


def _of_transform(transform: Transform, channels: int, forward: ForwardPass) -> Statistics | None:
    if channels not in (1, 3):
        return None
    size = forward.signature.size[::-1]
    greys = (
        Image.new("L", list(size), round(255 * level)).convert("L" if channels == 1 else "RGB")
        for level in (_DARK, _LIGHT)
    )
    try:
        mean, std = _line_through(*(at_centre(transformed(transform, grey)) for grey in greys))
    except InputError:  # The gate says what is wrong with it.
        return None
    if not (np.isfinite(std).all() and (std > 0).all()):
        return None
    return {"mean": tuple((mean.round(6) + 0).tolist()), "std": tuple(std.round(6).tolist())}


def _is_read(held: HeldStatistics, forward: ForwardPass) -> bool:
    """Whether the model's outputs change with the statistics that it holds."""
    pixel_values = _from_0_to_1(forward)
    plain = forward.run(pixel_values)
    with forward.observed(pixel_values) as module:
        holder: Any = module
        for step in filter(None, held.holder.split(".")):
            holder = getattr(holder, step)
        is_mapping = isinstance(holder, MutableMapping)
        name = held.names[1]
        own = holder[name] if is_mapping else getattr(holder, name)
        write = holder.__setitem__ if is_mapping else partial(setattr, holder)
        write(name, nn.Parameter(2 * own) if isinstance(own, nn.Parameter) else _doubled(own))
        try:
            return bool(first_difference(plain, forward.call(module, forward.inputs(pixel_values))))
        finally:
            write(name, own)


def _doubled(numbers: Any) -> Any:
    return [_doubled(each) for each in numbers] if isinstance(numbers, (list, tuple)) else 2 * numbers


def _normalisation_inside(forward: ForwardPass) -> tuple[float, float] | None:
    """The mean and the std, over all channels, that the module applies before its first convolution."""
    dark, light = (_at_first_convolution(forward, level) for level in (_DARK, _LIGHT))
    if dark is None or light is None:
        return None
    mean, std = _line_through(dark, light)
    return float(mean.mean()), float(std.mean())


def _white_level(mean: float, std: float) -> int | None:
    """1 or 255, if these centre or rescale pixels of that range."""
    if 0.2 < mean < 0.8 or 0 < std < 0.01:
        return 1
    return 255 if 50 < mean < 200 or 50 < std < 300 else None


def _at_first_convolution(forward: ForwardPass, level: float) -> Array | None:
    """What a flat grey image has become there."""
    signature = forward.signature
    pixel_values = np.full((signature.batch.min, signature.channels, *signature.smallest_size), level, np.float32)
    seen = first_convolved(forward, pixel_values)
    return None if seen is None else at_centre(seen)


def first_convolved(forward: ForwardPass, pixel_values: Array) -> Array | None:
    """The first image as its first convolution gets it. A 1x1 convolution among the channels counts as normalising."""
    signature = forward.signature
    seen = []

    def stop(layer: nn.Module, arguments: tuple[Any, ...]) -> None:
        seen.append(arguments[0][0].numpy())
        raise Stop

    # The survey says why a model does not run.
    with forward.borrowed.lent() as module, torch.no_grad(), suppress(Stop, Exception):
        for layer in module.modules():
            is_first = isinstance(layer, nn.Conv2d) and layer.in_channels == signature.channels
            if is_first and layer.weight.shape != (signature.channels, signature.channels, 1, 1):
                layer.register_forward_pre_hook(stop)
        forward.call(module, forward.inputs(pixel_values))
    return seen[0] if seen else None


def _from_0_to_1(forward: ForwardPass) -> Array:
    return replace(forward, preprocessing=Preprocessing(mean=(0.0,), std=(1.0,))).images()


def _gives_a_picture(forward: ForwardPass) -> bool:
    pixel_values = _from_0_to_1(forward)
    for output in forward.run(pixel_values).values():
        if output.shape[:2] == pixel_values.shape[:2] and output.ndim == 4 and output.is_floating_point():
            shrunk = nn.functional.adaptive_avg_pool2d(output, pixel_values.shape[2:])
            correlation = torch.corrcoef(torch.stack([shrunk.flatten(), torch.from_numpy(pixel_values).flatten()]))
            if correlation[0, 1] > _PICTURE_CORRELATION:
                return True
    return False
