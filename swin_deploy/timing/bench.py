"""Benchmarking bundles side by side, and beside eager PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from swin_deploy.bundle.store import Bundle
from swin_deploy.errors import InputError, SwinDeployError, first_line
from swin_deploy.gpu.device import find_gpu
from swin_deploy.images.feed import Feed, ImageBatch
from swin_deploy.runners import default_provider, open_runner
from swin_deploy.support.progress import step
from swin_deploy.timing.eager import EagerContender
from swin_deploy.timing.footprint import measure_footprint
from swin_deploy.timing.hardware import describe_cpu, usable_cores
from swin_deploy.timing.interleave import NOISY_SPREAD, Timed, Timings, interleave
from swin_deploy.values.spec import Size

EAGER = "eager PyTorch"


@dataclass(frozen=True)
class Settings:
    """Empty `batches` means each bundle's own, and empty `threads` all cores. `max_regression` is in percent.

    With no `size`, each bundle runs at its own.
    """

    batches: Sequence[int] = ()
    threads: Sequence[int] = ()
    provider: str | None = None
    kernels: bool = True
    eager: bool = True
    seconds: float = 3.0
    max_regression: float = 10.0
    size: Size | None = None


@dataclass(frozen=True)
class Row:
    """One contender at one setting. Times are milliseconds; the two GPU ones come from CUDA events."""

    name: str
    path: str
    batch: int
    threads: int
    p50: float
    p90: float
    p99: float
    images_per_second: float
    spread: float
    samples: list[float]
    speedup_over_eager: float | None
    gpu_with_copies_p50: float | None
    gpu_compute_p50: float | None
    load_seconds: float | None
    peak_memory_mb: float | None
    size: Size | None = None


@dataclass
class Benchmark:
    hardware: dict[str, Any]
    results: list[Row] = field(default_factory=list)
    winners: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    regressions: list[str] = field(default_factory=list)


def run_benchmark(bundles: Sequence[Bundle], settings: Settings, baseline: Bundle | None = None) -> Benchmark:
    """Sweep batch sizes and thread counts. Eager PyTorch is the first bundle's source."""
    named = {str(bundle.path): bundle for bundle in bundles}
    if baseline:
        named[f"{baseline.path} (baseline)"] = baseline
    batches = settings.batches or sorted({bundle.manifest.signature.batch.opt for bundle in bundles})
    _check_batches(named, batches, baseline)
    sizes = {name: bundle.manifest.signature.at(settings.size).size for name, bundle in named.items()}
    sizes[EAGER] = sizes[str(bundles[0].path)]
    on_gpu = any((settings.provider or default_provider(bundle)) != "cpu" for bundle in named.values())
    gpu = find_gpu() if on_gpu else None
    benchmark = Benchmark(describe_cpu() | {"gpu": gpu and gpu[0]})

    eager = None
    for threads in settings.threads or [usable_cores()]:
        with ExitStack() as stack:
            options: dict[str, Any] = {"threads": threads, "provider": settings.provider, "kernels": settings.kernels}
            runners = {name: stack.enter_context(open_runner(bundle, **options)) for name, bundle in named.items()}
            if settings.eager and not benchmark.results:
                try:
                    eager = EagerContender(bundles[0], on_gpu, settings.size)
                except SwinDeployError as error:
                    benchmark.warnings.append(f"Eager PyTorch was not timed: {first_line(error)}.")
            if eager:
                stack.callback(eager.restore_threads)
            for batch in batches:
                taking = {name: bundle for name, bundle in named.items() if batch in bundle.manifest.signature.batch}
                benchmark.warnings += [f"{name} does not take batch {batch}." for name in named if name not in taking]
                contenders: dict[str, Timed] = {
                    name: partial(runners[name].timed, _images(bundle, batch, settings.size).graph_input)
                    for name, bundle in taking.items()
                }
                if eager:
                    contenders[EAGER] = eager.timed(_images(bundles[0], batch, settings.size).eager_input, threads)
                with step(f"Timing batch {batch} on {threads} thread{'s' * (threads > 1)}"):
                    timings = interleave(contenders, settings.seconds)
                for name in timings:
                    if eager and name == EAGER:
                        row = _row(name, eager.name, batch, threads, timings, (None, None))
                    else:
                        footprint = measure_footprint(named[name].path, batch, settings.size, **options)
                        row = _row(name, runners[name].path, batch, threads, timings, footprint)
                    benchmark.results.append(replace(row, size=sizes[name]))
                timings.pop(EAGER, None)
                _judge(
                    benchmark, timings, batch, threads, list(named)[-1] if baseline else None, settings.max_regression
                )
    return benchmark


def _check_batches(named: dict[str, Bundle], batches: Sequence[int], baseline: Bundle | None) -> None:
    ranges = {name: bundle.manifest.signature.batch for name, bundle in named.items()}
    for name, allowed in ranges.items():
        refused = [batch for batch in batches if batch not in allowed]
        unwanted = [batch for batch in refused if not any(batch in other for other in ranges.values())]
        if refused and (unwanted or len(refused) == len(batches) or named[name] is baseline):
            raise InputError(
                f"{name} was exported with --batch {allowed} and does not take batch {(unwanted or refused)[0]}. "
                "Change --batch, or export with a range such as 1:8:32."
            )


def _images(bundle: Bundle, batch: int, size: Size | None) -> ImageBatch:
    feed = Feed.of(None, bundle.manifest.signature.at(size), bundle.manifest.preprocessing)
    one = next(feed.singles("Images"))
    return ImageBatch(one.names * batch, one.graph_input.repeat(batch, 0), one.eager_input.repeat(batch, 0))


def _row(
    name: str,
    path: str,
    batch: int,
    threads: int,
    timings: dict[str, Timings],
    footprint: tuple[float | None, float | None],
) -> Row:
    own = timings[name]
    p50, p90, p99 = np.percentile(own.samples(), [50, 90, 99]).tolist()
    with_copies, compute = (float(np.median(s)) if (s := own.samples(c)) else None for c in ("with_copies", "compute"))
    speedup = timings[EAGER].median / p50 if EAGER in timings else None
    throughput = 1e3 * batch / float(np.mean(own.samples()))
    samples = [round(sample, 4) for sample in own.samples()]
    return Row(
        name,
        path,
        batch,
        threads,
        p50,
        p90,
        p99,
        throughput,
        own.spread,
        samples,
        speedup,
        with_copies,
        compute,
        *footprint,
    )


def _judge(
    benchmark: Benchmark, timings: dict[str, Timings], batch: int, threads: int, baseline: str | None, allowed: float
) -> None:
    """Name the winner, warn of noise, and compare with the baseline."""
    setting = f"batch {batch}, threads {threads}"
    if (spread := max(own.spread for own in timings.values())) > NOISY_SPREAD:
        benchmark.warnings.append(
            f"The machine is noisy at {setting}: times drift by {spread:.0%} between rounds, so smaller differences "
            "mean little. Stop other work, or raise --seconds."
        )
    first, *others = sorted(timings, key=lambda name: timings[name].median)
    if others:
        won = np.mean(timings[first].round_medians < timings[others[0]].round_medians)
        ratio = timings[others[0]].median / timings[first].median
        benchmark.winners.append(
            {
                "batch": batch,
                "threads": threads,
                "name": first,
                "over": others[0],
                "ratio": ratio,
                "clear": bool(won >= 0.9),
            }
        )
    for name, own in timings.items():
        if baseline and (slower := 100 * (own.median / timings[baseline].median - 1)) > allowed:
            benchmark.regressions.append(
                f"{name} is {slower:.0f}% slower than the baseline at {setting}; {allowed:g}% is allowed."
            )
