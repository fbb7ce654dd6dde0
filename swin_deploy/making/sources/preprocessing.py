"""Applies the user's flags to the preprocessing that a source states."""

from __future__ import annotations

import math
from dataclasses import replace

from swin_deploy.bundle.guesses import Guess
from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.errors import InputError
from swin_deploy.making.options import Overrides

PIXEL_SETTINGS = {
    "resize",
    "crop_fraction",
    "crop_offset",
    "interpolation",
    "mean",
    "std",
    "full_scale",
    "shortest_edge",
    "longest_edge",
}
# A mean or standard deviation may be a little above 1. A larger one than this is on a scale of 0 to 255.
LARGEST_STATISTIC = 2


def overridden(stated: Preprocessing, channels: int, overrides: Overrides, guesses: list[str]) -> Preprocessing:
    """Apply the flags, and give each channel a mean and a standard deviation. Any guess is added to `guesses`."""
    given = overrides.model_dump(include=PIXEL_SETTINGS, exclude_none=True)
    if "crop_fraction" in given:
        # A crop fraction needs a resize that crops, and applies to both sides.
        given.setdefault("resize", stated.resize if stated.resize in ("squash-crop", "border") else "crop")
        given["width_fraction"] = None
    result = replace(stated, **given)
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
