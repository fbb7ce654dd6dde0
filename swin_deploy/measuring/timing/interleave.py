"""Timing several contenders in turns, so that a change in the machine's load reaches all of them."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from swin_deploy.support.progress import track

Key = TypeVar("Key")
# Runs a contender once, and returns the milliseconds on each clock. There is always a clock named "wall".
Timed = Callable[[], dict[str, float]]

ROUNDS = 10
# A benchmark counts as noisy if any contender's `Timings.spread` is above this.
NOISY_SPREAD = 0.1
# A contender warms up for this many runs, or until this time has passed.
_WARM_UP_RUNS = 3
_WARM_UP_SECONDS = 2


@dataclass
class Timings:
    """All timed runs of one contender, grouped by round."""

    rounds: list[list[dict[str, float]]] = field(default_factory=list)

    def samples(self, clock: str = "wall") -> list[float]:
        return [run[clock] for runs in self.rounds for run in runs if clock in run]

    @property
    def median(self) -> float:
        return float(np.median(self.samples()))

    @property
    def round_medians(self) -> np.ndarray:
        return np.array([np.median([run["wall"] for run in runs]) for runs in self.rounds])

    @property
    def spread(self) -> float:
        """The interquartile range of the rounds' medians, as a share of the overall median."""
        low, high = np.percentile(self.round_medians, [25, 75])
        return float(high - low) / self.median


def wall_clock(call: Callable[[], object]) -> Timed:
    """Make a contender of a function."""

    def timed() -> dict[str, float]:
        start = time.perf_counter()
        call()
        return {"wall": 1e3 * (time.perf_counter() - start)}

    return timed


def interleave(contenders: Mapping[Key, Timed], seconds: float, rounds: int = ROUNDS) -> dict[Key, Timings]:
    """Give each contender about `seconds` of timed runs, and at least one run a round."""
    for run in contenders.values():
        deadline = time.perf_counter() + _WARM_UP_SECONDS
        for _ in range(_WARM_UP_RUNS):
            run()
            if time.perf_counter() > deadline:
                break
    timings = {key: Timings() for key in contenders}
    order = list(contenders)
    for _ in track(range(rounds), "Timing"):
        for key in order:
            _fall_quiet()
            contenders[key]()  # Wakes its threads and refills the caches.
            runs = [contenders[key]()]
            deadline = time.perf_counter() + seconds / rounds
            while time.perf_counter() < deadline:
                runs.append(contenders[key]())
            timings[key].rounds.append(runs)
        order.reverse()
    return timings


def _fall_quiet() -> None:
    """Wait, for a second at most, until the last contender's idle threads have stopped spinning."""
    for _ in range(50):
        used = time.process_time()
        time.sleep(0.02)
        if time.process_time() - used < 0.002:
            return
