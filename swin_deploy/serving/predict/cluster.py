"""Scores images on Ray Data, which schedules the work and redoes that of a worker that dies."""

from __future__ import annotations

import itertools
import json
import logging
import os
import pickle
import tempfile
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from swin_deploy.bundle.store import MANIFEST, open_bundle
from swin_deploy.errors import GateError, SwinDeployError, UnavailableError, first_line, require
from swin_deploy.serving.predict.inputs import Item
from swin_deploy.serving.predict.job import Job
from swin_deploy.serving.predict.scorer import Scored, Scorer
from swin_deploy.serving.runners import open_runner
from swin_deploy.support.arrays import Arrays
from swin_deploy.support.progress import log
from swin_deploy.support.textfiles import DiskFullError

_IMAGES_PER_CHUNK = 64
# The driver holds the paths of one dataset at a time, so a long run is split into several datasets.
_CHUNKS_PER_DATASET = 4096
# Ray would redo a chunk without limit, so an image that always crashes its worker would stall the run.
_RETRIES = 8
# The errors of a worker that keep their type, by its name. Any other means that the cluster cannot do the job.
_FAILURES = {kind.__name__: kind for kind in (DiskFullError, GateError)}


class Worker:
    """A Ray actor that scores images. It gets the bundle from Ray, so only the images must be on shared storage."""

    def __init__(self, job_reference: bytes) -> None:
        import ray

        job, files = ray.get(pickle.loads(job_reference))
        self._failure: SwinDeployError | None = None
        try:
            with tempfile.TemporaryDirectory() as folder:
                for name, content in files.items():
                    Path(folder, name).write_bytes(content)
                runner = open_runner(open_bundle(folder), job.threads or 1, job.provider, job.kernels, spin=False)
        except SwinDeployError as error:
            self._failure = error  # Raising here would make Ray restart this worker for ever.
        else:
            self._scorer = Scorer(job, runner)

    def __call__(self, chunks: Arrays) -> Arrays:
        return {"reply": np.array([self.reply(chunk) for chunk in chunks["chunk"]], object)}

    def reply(self, chunk: str) -> str:
        """Score a JSON list of items, and answer in JSON."""
        if self._failure:
            return json.dumps({"failure": str(self._failure), "kind": type(self._failure).__name__})
        try:
            rows = self._scorer.rows([Item(*fields) for fields in json.loads(chunk)])
        except DiskFullError as error:
            self._failure = error
            return self.reply(chunk)
        return json.dumps({"rows": rows, "runtime": self._scorer.runtime(), "warnings": self._scorer.warnings})


class Cluster:
    """A job on a Ray cluster that this process has joined."""

    def __init__(self, job: Job) -> None:
        import ray

        cpus = job.threads or 1
        gpus = 0 if job.on_cpu else 1
        self._resources = {"num_cpus": cpus, "num_gpus": gpus}
        _check_nodes(job, cpus, gpus)
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.enable_progress_bars = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        files = {name: (job.bundle.path / name).read_bytes() for name in (MANIFEST, *job.bundle.manifest.files)}
        # Pickling the reference ourselves pins its object, so that a restarted worker still finds it.
        self._job_reference = ray.cloudpickle.dumps(ray.put((job, files)))

    def runtime(self) -> str:
        """Ask a worker, since its CPU or GPU may differ from this machine's."""
        import ray

        ask = ray.remote(**self._resources)(_reply_to_no_images)
        return _parse_reply(ray.get(ask.remote(self._job_reference)))["runtime"]

    def score(self, items: Iterator[Item]) -> Generator[Scored]:
        warnings: list[str] = []
        runtimes = set()
        for reply in self._replies(items):
            warnings = reply["warnings"] or warnings
            runtimes.add(reply["runtime"])
            for row in reply["rows"]:
                yield Scored(row, reply["runtime"])
        for warning in warnings:
            log.warning("%s", warning)
        if len(runtimes) > 1:
            log.warning("The nodes differ, so their scores may differ slightly: %s.", "; ".join(sorted(runtimes)))

    def _replies(self, items: Iterator[Item]) -> Iterator[dict[str, Any]]:
        import ray

        remaining = _chunks(items)
        while chunks := list(itertools.islice(remaining, _CHUNKS_PER_DATASET)):
            dataset = ray.data.from_items(chunks, override_num_blocks=len(chunks)).map_batches(
                Worker,
                batch_size=1,  # One chunk, which already holds many images. Ray requires a number when GPUs are used.
                fn_constructor_args=(self._job_reference,),
                # Ray adds workers as far as the cluster has room, or can get it from its autoscaler.
                compute=ray.data.ActorPoolStrategy(min_size=1, max_size=len(chunks)),
                max_task_retries=_RETRIES,
                **self._resources,
            )
            for record in dataset.iter_rows():
                yield _parse_reply(record["reply"])


@contextmanager
def open_cluster(job: Job) -> Iterator[Cluster]:
    """Join the cluster at `job.ray`, or start one on this machine if that is "local"."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    for module in ("ray", "ray.data"):
        require(module, "--ray", "'ray[data]'")
    import ray

    options: dict[str, Any] = {"include_dashboard": False} if job.ray == "local" else {}
    try:
        ray.init(job.ray, logging_level=logging.ERROR, log_to_driver=False, **options)
    except (ConnectionError, ValueError, RuntimeError, ImportError) as error:
        raise UnavailableError(f"Cannot join Ray at {job.ray} ({first_line(error)}). Check the address.") from error
    try:
        yield Cluster(job)
    except ray.exceptions.RayError as error:
        cause = first_line(getattr(error, "cause", None) or error)
        raise UnavailableError(
            f"Ray could not finish ({cause}). Check that each node has this version of swin-deploy and enough memory, "
            "and that no image crashes its worker."
        ) from error
    except RuntimeError as error:
        if not str(job.ray).startswith("ray://"):
            raise
        raise UnavailableError(
            f"Ray Data failed through Ray Client, which it supports only in part ({first_line(error)}). "
            "Run this command on a node of the cluster, with --ray auto."
        ) from error
    finally:
        ray.shutdown()


def _check_nodes(job: Job, cpus: int, gpus: int) -> None:
    """Say how many workers fit on the live nodes. With none, only a cluster that we started cannot grow."""
    import ray

    needs = {"CPU": cpus, "GPU": gpus} if gpus else {"CPU": cpus}
    workers = 0
    for node in ray.nodes():
        if node["Alive"]:
            workers += min(int(node["Resources"].get(kind, 0)) // count for kind, count in needs.items())
    wanted = " and ".join(f"{count} {kind}" for kind, count in needs.items())
    if workers:
        log.info("The cluster has room for %d Ray workers now", workers)
    elif job.ray == "local":
        raise UnavailableError(f"No node of the cluster has {wanted}. Add one, or change --threads or --provider.")
    else:
        log.warning(
            "No node of the cluster has %s yet, so the run waits for one. "
            "If the cluster does not autoscale, add a node, or stop and change --threads or --provider.",
            wanted,
        )


def _chunks(items: Iterator[Item]) -> Iterator[dict[str, str]]:
    """Group the items into chunks. Their paths become absolute, because a worker has another working folder."""
    while group := list(itertools.islice(items, _IMAGES_PER_CHUNK)):
        yield {"chunk": json.dumps([item.absolute() for item in group])}


def _reply_to_no_images(job_reference: bytes) -> str:
    return Worker(job_reference).reply("[]")


def _parse_reply(text: str) -> dict[str, Any]:
    reply = json.loads(text)
    if "failure" in reply:
        raise _FAILURES.get(reply["kind"], UnavailableError)(f"On a Ray worker: {reply['failure']}")
    return reply
