"""Keeping the fewest layers in FP16 that meet the limit."""

from __future__ import annotations

import bisect
import functools

from swin_deploy.calibration.scales import LayerScales
from swin_deploy.calibration.simulate import Simulator
from swin_deploy.errors import GateError
from swin_deploy.images.feed import Feed
from swin_deploy.support.progress import log
from swin_deploy.values.measures import Tally


def choose_fallback(
    model: Simulator, held_out: Feed, layers: dict[str, LayerScales], min_sqnr: float
) -> tuple[list[str], float]:
    """The shortest run of most sensitive layers whose removal from INT8 is enough, and the SQNR then."""
    ranking = sorted(layers, key=lambda name: -layers[name].sensitivity)
    quantised = {name: model.quantised(name, scales) for name, scales in layers.items()}
    references = [model.run(image.eager_input, {}) for image in held_out.singles("Held-out reference")]

    @functools.cache
    def sqnr_without(count: int) -> float:
        tally, chosen = Tally(), {name: quantised[name] for name in ranking[count:]}
        for image, reference in zip(held_out.singles("Held-out images"), references, strict=True):
            tally.add(image.names, reference, model.run(image.eager_input, chosen))
        log.info("  %d of %d layers in INT8: %.1f dB", len(chosen), len(layers), tally.sqnr)
        return tally.sqnr

    # The answer is usually small, so double up to it before bisecting.
    low, high, last = 0, 0, len(ranking) - 1
    while sqnr_without(high) < min_sqnr:
        if high == last:
            raise GateError(
                f"Even one INT8 layer gives {sqnr_without(high):.1f} dB, below {min_sqnr:g}. "
                "Lower --calibration-sqnr, or use --precision fp16."
            )
        low, high = high + 1, min(2 * high + 2, last)
    count = bisect.bisect_left(range(high), True, lo=low, key=lambda n: sqnr_without(n) >= min_sqnr)
    return ranking[:count], sqnr_without(count)
