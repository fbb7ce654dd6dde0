"""Times bundles against each other and against eager PyTorch. Each thing that is timed is a contender."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.store import Bundle
from swin_deploy.errors import InputError, SwinDeployError, first_line
from swin_deploy.images.feed import Feed, ImageBatch
from swin_deploy.measuring.timing.eager import EagerContender
from swin_deploy.measuring.timing.footprint import measure_footprint
from swin_deploy.measuring.timing.interleave import NOISY_SPREAD, Timed, Timings, interleave
from swin_deploy.measuring.timing.profile import KindTime, profile
from swin_deploy.serving.gpu.device import find_gpu
from swin_deploy.serving.runners import open_runner
from swin_deploy.serving.runners.routes import choose_route
from swin_deploy.support.arrays import Size
from swin_deploy.support.hardware import describe_cpu, usable_cores
from swin_deploy.support.progress import step

EAGER = "eager PyTorch"
# The fastest contender is a clear winner if it also beats the second in this share of the rounds.
_CLEAR_SHARE = 0.9


@dataclass(frozen=True)
class Settings:
    """What to time, and for how long.

    With no `batches` or no `size`, each bundle runs at its own. With no `threads`, all cores are used.
    `max_regression` is in percent. `model` is where the first bundle's source is now, if it has moved.
    """

    batches: Sequence[int] = ()
    threads: Sequence[int] = ()
    provider: str | None = None
    kernels: bool = True
    eager: bool = True
    seconds: float = 3.0
    max_regression: float = 10.0
    size: Size | None = None
    profile: bool = False
    model: str | None = None


@dataclass(frozen=True)
class Row:
    """The results of one contender at one batch size and thread count.

    Latencies are in milliseconds, and the two for the GPU come from CUDA events. `path` describes how the contender
    ran, such as "ONNX Runtime CPU". `spread` says how much its rounds differ: see `Timings.spread`.
    `profile` has the time of each kind of node, if that was asked for.
    """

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
    profile: list[KindTime] | None = None


@dataclass
class Benchmark:
    """All results of one `bench` run. Its fields are the keys of `bench --json`."""

    hardware: dict[str, Any]
    results: list[Row] = field(default_factory=list)
    winners: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    regressions: list[str] = field(default_factory=list)


def run_benchmark(bundles: Sequence[Bundle], settings: Settings, baseline: Bundle | None = None) -> Benchmark:
    """Time every combination of batch size and thread count. Eager PyTorch runs the first bundle's source model."""
    named = {str(bundle.path): bundle for bundle in bundles}
    baseline_name = None
    if baseline:
        baseline_name = f"{baseline.path} (baseline)"
        named[baseline_name] = baseline
    batches = batches_to_time(bundles, settings)
    if baseline:
        _check_batches([baseline], batches)
    sizes = {name: bundle.manifest.signature.at(settings.size).size for name, bundle in named.items()}
    sizes[EAGER] = sizes[str(bundles[0].path)]
    on_gpu = any(choose_route(bundle.manifest.recipe, settings.provider).on_gpu for bundle in named.values())
    if settings.profile and on_gpu:
        raise InputError("--profile times the nodes on the CPU. Add --provider cpu, or leave it out.")
    gpu = find_gpu() if on_gpu else None
    benchmark = Benchmark(describe_cpu() | {"gpu": gpu[0] if gpu else None})

    eager = None
    for threads in settings.threads or [usable_cores()]:
        with ExitStack() as stack:
            options: dict[str, Any] = {"threads": threads, "provider": settings.provider, "kernels": settings.kernels}
            runners = {name: stack.enter_context(open_runner(bundle, **options)) for name, bundle in named.items()}
            if settings.eager and not benchmark.results:
                try:
                    eager = EagerContender(bundles[0], on_gpu, settings.size, settings.model)
                except SwinDeployError as error:
                    benchmark.warnings.append(f"Eager PyTorch was not timed: {first_line(error)}.")
            if eager:
                stack.callback(eager.restore_threads)
            for batch in batches:
                taking = {name: bundle for name, bundle in named.items() if batch in bundle.manifest.signature.batch}
                benchmark.warnings += [f"{name} does not take batch {batch}." for name in named if name not in taking]
                contenders: dict[str, Timed] = {}
                for name, bundle in taking.items():
                    images = synthetic_batch(bundle.manifest, batch, settings.size).graph_input
                    contenders[name] = partial(runners[name].timed, images)
                if eager:
                    tensor = synthetic_batch(bundles[0].manifest, batch, settings.size).eager_input
                    contenders[EAGER] = eager.timed(tensor, threads)
                unit = "thread" if threads == 1 else "threads"
                with step(f"Timing batch {batch} on {threads} {unit}"):
                    timings = interleave(contenders, settings.seconds)
                for name in timings:
                    if eager and name == EAGER:
                        row = _row(name, eager.name, batch, threads, timings, (None, None))
                    else:
                        footprint = measure_footprint(named[name].path, batch, settings.size, **options)
                        row = _row(name, runners[name].path, batch, threads, timings, footprint)
                        if settings.profile:
                            images = synthetic_batch(named[name].manifest, batch, settings.size).graph_input
                            row = replace(row, profile=profile(named[name], images, threads, settings.kernels))
                    benchmark.results.append(replace(row, size=sizes[name]))
                timings.pop(EAGER, None)
                _warn_of_noise(benchmark, timings, batch, threads)
                _name_winner(benchmark, timings, batch, threads)
                if baseline_name:
                    _find_regressions(benchmark, timings, batch, threads, baseline_name, settings.max_regression)
    return benchmark


def batches_to_time(bundles: Sequence[Bundle], settings: Settings) -> Sequence[int]:
    batches = settings.batches or sorted({bundle.manifest.signature.batch.opt for bundle in bundles})
    _check_batches(bundles, batches)
    return batches


def _check_batches(bundles: Sequence[Bundle], batches: Sequence[int]) -> None:
    """Every batch size needs a bundle that takes it, and every bundle a batch size."""
    ranges = [bundle.manifest.signature.batch for bundle in bundles]
    for bundle, allowed in zip(bundles, ranges, strict=True):
        refused = [batch for batch in batches if batch not in allowed]
        refused_by_all = [batch for batch in refused if not any(batch in other for other in ranges)]
        if refused_by_all or len(refused) == len(batches):
            batch = (refused_by_all or refused)[0]
            if bundle.manifest.signature.looped:
                raise InputError(f"The graph of {bundle.path} takes one image at a time. Time it with --batch 1.")
            raise InputError(
                f"{bundle.path} was exported with --batch {allowed} and does not take batch {batch}. "
                "Change --batch, or export with a range such as 1:8:32."
            )


def synthetic_batch(manifest: Manifest, batch: int, size: Size | None = None) -> ImageBatch:
    """A batch of copies of one synthetic image."""
    feed = Feed.of(None, manifest.signature.at(size), manifest.preprocessing)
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
    load_seconds, peak_memory_mb = footprint
    return Row(
        name=name,
        path=path,
        batch=batch,
        threads=threads,
        p50=p50,
        p90=p90,
        p99=p99,
        images_per_second=1e3 * batch / float(np.mean(own.samples())),
        spread=own.spread,
        samples=[round(sample, 4) for sample in own.samples()],
        speedup_over_eager=timings[EAGER].median / p50 if EAGER in timings else None,
        gpu_with_copies_p50=_median(own.samples("with_copies")),
        gpu_compute_p50=_median(own.samples("compute")),
        load_seconds=load_seconds,
        peak_memory_mb=peak_memory_mb,
    )


def _median(samples: list[float]) -> float | None:
    return float(np.median(samples)) if samples else None


def _warn_of_noise(benchmark: Benchmark, timings: dict[str, Timings], batch: int, threads: int) -> None:
    spread = max(own.spread for own in timings.values())
    if spread > NOISY_SPREAD:
        benchmark.warnings.append(
            f"The machine is noisy at batch {batch}, threads {threads}: times drift by {spread:.0%} between rounds, "
            "so smaller differences mean little. Stop other work, or raise --seconds."
        )


def _name_winner(benchmark: Benchmark, timings: dict[str, Timings], batch: int, threads: int) -> None:
    if len(timings) < 2:
        return
    first, second = sorted(timings, key=lambda name: timings[name].median)[:2]
    share_of_rounds_won = np.mean(timings[first].round_medians < timings[second].round_medians)
    benchmark.winners.append(
        {
            "batch": batch,
            "threads": threads,
            "name": first,
            "over": second,
            "ratio": timings[second].median / timings[first].median,
            "clear": bool(share_of_rounds_won >= _CLEAR_SHARE),
        }
    )


def _find_regressions(
    benchmark: Benchmark, timings: dict[str, Timings], batch: int, threads: int, baseline: str, allowed_percent: float
) -> None:
    for name, own in timings.items():
        slower_percent = 100 * (own.median / timings[baseline].median - 1)
        if slower_percent > allowed_percent:
            benchmark.regressions.append(
                f"{name} is {slower_percent:.0f}% slower than the baseline at batch {batch}, threads {threads}; "
                f"{allowed_percent:g}% is allowed."
            )
