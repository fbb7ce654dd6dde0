"""Choosing the traced layers that the model can afford in INT8."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Collection, Sequence

from swin_deploy.support.progress import log, track

# With these layers in INT8: how many dB each figure lies above what is wanted of it.
Trial = Callable[[Collection[str]], dict[str, float]]

# A figure that the Swin's own INT8 leaves with no room may still lose this much.
_SLACK_DB = 0.5


def affordable_layers(names: Sequence[str], trial: Trial, quick_trial: Trial) -> list[str]:
    """All the layers but the fewest sensitive ones. `quick_trial`, on fewer images, measures each layer alone."""
    floors = {figure: min(0, room - _SLACK_DB) for figure, room in trial(()).items()}

    @functools.cache
    def misses(layers: frozenset[str]) -> bool:
        rooms = trial(layers)
        missed = [figure for figure, room in rooms.items() if room < floors.get(figure, 0)]
        verdict = f"too little room in {missed[0]}" if missed else "within the limits"
        log.info("  %d of %d traced layers in INT8: %s", len(layers), len(names), verdict)
        return bool(missed)

    if not misses(frozenset(names)):
        return list(names)
    noise = {name: sum(10 ** (-room / 10) for room in quick_trial([name]).values()) for name in track(names, "Layers")}
    ranking = sorted(names, key=noise.__getitem__)
    count = bisect.bisect_left(range(1, len(names)), True, key=lambda count: misses(frozenset(ranking[:count])))
    return [name for name in names if name in ranking[:count]]
