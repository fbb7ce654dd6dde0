"""Applies the user's flags to the preprocessing that a source states."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from swin_deploy.bundle.guesses import Guess
from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.bundle.signature import Signature
from swin_deploy.errors import InputError
from swin_deploy.images.channels import check_bands
from swin_deploy.making.options import Overrides
from swin_deploy.support.options import flag

PIXEL_SETTINGS = {
    "resize",
    "crop_fraction",
    "crop_offset",
    "interpolation",
    "mean",
    "std",
    "full_scale",
    "bands",
    "shortest_edge",
    "longest_edge",
    "pad_colour",
    "background",
    "channel_order",
}
# A mean or standard deviation may be a little above 1. A larger one than this is on a scale of 0 to 255.
LARGEST_STATISTIC = 2


def given_pixels(overrides: Overrides) -> dict[str, Any]:
    """The flags, as fields of `Preprocessing`."""
    given = {name: value for name, value in overrides if name in PIXEL_SETTINGS and value is not None}
    if "channel_order" in given:
        given["bgr"] = given.pop("channel_order") == "bgr"
    if "pad_colour" in given:
        given["fill"] = given.pop("pad_colour")
    elif "background" in given and overrides.resize == "square":
        given["fill"] = given["background"]
    return given


def check_pads(settings: Preprocessing, signature: Signature, overrides: Overrides) -> None:
    never_pads = not signature.sizes and settings.resize in ("squash", "crop", "squash-crop")
    if overrides.pad_colour and (never_pads or settings.keeps_every_pixel or settings.padding):
        raise InputError(
            "--pad-colour has no effect, as no image is padded with a colour. Give --resize square or fit."
        )


def overridden(stated: Preprocessing, channels: int, overrides: Overrides, guesses: list[str]) -> Preprocessing:
    """Apply the flags, and give each channel a mean and a standard deviation. Any guess is added to `guesses`."""
    given = given_pixels(overrides)
    if stated.trimap:
        given |= _beside_a_trimap(given)
    for name, keyword in (("background", "background"), ("fill", "pad_colour")):
        if name in given:
            given[name] = _for_channels(given[name], channels, keyword)
    if given.get("bgr") and channels != 3:
        raise InputError(f"--channel-order is for three channels, and the model takes {channels}. Remove it.")
    if "crop_fraction" in given:
        # A crop fraction needs a resize that crops, and applies to both sides.
        given.setdefault("resize", stated.resize if stated.resize in ("squash-crop", "border") else "crop")
        given["width_fraction"] = None
    result = replace(stated, **given)
    check_bands(result, channels)
    for name in ("mean", "std"):
        values = getattr(result, name)
        if not values or not all(math.isfinite(value) and (name == "mean" or value > 0) for value in values):
            raise InputError(f"Images cannot be normalised with the {name} {values}. Give another with --{name}.")
        if len(values) not in (1, channels) and name in given:
            raise InputError(f"--{name} has {len(values)} numbers for {channels} channels.")
        if max(map(abs, values)) > LARGEST_STATISTIC:
            raise InputError(
                f"The {name} {', '.join(f'{value:g}' for value in values)} is not on a scale of 0 to 1. "
                f"Give --{name} divided by 255, or by --full-scale for images with more than 8 bits."
            )
        if len(values) == channels:
            continue
        if len(values) > 1:
            guesses.append(Guess(f"all {channels} channels use the average RGB {name} (--{name})", "pixels"))
        given[name] = (sum(values) / len(values),) * channels
    return replace(result, **given)


def _beside_a_trimap(given: dict[str, Any]) -> dict[str, Any]:
    """A trimap is not normalised. Four means say that it is the fourth band of each file, and no file of its own."""
    if len(given.get("mean", ())) == 4:
        return {"trimap": False}
    statistics = {name: given[name] for name in ("mean", "std") if len(given.get(name, ())) in (1, 3)}
    return {name: (*(values * 3)[:3], float(name == "std")) for name, values in statistics.items()}


def _for_channels(colour: tuple[float, ...], channels: int, keyword: str) -> tuple[float, ...]:
    if keyword == "background" and channels not in (1, 3):
        raise InputError(f"--background is for grey or colour, and the model takes {channels} channels. Remove it.")
    if len(set(colour)) == 1:
        return colour[:1] * channels
    if len(colour) != channels:
        raise InputError(f"{flag(keyword)} has {len(colour)} numbers for {channels} channels. Give one, or one each.")
    return colour
