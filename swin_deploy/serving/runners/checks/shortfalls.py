"""The limits that a comparison of outputs must meet, for the gate and for a runner's first load."""

from __future__ import annotations

import numpy as np

from swin_deploy.bundle.signature import Port, Signature
from swin_deploy.serving.runners.checks.tally import Tally
from swin_deploy.support.arrays import Array

# One image may fall this far below the limit on all of them together.
IMAGE_ALLOWANCE_DB = 15.0
# What varies between images is only a part of an output, so its limit is this much lower, and at most the second.
_VARIATION_ALLOWANCE_DB = 9.0
_HIGHEST_VARIATION_LIMIT_DB = 20.0
# The sorted values of fewer than this, or of integers, can change altogether when one tie tips.
_FEWEST_SORTED_VALUES = 16


def variation_limit(min_sqnr: float) -> float:
    return min(min_sqnr - _VARIATION_ALLOWANCE_DB, _HIGHEST_VARIATION_LIMIT_DB)


def judged_variations(tally: Tally, signature: Signature, scores: str | None) -> dict[str, float]:
    """The SQNR of what varies between images, in the outputs that should vary."""
    variations = tally.variations
    if not (variations and signature.inputs):
        return variations
    # An output such as a prompt's embedding mostly follows the other inputs, which the gate holds still.
    best = max(variations, key=lambda name: variations[name])
    return {name: sqnr for name, sqnr in variations.items() if name in (best, "logits", scores)}


def sorted_values_tell(port: Port, stored: Array) -> bool:
    """Whether an output that follows a selection is worth comparing by its sorted values, [images, values]."""
    return port.dtype.startswith("float") and stored.shape[1] >= _FEWEST_SORTED_VALUES


def shortfalls(tally: Tally, limit: float, variations: dict[str, float]) -> list[str]:
    """What misses its limit: an output, or else one image, or else what varies between images."""
    outputs = {name: sqnr for name, sqnr in tally.outputs.items() if name not in tally.unseen}
    if low := [f"{name} has {sqnr:.1f} dB, below {limit:g}" for name, sqnr in outputs.items() if sqnr < limit]:
        return low
    worst = tally.worst_first()[0]
    if worst.sqnr < limit - IMAGE_ALLOWANCE_DB:
        return [f"{worst.name} has {worst.sqnr:.1f} dB, below {limit - IMAGE_ALLOWANCE_DB:g} for one image"]
    return [
        f"what varies between images in {name} has {sqnr:.1f} dB, below {variation_limit(limit):g}"
        for name, sqnr in variations.items()
        if sqnr < variation_limit(limit)
    ]


def without_worst(reference: Array, output: Array, share: float) -> Array:
    """[images, values], with this share of each image's values, the furthest from the reference, set to it."""
    count = int(share * reference.shape[1])
    if not count or reference.shape != output.shape:
        return output
    with np.errstate(invalid="ignore"):
        distance = np.where(reference == output, 0, np.abs(reference.astype(np.float64) - output))
    # A NaN is no near tie, so it is never among those that are forgiven.
    worst = np.argsort(np.nan_to_num(distance, nan=-1), axis=1)[:, -count:]
    result = output.copy()
    np.put_along_axis(result, worst, np.take_along_axis(reference, worst, 1), 1)
    return result
