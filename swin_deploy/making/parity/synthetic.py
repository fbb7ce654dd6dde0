"""Synthetic images may lie far from all that a model knows. They alone must not refuse one that suits real images."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from swin_deploy.bundle.parity_report import StageResult
from swin_deploy.errors import InputError
from swin_deploy.images.feed import Feed
from swin_deploy.making.parity.compare import expected_outputs
from swin_deploy.making.parity.cut_feeds import in_place_of
from swin_deploy.making.whole.eager.forward import ForwardFailure
from swin_deploy.serving.runners.checks.tally import Tally
from swin_deploy.support.arrays import Array, Arrays

# A change to a normalised image that is large enough to be rounded otherwise, and small enough to act linearly.
_NUDGE = 3e-3
# A trace that lacks a step of the model has less than this, where the step acts.
_MISSING_STEP_DB = 20.0
# A model whose own rounding leaves less than this cannot show whether a block is right.
_STEADY_DB = 50.0
# One nudge is not all the roundings of a graph, which may move the outputs this much more.
_ROOM_DB = 15.0


def synthetic_or_real(check: Callable[[Feed], list[StageResult]], synthetic: Feed, real: Feed) -> list[StageResult]:
    """A check on synthetic images. If that fails and there are `real` ones, they decide it, at the same sizes."""
    if not real.root:
        return check(synthetic)
    try:
        stages = check(synthetic)
        if all(stage.status != "failed" for stage in stages):
            return stages
    except InputError:  # The model or the graph gives no answer for them.
        pass
    stages = check(in_place_of(synthetic, real))
    return [replace(stage, detail=f"{stage.detail}; on your images, as synthetic ones failed") for stage in stages]


def is_excused(sqnr: float, reference: Callable[[Array], Arrays], feed: Feed) -> bool:
    """Whether a float32 graph that passes on real images may have only this SQNR on synthetic ones."""
    return sqnr >= _MISSING_STEP_DB or _rounding_explains(sqnr, reference, feed)


def _rounding_explains(sqnr: float, reference: Callable[[Array], Arrays], feed: Feed) -> bool:
    """Whether the reference's own rounding on these images is about that loud, or it gives NaN for them.

    Each image is nudged both ways. Without rounding, the mean of those two results would be the image's own.
    """
    signature = feed.signature
    smooth = [name for name in signature.outputs if not signature.port(name).after_choice]
    random = np.random.default_rng(0)
    tally = Tally()
    for batch in feed.singles("Nudging"):
        nudge = random.uniform(-_NUDGE, _NUDGE, batch.eager_input.shape).astype(np.float32)
        below, wanted, above = (
            expected_outputs(reference, replace(batch, eager_input=batch.eager_input + sign * nudge), signature)
            for sign in (-1, 0, 1)
        )
        if any(output.size and np.isnan(output).all() for output in wanted.values()):
            return True
        floats = [name for name in smooth if wanted[name].dtype.kind == "f"]
        means = {name: (below[name] + above[name]) / 2 for name in floats}
        tally.add_comparable(batch.names, {name: wanted[name] for name in floats}, means)
    return tally.sqnr <= sqnr + _ROOM_DB


def is_unsuited(reference: Callable[[Array], Arrays], feed: Feed) -> bool:
    """Whether not even float32 could be held to a block's limit on these images, or the model refuses them."""
    try:
        return _rounding_explains(_STEADY_DB, reference, feed)
    except ForwardFailure:
        return True
