"""The search for the precision plan: the fewest layers to keep out of INT8 for the model to meet a limit."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence

from swin_deploy.bundle.precision_plan import LayerPlan
from swin_deploy.calibration.rounding import BundleRounding
from swin_deploy.calibration.scales import LayerScales
from swin_deploy.calibration.simulate import Simulation
from swin_deploy.errors import GateError
from swin_deploy.images.feed import Feed
from swin_deploy.making.parts.base import Part
from swin_deploy.serving.runners.checks.tally import Tally
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.support.progress import log

# Room for other images than those that were measured.
_MARGIN_DB = 5
_SHARP_IMAGES = 8
_CHEAP_SHARE = 0.03
# In 16 bits a weight takes four bytes, as the kernels keep a converted copy of it. In INT8 it takes one.
_MOST_CHEAP_WEIGHTS = 2**23


def fewest(most: int, is_enough: Callable[[int], bool]) -> int | None:
    """The least count from 0 to `most` that is enough, if any is. Each search for a plan ranks its layers for this."""
    # The answer is usually small, so double up to it before bisecting.
    low = 0
    high = 0
    while not is_enough(high):
        if high == most:
            return None
        low = high + 1
        high = min(2 * high + 2, most)
    return bisect.bisect_left(range(high), True, lo=low, key=is_enough)


def _fewest_wide_layers(
    model: Simulation,
    images: Feed,
    groups: Sequence[Sequence[str]],
    run: Callable[[Array, list[str]], Arrays],
    min_sqnr: float,
) -> tuple[list[str], float]:
    """The layers of the fewest leading `groups` that reach `min_sqnr`, or else of all, and the SQNR then.

    run(image, wide) simulates the model with the layers in `wide` kept out of INT8.
    """
    references = [model.run(image.eager_input, {}) for image in images.singles("Reference")]

    def leading(count: int) -> list[str]:
        return [name for group in groups[:count] for name in group]

    @functools.cache
    def sqnr_with(count: int) -> float:
        tally = Tally()
        wide = leading(count)
        for image, reference in zip(images.singles("Simulating"), references, strict=True):
            rows = len(next(iter(reference.values())))
            tally.add(image.names * rows, reference, run(image.eager_input, wide))
        log.info("  %d of %d layers in INT8: %.1f dB", len(model.layers) - len(wide), len(model.layers), tally.sqnr)
        return tally.sqnr

    count = fewest(len(groups), lambda count: sqnr_with(count) >= min_sqnr)
    if count is None:
        count = len(groups)
    return leading(count), sqnr_with(count)


def choose_fallback(
    model: Simulation, held_out: Feed, layers: dict[str, LayerScales], min_sqnr: float
) -> tuple[list[str], float]:
    """With calibrated scales: widen the layers one by one, in the order of their measured sensitivity."""
    ranking = sorted(layers, key=lambda name: -layers[name].sensitivity)
    quantised = {name: model.quantised(name, scales) for name, scales in layers.items()}

    def run(image: Array, wide: list[str]) -> Arrays:
        return model.run(image, {name: layer for name, layer in quantised.items() if name not in wide})

    wide, sqnr = _fewest_wide_layers(model, held_out, [[name] for name in ranking[:-1]], run, min_sqnr)
    if sqnr < min_sqnr:
        raise GateError(
            f"Even one INT8 layer gives {sqnr:.1f} dB, below {min_sqnr:g}. "
            "Lower --calibration-sqnr, or use --precision fp16."
        )
    return wide, sqnr


def choose_wide_parts(model: Simulation, images: Feed, min_sqnr: float) -> list[str]:
    """With dynamic scales: widen the parts that magnify errors, and then those before them, a third at a time.

    V2 multiplies each cosine by a learned scale of up to 100. Attention then nearly picks one key, and magnifies the
    rounding of every part before it. The earliest parts go first, as their errors are magnified most often.
    """
    parts = [part for each in model.submodules for part in each.parts if part.layers]
    sharp = [part for part in parts if part.magnifies_errors]
    before = parts[: parts.index(sharp[-1])]
    thirds = (before[len(before) * i // 3 : len(before) * (i + 1) // 3] for i in range(3))
    groups = [sharp, *([part for part in third if not part.magnifies_errors] for third in thirds)]
    plan: LayerPlan = {}
    rounding = BundleRounding(plan)

    def run(image: Array, wide: list[str]) -> Arrays:
        plan.update({name: "fp16" if name in wide else "int8" for name in model.layers})
        return model.run_with(image, rounding)

    names = [[layer.name for part in group for layer in part.layers] for group in groups]
    wide, _ = _fewest_wide_layers(model, images.spread(_SHARP_IMAGES), names, run, min_sqnr + _MARGIN_DB)
    return wide


def cheap_layers(parts: Sequence[Part], share: float = _CHEAP_SHARE) -> frozenset[str]:
    """The layers of a trace that keep 16 bits: any that cannot have 8, and the smallest, up to this share of the work.

    Small layers often compute coordinates or the last scores, where rounding costs much and INT8 saves nothing. A very
    large layer on a small map does little work too, but it keeps 16 bits only with a larger share than the default.
    """
    wide = [name for part in parts if not part.layers for name in part.layer_names]
    candidates = sorted((part for part in parts if part.layers), key=lambda part: part.work)
    allowance = share * sum(part.work for part in candidates)
    for part, spent in zip(candidates, itertools.accumulate(part.work for part in candidates), strict=True):
        is_heavy = sum(layer.weight.size for layer in part.layers) > _MOST_CHEAP_WEIGHTS
        if spent <= allowance and (share > _CHEAP_SHARE or not is_heavy):
            wide += part.layer_names
    return frozenset(wide)
