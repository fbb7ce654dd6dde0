"""Scores images on this machine, and decides how to share its cores."""

from __future__ import annotations

import math
import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from swin_deploy.errors import SwinDeployError
from swin_deploy.images.depth import Levels
from swin_deploy.images.inputs import input_row
from swin_deploy.serving.predict.inputs import Item
from swin_deploy.serving.predict.job import Job, Scored
from swin_deploy.serving.runners import open_runner
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.runners.batching import LARGE_PIXELS, LARGE_RUNS_AT_ONCE
from swin_deploy.support.cores import usable_cores
from swin_deploy.support.progress import log
from swin_deploy.tasks.setting_up import runs_in_tiles


class LocalExecutor:
    """One runner, shared by `workers` threads."""

    def __init__(self, job: Job, runner: Runner, workers: int) -> None:
        self._runner = runner
        self._scorer = job.scorer(runner)
        self._workers = workers

    def runtime(self) -> str:
        return self._runner.path

    def score(self, items: Iterator[Item]) -> Generator[Scored]:
        with closing(self._scorer.stream(items, self._workers)) as rows:
            for row in rows:
                yield Scored(row, self._runner.path)


@contextmanager
def open_local(job: Job, count: int, sample: Sequence[Item]) -> Iterator[LocalExecutor]:
    """An executor for `count` images, of which `sample` are a few."""
    threads, workers = share_cores(job, count, sample)
    with open_runner(job.bundle, threads, job.provider, job.kernels, spin=False) as runner:
        log.info("Running on %s", runner.path)
        yield LocalExecutor(job, runner, workers)


def share_cores(job: Job, count: int, sample: Sequence[Item]) -> tuple[int | None, int]:
    """Return the threads inside one run of the graph, and how many workers decode and run at once."""
    cores = job.threads or usable_cores()
    enough_for_every_core = count >= 2 * cores * job.bundle.manifest.signature.bulk
    in_tiles = runs_in_tiles(job.bundle.manifest, job.options)
    if enough_for_every_core and not in_tiles and not _has_large_input(job, sample):
        # Batches on separate cores never wait for each other, which is faster than splitting each layer.
        return 1, cores
    threads = job.threads
    if threads is None and cores != os.cpu_count():
        threads = cores  # ONNX Runtime's default, one thread for each physical core, ignores a container's quota.
    if in_tiles:  # One image at a time bounds the memory. Its tiles keep the cores busy.
        return threads, 1
    workers = min(cores, LARGE_RUNS_AT_ONCE) if job.on_cpu else cores
    return threads, workers


def _has_large_input(job: Job, sample: Sequence[Item]) -> bool:
    """With a range of sizes, the input's size follows the image, so the sample is read to find out."""
    manifest = job.bundle.manifest
    signature = manifest.signature
    if not signature.sizes:
        return math.prod(signature.size) > LARGE_PIXELS
    if math.prod(signature.sizes.max) <= LARGE_PIXELS:
        return False
    preprocessing = job.depth.applied(manifest.preprocessing) if job.depth else manifest.preprocessing
    for item in sample:
        with suppress(SwinDeployError):  # The image gets its error row later.
            image = input_row(Path(item.path), item.name, signature, preprocessing, Levels())
            if image.size // signature.channels > LARGE_PIXELS:
                return True
    return False
