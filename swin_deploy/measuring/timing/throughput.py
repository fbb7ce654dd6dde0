"""Finds the split of the cores into sessions and threads that scores the most images a second."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from swin_deploy.bundle.store import Bundle
from swin_deploy.errors import InputError
from swin_deploy.measuring.timing.bench import Settings, batches_to_time, synthetic_batch
from swin_deploy.measuring.timing.footprint import measure_footprint
from swin_deploy.serving.runners import open_runner
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.runners.routes import choose_route
from swin_deploy.support.arrays import Array
from swin_deploy.support.hardware import describe_cpu, memory_limit, usable_cores
from swin_deploy.support.progress import log, track


@dataclass(frozen=True)
class Split:
    """The results of `sessions` that run at once, with `threads` each. `p50` is one run's milliseconds."""

    name: str
    batch: int
    sessions: int
    threads: int
    images_per_second: float
    p50: float


@dataclass(frozen=True)
class Throughput:
    """All results of `bench --throughput`, and the best for each bundle. Its fields are the keys of the JSON."""

    hardware: dict[str, Any]
    results: list[Split]
    best: list[Split]


def splits_of(cores: int) -> list[tuple[int, int]]:
    """Sessions, and the threads of each. Up to an eighth of the cores may stay idle, as some counts are prime."""
    most_threads = {cores // threads: threads for threads in range(1, cores + 1)}  # For each number of sessions.
    fewest_busy = cores * 7 / 8
    return [(sessions, threads) for sessions, threads in most_threads.items() if sessions * threads >= fewest_busy]


def find_best_splits(bundles: Sequence[Bundle], settings: Settings) -> Throughput:
    """`settings.threads` has the number of cores to share out."""
    if any(choose_route(bundle.manifest.recipe, settings.provider).on_gpu for bundle in bundles):
        raise InputError("--throughput shares out the cores of the CPU. Add --provider cpu, or leave it out.")
    batches = batches_to_time(bundles, settings)
    splits = list(dict.fromkeys(split for cores in settings.threads or [usable_cores()] for split in splits_of(cores)))
    results = []
    best = []
    for bundle in bundles:
        taken = [batch for batch in batches if batch in bundle.manifest.signature.batch]
        own = list(_time_splits(bundle, _that_fit(splits, bundle, max(taken), settings), taken, settings))
        results += own
        best.append(max(own, key=lambda split: split.images_per_second))
    return Throughput(describe_cpu() | {"gpu": None}, results, best)


def _that_fit(splits: list[tuple[int, int]], bundle: Bundle, batch: int, settings: Settings) -> list[tuple[int, int]]:
    """Each session is taken to need what a process with one session does. There is always room for one."""
    _, peak_mb = measure_footprint(
        bundle.path, batch, settings.size, provider=settings.provider, kernels=settings.kernels
    )
    if peak_mb is None:
        return splits
    most = max(int(memory_limit() / 1e6 / peak_mb), 1)
    fitting = [(sessions, threads) for sessions, threads in splits if sessions <= most]
    if fitting != splits:
        log.warning("More than %d sessions of %s may not fit in memory, and are not timed.", most, bundle.path)
    return fitting


def _time_splits(
    bundle: Bundle, splits: list[tuple[int, int]], batches: list[int], settings: Settings
) -> Iterator[Split]:
    """Memory may hold only one split's sessions. So the splits go forth and back, which cancels a drift in load."""
    images = {batch: synthetic_batch(bundle.manifest, batch, settings.size).graph_input for batch in batches}
    latencies: dict[tuple[int, int, int], list[list[float]]] = defaultdict(list)
    for sessions, threads in track([*splits, *reversed(splits)], f"Timing {bundle.path}"):
        opened = partial(open_runner, bundle, threads, settings.provider, settings.kernels)
        with ExitStack() as stack:
            runners = [stack.enter_context(opened()) for _ in range(sessions)]
            for batch in batches:
                latencies[batch, sessions, threads] += _run_together(runners, images[batch], settings.seconds / 2)
    for (batch, sessions, threads), of_each_session in latencies.items():
        runs_per_second = sessions * statistics.mean(1e3 / statistics.mean(own) for own in of_each_session)
        p50 = statistics.median(latency for own in of_each_session for latency in own)
        yield Split(str(bundle.path), batch, sessions, threads, batch * runs_per_second, p50)


def _run_together(runners: list[Runner], images: Array, seconds: float) -> list[list[float]]:
    """The milliseconds of each runner's runs, with all of them running at once."""

    def run_until(runner: Runner, deadline: float) -> list[float]:
        latencies = [runner.timed(images)["wall"]]
        while time.perf_counter() < deadline:
            latencies.append(runner.timed(images)["wall"])
        return latencies

    with ThreadPoolExecutor(len(runners)) as pool:
        list(pool.map(lambda runner: runner.timed(images), runners))  # The first run packs weights and takes memory.
        return list(pool.map(partial(run_until, deadline=time.perf_counter() + seconds), runners))
