"""Scoring on Ray Data. Ray places the work, and does again what a lost worker had."""

from __future__ import annotations

import itertools
import json
import logging
import os
import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from swin_deploy.bundle.store import MANIFEST, open_bundle
from swin_deploy.errors import SwinDeployError, UnavailableError, first_line, require
from swin_deploy.runners import open_runner
from swin_deploy.serving.inputs import Item
from swin_deploy.serving.predict import Scorer
from swin_deploy.serving.rows import Row
from swin_deploy.support.progress import log
from swin_deploy.values.spec import Arrays

if TYPE_CHECKING:
    from swin_deploy.serving.batch import Job

# Images for each task, and for each dataset: the driver holds the paths of one dataset at a time.
_BLOCK, _WAVE = 64, 2**18


class Worker:
    """It gets the bundle from Ray's object store, so only the images must be on shared storage."""

    def __init__(self, parcel: bytes) -> None:
        import ray

        job, files = ray.get(pickle.loads(parcel))
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        self._failure: dict[str, Any] = {}
        try:
            with tempfile.TemporaryDirectory() as folder:
                for name, content in files.items():
                    Path(folder, name).write_bytes(content)
                runner = open_runner(open_bundle(folder), job.threads or 1, job.provider, job.kernels, spin=False)
        except SwinDeployError as error:  # Raised here, it would make Ray start this worker again and again.
            self._failure = {"failure": str(error)}
        else:
            self._scorer = Scorer(runner, job.top, job.depth)

    def __call__(self, block: Arrays) -> Arrays:
        results = []
        for text in block["items"]:
            items = itertools.starmap(Item, json.loads(text))
            result = self._failure or {"rows": list(self._scorer.stream(items, 1)), "warnings": self._scorer.warnings}
            results.append(json.dumps(result))
        return {"result": np.array(results, object)}


def scored_on_ray(job: Job, items: Iterator[Item]) -> Iterator[Row]:
    """The rows in order."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    for module in ("ray", "ray.data"):
        require(module, "--ray", "'ray[data]'")
    import ray

    try:
        local: dict[str, Any] = {"include_dashboard": False} if job.ray == "local" else {}
        ray.init(job.ray, logging_level=logging.ERROR, log_to_driver=False, **local)
    except (ConnectionError, ValueError, RuntimeError, ImportError) as error:
        raise UnavailableError(f"Cannot join Ray at {job.ray} ({first_line(error)}). Check the address.") from error
    try:
        yield from _scored(job, items)
    except ray.exceptions.RayError as error:
        cause = first_line(getattr(error, "cause", None) or error)
        raise UnavailableError(
            f"Ray could not finish ({cause}). Check that each node has this swin-deploy and enough memory."
        ) from error
    finally:
        ray.shutdown()


def _scored(job: Job, items: Iterator[Item]) -> Iterator[Row]:
    import ray

    needs = {"CPU": job.threads or 1} | ({} if job.on_cpu else {"GPU": 1})
    most = sum(
        min(int(node["Resources"].get(k, 0)) // n for k, n in needs.items()) for node in ray.nodes() if node["Alive"]
    )
    if not most:
        wanted = " and ".join(f"{count} {kind}" for kind, count in needs.items())
        raise UnavailableError(f"No node of the cluster has {wanted}. Add one, or change --threads or --provider.")
    log.info("Running on up to %d Ray workers", most)
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order, context.enable_progress_bars = True, False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    bundle, warnings = job.bundle, dict[str, None]()
    files = {name: (bundle.path / name).read_bytes() for name in (MANIFEST, *bundle.manifest.files)}
    # A reference that is pickled by hand pins its object, so that a restarted worker still finds it.
    parcel = ray.cloudpickle.dumps(ray.put((job, files)))
    del files
    whole = (Item(item.name, os.path.abspath(item.path)) for item in items)
    blocks = map(json.dumps, iter(lambda: list(itertools.islice(whole, _BLOCK)), []))
    while wave := [{"items": block} for block in itertools.islice(blocks, _WAVE // _BLOCK)]:
        dataset = ray.data.from_items(wave, override_num_blocks=len(wave)).map_batches(
            Worker,
            batch_size=None,
            fn_constructor_args=(parcel,),
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=min(most, len(wave))),
            num_cpus=needs["CPU"],
            num_gpus=needs.get("GPU", 0),
        )
        for each in dataset.iter_rows():
            result = json.loads(each["result"])
            if "failure" in result:
                raise UnavailableError(f"On a Ray worker: {result['failure']}")
            warnings = dict.fromkeys(result["warnings"]) or warnings
            yield from result["rows"]
    for warning in warnings:
        log.warning("%s", warning)
