"""Decides how a run on this machine shares its cores."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from pathlib import Path

from swin_deploy.images.opening import header_of
from swin_deploy.images.scaling import in_range
from swin_deploy.serving.predict.inputs import Item
from swin_deploy.serving.predict.job import Job
from swin_deploy.serving.runners.batching import LARGE_PIXELS, LARGE_RUNS_AT_ONCE
from swin_deploy.support.cores import usable_cores
from swin_deploy.tasks.setting_up import runs_in_tiles


def share_cores(job: Job, count: int, sample: Sequence[Item]) -> tuple[int | None, int]:
    """Return the threads inside one run of the graph, and how many workers decode and run at once.

    There are `count` images, of which `sample` are a few.
    """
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
    """With a range of sizes, the input's size follows the image, so the sample's headers are read to find out."""
    signature = job.bundle.manifest.signature
    inputs = [signature.size]
    if signature.sizes:
        headers = (header_of(Path(item.path), signature.channels) for item in sample)
        inputs = [in_range(header.size, signature.sizes, job.preprocessing).canvas for header in headers if header]
    return any(math.prod(size) > LARGE_PIXELS for size in inputs)
