"""Finding the scale of a model's numbers, from what it gives for pictures that span every level and colour."""

from __future__ import annotations

import itertools
from contextlib import suppress

import numpy as np

from swin_deploy.bundle.decoding import Decoding, OutputScale
from swin_deploy.bundle.guesses import Guess
from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.bundle.signature import repeat_rows
from swin_deploy.errors import InputError
from swin_deploy.images.placement import Placement, placed_by_cover
from swin_deploy.images.preprocess import normalise
from swin_deploy.images.resample import Resampler
from swin_deploy.images.synthetic import extreme_images
from swin_deploy.making.whole.eager.forward import ForwardFailure, ForwardPass
from swin_deploy.making.whole.opening.loaded_module import LoadedModule
from swin_deploy.support.arrays import Array, Size
from swin_deploy.tasks.base import as_planes, from_0_to_1

_READINGS: dict[OutputScale, str] = {
    "unit": "is from 0 to 1",
    "input": "is normalised as the input is",
    "bytes": "is from 0 to 255",
    "signed": "is from -1 to 1",
    "logits": "holds logits",
}
# A model with no sigmoid and no clamp leaves its range by up to this share of it.
_OVERSHOOT = 0.25
# Where such a model finds no foreground at all, its alpha is this near to 0.
_NEAR_ZERO = 0.05
# No scale but that of bytes is mostly beyond this.
_LARGE = 16
# A restored picture is within this mean error of the one that it came from, as a share of white.
_NEAR_THE_INPUT = 0.03
# An output that is this well correlated with the input is the same picture, on whatever scale.
_SAME_PICTURE = 0.98


def scale_of(loaded: LoadedModule, decoding: Decoding, forward: ForwardPass) -> tuple[OutputScale, Guess]:
    """The scale, and the guess that says so. A model whose numbers fit none is refused."""
    name = decoding.outputs["map"]
    signature = forward.signature
    pictures = []
    outputs = []
    for picture in _trial_pictures(forward):
        batch = repeat_rows(normalise(picture[None], loaded.preprocessing), signature.batch.min)
        with suppress(ForwardFailure):  # The model may assert that its images are ordinary.
            outputs.append(np.nan_to_num(forward.run(batch)[name][0].float().numpy(), neginf=-_LARGE))
            pictures.append(np.moveaxis(picture, -1, 0))
    values = np.stack(outputs)
    if loaded.task == "image":
        at_input = [_on_input(output, signature.size, decoding) for output in outputs]
        planes = np.concatenate(pictures, axis=1) / 255
        scale = _of_picture(np.concatenate(at_input, axis=1), planes, loaded.preprocessing)
    else:
        scale = _of_scores(values, overshoot=0 if loaded.task == "regions" else _OVERSHOOT)
    evidence = f"trial images gave {values.min():.3g} to {values.max():.3g}"
    if not scale:
        raise InputError(
            f"The scale of the model's {name} is unclear, as {evidence}. State it with --output-scale "
            f"({', '.join(_READINGS)}), or make the model return values from 0 to 1."
        )
    return scale, Guess(f"{name} {_READINGS[scale]}, as {evidence} (--output-scale)", "display")


def _trial_pictures(forward: ForwardPass) -> list[Array]:
    """Two like photographs, a black and a white one, and one with a band of each pure colour."""
    size = forward.signature.size
    channels = forward.signature.channels
    colours = np.array(list(itertools.product((0, 255), repeat=3)), np.uint8)[:, np.arange(channels) % 3]
    bands = np.broadcast_to(colours[np.arange(size[-1]) * len(colours) // size[-1]], (*size, channels))
    dark, light, _ = extreme_images(size, channels)
    return [forward.pixels(0, size), forward.pixels(1, size), dark, light, bands]


def _of_scores(values: Array, overshoot: float) -> OutputScale | None:
    """For a matte, a one-class mask or regions. Logits have both signs, and no fixed ends."""
    low = float(values.min())
    high = float(values.max())
    if high <= 1 + overshoot and low >= (-max(overshoot * high, _NEAR_ZERO) if overshoot else 0):
        return "unit"
    if high > _LARGE and low >= -_NEAR_ZERO * high:
        return "bytes" if 255 / 2 <= high <= 255 * (1 + _OVERSHOOT) else None
    return "signed" if _is_signed(values) and high > 0.9 else "logits"


def _is_signed(values: Array) -> bool:
    return bool(-1.001 <= values.min() < -0.9 and values.max() <= 1.001)


def _on_input(output: Array, size: Size, decoding: Decoding) -> Array:
    """A picture at the size of the input, with NaN where it has no pixels."""
    planes = as_planes(output)
    placement = Placement.filling(size)
    if decoding.cover:
        planes, placement = placed_by_cover(decoding.cover, planes, placement)
    return Resampler(planes.shape[1:], placement)(planes, unseen=np.nan)


def _of_picture(planes: Array, pictures: Array, settings: Preprocessing) -> OutputScale | None:
    """A restored picture is near the one that it came from, in its greys at least. Any other shows only its range."""
    seen = ~np.isnan(planes[0])
    greys = pictures.mean(axis=0)[seen]
    scales = [scale for scale in _READINGS if scale != "input" or len(planes) == len(pictures)]
    decoded = {scale: from_0_to_1(planes, scale, settings)[:, seen] for scale in scales}
    errors = {scale: np.abs(each.mean(axis=0) - greys).mean() for scale, each in decoded.items()}
    nearest = min(scales, key=lambda scale: round(errors[scale], 4))
    if errors[nearest] <= _NEAR_THE_INPUT:
        return nearest

    values = decoded["unit"]
    fitting = [scale for scale in scales if (np.abs(decoded[scale] - 0.5) <= 0.5 + _OVERSHOOT).mean() > 0.9]
    if np.abs(values).mean() > _LARGE:
        return next((scale for scale in fitting if scale != "logits"), None)
    if "unit" not in fitting and _is_signed(values):
        return "signed"
    with np.errstate(divide="ignore", invalid="ignore"):
        is_same_picture = np.corrcoef(values.mean(axis=0), greys)[0, 1] > _SAME_PICTURE
    if is_same_picture:
        return next((scale for scale in ("unit", "input") if scale in fitting), None)
    return "input" if errors.get("input", np.inf) < errors["unit"] else "unit"
