"""The bundles that a server has, each with its runners."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from swin_deploy.bundle.store import Bundle, open_bundle
from swin_deploy.errors import GateError, InputError
from swin_deploy.serving.runners import open_runner
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.runners.batching import LARGE_PIXELS
from swin_deploy.serving.runners.checks.candidates import Candidate
from swin_deploy.serving.runners.checks.stored_samples import compare_with_samples
from swin_deploy.serving.runners.routes import Route, choose_route
from swin_deploy.support.heap import return_freed_memory
from swin_deploy.support.names import printable
from swin_deploy.support.progress import log


@dataclass(eq=False)
class Model:
    """A bundle under the name that requests call it by.

    on_all_cores: the runner that answers soonest. It is None until the bundle has passed its check.
    on_one_core: one for small inputs on a busy CPU, where batches on separate cores get more done.
    """

    name: str
    bundle: Bundle
    route: Route
    on_all_cores: Runner | None = field(default=None, init=False)
    on_one_core: Runner | None = field(default=None, init=False)

    @property
    def is_ready(self) -> bool:
        return self.on_all_cores is not None

    def load(self, cores: int, is_alone: bool = False) -> None:
        """Open the runners. Raises GateError if they do not reproduce the bundle's stored samples.

        `is_alone` says that the server has no other bundle.
        """
        route = self.route
        smallest = math.prod(self.bundle.manifest.signature.smallest_size)
        splits_cores = cores > 1 and smallest <= LARGE_PIXELS and not route.on_gpu
        # ONNX Runtime's default, one thread for each physical core, ignores a container's quota.
        threads = None if cores == os.cpu_count() else cores
        # Threads that spin answer sooner. They may do so only in a runner that is used while nothing else needs them.
        runner = open_runner(self.bundle, threads, route.provider, route.fused, spin=splits_cores and is_alone)
        if not route.on_gpu:  # Opening a runner on a GPU has checked it.
            self._check(runner)
        if splits_cores:
            self.on_one_core = open_runner(self.bundle, 1, route.provider, route.fused, spin=False)
        return_freed_memory()
        self.on_all_cores = runner
        log.info("%s is ready, on %s", self.name, runner.path)

    def _check(self, runner: Runner) -> None:
        candidate = Candidate(runner.path, runner, self.bundle.manifest.sample_min_sqnr, route=self.route)
        for stage in compare_with_samples(self.bundle, [candidate]):
            if stage.status == "failed":
                raise GateError(
                    f"{runner.path} fails on the stored samples of {self.name} ({stage.detail}), so it is not served. "
                    "Export it again, or see with `swin-deploy doctor --check` whether the machine is at fault."
                )

    def close(self) -> None:
        for runner in filter(None, (self.on_all_cores, self.on_one_core)):
            runner.close()


def models_of(folders: Sequence[Path], provider: str | None, kernels: bool) -> dict[str, Model]:
    """Each is named after its folder. A link keeps its own name, so that `current` can point to any release."""
    models: dict[str, Model] = {}
    for folder in folders:
        name = printable(os.path.basename(os.path.abspath(folder)))
        if name in models:
            raise InputError(f"Two bundles are in folders named {name}, and requests go by that name. Rename one.")
        bundle = open_bundle(folder)
        models[name] = Model(name, bundle, choose_route(bundle.manifest.recipe, provider, kernels))
    return models
