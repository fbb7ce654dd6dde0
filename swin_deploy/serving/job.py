"""What a `predict` run is asked to do, and the interface of whatever does it."""

from __future__ import annotations

import json
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from swin_deploy.bundle.store import Bundle
from swin_deploy.runners import default_provider
from swin_deploy.serving.inputs import Item
from swin_deploy.serving.rows import Row
from swin_deploy.values.options import Depth


@dataclass(frozen=True)
class Job:
    """The bundle and the flags of one `predict` run."""

    bundle: Bundle
    top: int = 5
    depth: Depth | None = None
    threads: int | None = None
    provider: str | None = None
    kernels: bool = True
    ray: str | None = None

    @property
    def on_cpu(self) -> bool:
        return (self.provider or default_provider(self.bundle)) == "cpu"

    @property
    def settings(self) -> str:
        """What a row depends on, apart from its image and the runtime that scored it."""
        checksum = self.bundle.manifest.to_document()["checksum"]
        full_scale = self.depth.full_scale if self.depth else None
        return json.dumps([checksum, self.top, full_scale])


class Scored(NamedTuple):
    """A row, and the runtime that scored it: the provider and kernels, as `Runner.path` describes them."""

    row: Row
    runtime: str


class Executor(Protocol):
    """Where a job's images are scored: this machine, or a Ray cluster."""

    def runtime(self) -> str:
        """The provider and kernels that will score the images."""

    def score(self, items: Iterator[Item]) -> Generator[Scored]:
        """Yield a row for each item, in order."""
