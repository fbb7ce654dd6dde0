"""What flat pictures show of a user's transform: its order of channels, its padding, and its way with transparency."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np
from PIL import Image

from swin_deploy.bundle.preprocessing import Interpolation, Preprocessing
from swin_deploy.bundle.signature import Signature
from swin_deploy.errors import InputError
from swin_deploy.images.preprocess import normalise, prepare
from swin_deploy.images.synthetic import dead_leaves
from swin_deploy.images.transforms import MOST_LEVELS, Transform, at_centre, levels_between, transformed
from swin_deploy.making.options import Overrides
from swin_deploy.making.sources.preprocessing import given_pixels
from swin_deploy.support.arrays import Array, Size
from swin_deploy.support.options import flag
from swin_deploy.support.progress import log

Colour = tuple[float, ...]

_DARK = (51, 51, 51)
_LIGHT = (204, 204, 204)
_ORANGE = (230, 140, 30)
_KEYWORDS = ("channel_order", "resize", "pad_colour", "background", "interpolation", "mean", "std")


@dataclass(frozen=True)
class Colours:
    """The fields are those of `Preprocessing`. `fill` is None if no padding shows, or if it is the mean."""

    mean: Colour
    std: Colour
    bgr: bool
    fill: Colour | None
    background: Colour | None


def colours_of(transform: Transform, size: Size) -> Colours | None:
    """None for a transform that does not take colour pictures, or does not treat each level alike."""

    def planes(colour: tuple[int, ...]) -> Array:
        """For a picture that is wider than the input, so that any padding reaches the last corner."""
        image = Image.new("RGBA"[: len(colour)], (3 * size[1] // 2, size[0]), colour)
        return transformed(transform, image, channels=3).astype(np.float64)

    try:
        dark, light, orange = map(planes, (_DARK, _LIGHT, _ORANGE))
    except InputError:  # The gate says what is wrong with it.
        return None
    if not (at_centre(light) > at_centre(dark)).all():
        return None
    std = (_LIGHT[0] - _DARK[0]) / (at_centre(light) - at_centre(dark))
    mean = _DARK[0] - at_centre(dark) * std
    bgr = _is_near(at_centre(orange) * std + mean, _ORANGE[::-1])
    order = slice(None, None, -1 if bgr else 1)

    def fixed_colour(first: Array, second: Array) -> Colour | None:
        """The colour that two different pictures both became."""
        levels = first * std + mean
        return _shares(np.rint(levels[order])) if _is_near(levels, second * std + mean) else None

    fill = fixed_colour(dark[:, -1, -1], light[:, -1, -1]) if dark[:, -1, -1].any() else None
    try:
        background = fixed_colour(*(at_centre(planes((*hidden, 0))) for hidden in (_DARK, _LIGHT)))
        half_hidden = at_centre(planes((*_LIGHT, 128))) * std + mean
    except InputError:  # It takes no alpha.
        background = None
    # Pillow's resize blackens what is fully transparent, and blends nothing.
    if background == (0, 0, 0) and half_hidden.min() > 0.75 * _LIGHT[0]:
        background = None
    return Colours(_shares(mean[order]), _shares(std[order]), bgr, fill, background)


def as_in_transform(
    settings: Preprocessing, transform: object, signature: Signature, given: Overrides
) -> Preprocessing:
    """The settings that reproduce a transform which reverses the channels, pads with a colour or lays alpha on one.

    No config states such steps. Flags win, and where nothing here matches, the gate looks further.
    """
    if not callable(transform) or signature.channels != 3 or len(signature.size) != 2 or settings.keeps_every_pixel:
        return settings
    colours = colours_of(transform, signature.size)
    if not colours or not (colours.bgr or colours.fill or colours.background):
        return settings
    height, width = signature.size
    sizes = [signature.size] if signature.sizes else [(height + 9, 3 * width // 2), (2 * height + 1, width + 6)]
    images = [dead_leaves(seed, size, 3) for seed, size in enumerate(sizes)]
    wanted = [transformed(transform, image) for image in images]
    stated = {key: getattr(settings, key) for key in given_pixels(given)}

    def distance(candidate: Preprocessing) -> float:
        ours = (normalise(prepare(image, signature, candidate)[None], candidate)[0] for image in images)
        return max(levels_between(*pair, candidate) for pair in zip(ours, wanted, strict=True))

    if colours.background in (None, settings.background) and distance(settings) <= MOST_LEVELS:
        return settings
    best = min((replace(each, **stated) for each in _resizes(replace(settings, **vars(colours)))), key=distance)
    if not distance(best) <= MOST_LEVELS:
        return settings
    log.info("  From your transform: %s", flags_text(changed_flags(settings, best)))
    return best


def changed_flags(old: Preprocessing, new: Preprocessing) -> dict[str, Any]:
    """The keywords of `export` that turn one into the other, but for those of a crop."""
    before, after = (
        vars(side) | {"channel_order": "bgr" if side.bgr else "rgb", "pad_colour": side.fill} for side in (old, new)
    )
    return {key: after[key] for key in _KEYWORDS if after[key] and _text(after[key]) != _text(before[key])}


def flags_text(flags: dict[str, Any]) -> str:
    return " ".join(f"{flag(key)} {_text(value)}" for key, value in flags.items())


def _text(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(f"{round(number, 4) + 0:g}" for number in value)  # Adding 0 turns -0 into 0.
    return str(value)


def _resizes(settings: Preprocessing) -> Iterator[Preprocessing]:
    """The settings themselves, and then each rule that keeps the whole image, with each filter."""
    yield settings
    frames = [replace(settings, resize=rule) for rule in ("square", "squash", "fit")]
    frames.append(replace(settings, resize="border", crop_fraction=1, width_fraction=None))
    for frame in (settings, *frames):
        yield from (replace(frame, interpolation=method) for method in get_args(Interpolation))


def _is_near(first: Array, second: Any) -> bool:
    return bool(np.abs(first - second).max() <= MOST_LEVELS)


def _shares(levels: Array) -> Colour:
    return tuple(((levels / 255).round(6) + 0).tolist())
