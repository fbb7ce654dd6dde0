"""The preprocessing, after the user's flags."""

from __future__ import annotations

import math
from dataclasses import replace

from swin_deploy.errors import InputError
from swin_deploy.values.guesses import Guess
from swin_deploy.values.options import Overrides
from swin_deploy.values.spec import Preprocessing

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
# A mean or deviation may pass 1 by a little. One on a scale of 0 to 255 passes this.
_LARGEST_STATISTIC = 2


def overridden(stated: Preprocessing, channels: int, overrides: Overrides, guesses: list[str]) -> Preprocessing:
    given = overrides.model_dump(include=PIXEL_SETTINGS, exclude_none=True)
    if "crop_fraction" in given:
        cropping = stated.resize in ("squash-crop", "border")
        given |= {
            "resize": given.get("resize", stated.resize if cropping else "crop"),
            "width_fraction": None,
        }
    result = replace(stated, **given)
    for name in ("mean", "std"):
        values = getattr(result, name)
        if not values or not all(math.isfinite(value) and (name == "mean" or value > 0) for value in values):
            raise InputError(f"Images cannot be normalised with the {name} {values}. Give another with --{name}.")
        if len(values) not in (1, channels) and name in given:
            raise InputError(f"--{name} has {len(values)} numbers for {channels} channels.")
        if max(map(abs, values)) > _LARGEST_STATISTIC:
            raise InputError(
                f"The {name} {', '.join(f'{value:g}' for value in values)} is not on a scale of 0 to 1. "
                f"Give --{name} divided by 255, or by the --full-scale of deeper images."
            )
        if len(values) == channels:
            continue
        if len(values) > 1:
            guesses.append(Guess(f"all {channels} channels use the average RGB {name} (--{name})", "pixels"))
        given[name] = (sum(values) / len(values),) * channels
    return replace(result, **given)
