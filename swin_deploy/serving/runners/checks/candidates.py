"""A runner that is being checked, and the batches that a check can afford."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from swin_deploy.bundle.limits import Limits
from swin_deploy.bundle.parity_report import Check, StageResult, Status
from swin_deploy.bundle.signature import Batch, Signature
from swin_deploy.images.feed import ImageBatch
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.runners.routes import STANDARD, Route
from swin_deploy.support.arrays import Arrays

# The gate's batches hold no more pixels than this, or else two images.
_MOST_PIXELS = 2**20


@dataclass(frozen=True)
class Candidate:
    """One way to run the model, with the limits that it must meet. Where it cannot run here, `runner` is the reason.

    With `task_limits`, the task's results are judged too.
    """

    name: str
    runner: Runner | str
    min_sqnr: float
    min_agreement: float | None = None
    route: Route = STANDARD
    check: Check = "outputs"
    min_accuracy: float | None = None
    task_limits: Limits | None = None

    def stage(self, status: Status, detail: str, **figures: Any) -> StageResult:
        path = None if self.check == "model" else self.route.name  # That graph is not the one that ships.
        return StageResult(self.name, status, detail, check=self.check, path=path, **figures)

    def named(self, suffix: str, **changes: Any) -> Candidate:
        """The same runner in another check, whose name ends with `suffix`."""
        return replace(self, name=f"{self.name}, {suffix}", **changes)


def affordable(signature: Signature) -> Signature:
    """The signature with its batches cut down to those that the gate runs, so that memory follows the image alone."""
    batch = signature.batch
    most = max(_MOST_PIXELS // math.prod(signature.size), 2, signature.least_rows)
    least = batch.min if batch.min <= most else 1
    return replace(signature, batch=Batch(least, least, min(batch.max, most)))


def run_batch(runner: Runner, batch: ImageBatch) -> Arrays:
    """All the runner's outputs, with the rows that fill its smallest batch."""
    signature = runner.manifest.signature
    pixel_values = signature.filled(batch.graph_input)
    return runner.run_graph(pixel_values, **signature.repeated(runner.examples | batch.inputs, len(pixel_values)))
