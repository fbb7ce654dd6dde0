"""A prediction of how much faster an INT8 bundle would run on 8, 16 and 32 cores than on one.

The kernels cut their work as for that many threads, and one thread runs and times every task. Each task then goes to
the core that is free first. The prediction leaves out what cores cost each other: memory bandwidth, moving results
between their caches, and a lower clock. So a real CPU gains less.
"""

from __future__ import annotations

import ctypes
import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click
import numpy as np

import swin_deploy
from benchmarks import figures
from benchmarks.figures import Figure, digits
from benchmarks.repeat import Spread, repeat, repeats_option
from swin_deploy.bundle.signature import INPUT_NAME
from swin_deploy.bundle.store import MODEL, open_bundle
from swin_deploy.measuring.timing.profile import kind_of, node_times
from swin_deploy.serving.runners.onnxruntime import open_session
from swin_deploy.serving.runners.samples import read_examples
from swin_deploy.support.arrays import Arrays

CORES = (8, 16, 32)
WHOLE = "whole model"
# An assumption: what it takes ONNX Runtime to start its spinning threads on a loop, and to wait for the last.
BARRIER_SECONDS = 3e-6
_RUNS = 5
# A kind that takes less of the time on one core is not listed.
_LEAST_SHARE = 0.02
_Observer = ctypes.CFUNCTYPE(
    None,
    ctypes.c_char_p,
    ctypes.c_double,
    ctypes.c_size_t,
    ctypes.POINTER(ctypes.c_size_t),
    ctypes.POINTER(ctypes.c_double),
)


@dataclass(frozen=True)
class NodeWork:
    """One fused node's seconds on one thread: of each task of each loop, and of all that is outside its loops."""

    kind: str
    serial: float
    loops: list[list[float]]

    def seconds_on(self, cores: int) -> float:
        return self.serial + sum(loop_seconds(tasks, cores) for tasks in self.loops)


def loop_seconds(tasks: Sequence[float], cores: int) -> float:
    if cores == 1 or len(tasks) <= 1:
        return sum(tasks)
    free_at = [0.0] * cores
    for seconds in tasks:
        heapq.heapreplace(free_at, free_at[0] + seconds)
    return max(free_at) + BARRIER_SECONDS


def measure_work(model: Path, feeds: Arrays, threads: int) -> list[NodeWork]:
    """The fused nodes in the order in which they run, cut for these threads. Each task has its shortest time."""
    runs: list[list[tuple[str, list[int], list[float]]]] = []

    @_Observer
    def observe(name: bytes, seconds: float, loops: int, sizes: Sequence[int], tasks: Sequence[float]) -> None:
        own = list(tasks[: sum(sizes[:loops])])
        runs[-1].append((name.decode(), list(sizes[:loops]), [seconds - sum(own), *own]))

    session = open_session(model, threads=threads, fused=True)
    session.run(None, feeds)  # The first run also packs weights.
    library = ctypes.CDLL(str(swin_deploy.kernel_library_path()))
    library.swin_deploy_observe_tasks(observe)
    try:
        for _ in range(_RUNS):
            runs.append([])
            session.run(None, feeds)
    finally:
        library.swin_deploy_observe_tasks(None)
    nodes = []
    for calls in zip(*runs, strict=True):
        operator, sizes, _ = calls[0]
        serial, *tasks = np.min([seconds for _, _, seconds in calls], axis=0).tolist()
        ends = np.cumsum(sizes, dtype=int)
        nodes.append(
            NodeWork(kind_of(operator), serial, [tasks[end - n : end] for end, n in zip(ends, sizes, strict=True)])
        )
    return nodes


def predicted_seconds(folder: Path) -> dict[int, Counter[str]]:
    """By cores and by kind. ONNX Runtime's own nodes count with their time on one core, whatever the cores."""
    bundle = open_bundle(folder)
    signature = bundle.manifest.signature
    x = np.random.default_rng(0).random((signature.batch.min, *signature.input_shape)).astype(signature.input_type)
    feeds = {INPUT_NAME: x, **signature.repeated(read_examples(bundle), len(x))}
    others = sum(ms for operator, ms in node_times(bundle, x, 1).values() if kind_of(operator) == operator) / 1e3
    found = {}
    for cores in (1, *CORES):
        seconds = Counter[str]()
        for node in measure_work(folder / MODEL, feeds, cores):
            seconds[node.kind] += node.seconds_on(cores)
        seconds[WHOLE] = seconds.total() + others
        found[cores] = seconds
    return found


def predictions(name: str, runs: list[dict[int, Counter[str]]]) -> Iterator[Figure]:
    alone = runs[0][1]
    for kind, seconds in alone.most_common():
        for cores in CORES if seconds >= _LEAST_SHARE * alone[WHOLE] else ():
            spread = Spread.of(run[1][kind] / run[cores][kind] for run in runs)
            measure = f"predicted speed-up: {kind}"
            yield Figure(name, f"{cores} cores", "swin-deploy INT8", measure, "times", *digits(spread, 1))


@click.command(help=__doc__)
@click.argument("bundles", nargs=-1, required=True, type=click.Path(exists=True, file_okay=False, path_type=Path))
@repeats_option
@figures.record_option
def main(bundles: tuple[Path, ...], repeats: int, record: str | None) -> None:
    from benchmarks.common import print_figures  # It imports torch, which the timed processes do without.

    for folder in bundles:
        found = list(predictions(folder.resolve().name, repeat(partial(predicted_seconds, folder), repeats)))
        print_figures(found)
        if record:
            figures.record("many_cores", found, record)


if __name__ == "__main__":
    main()
