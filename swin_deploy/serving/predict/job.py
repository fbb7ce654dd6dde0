"""What a `predict` run is asked to do, and the interface of whatever does it."""

from __future__ import annotations

import json
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from swin_deploy.bundle.store import Bundle, read_tokenizer
from swin_deploy.errors import InputError
from swin_deploy.serving.predict.given import Given, digest_of
from swin_deploy.serving.predict.inputs import Item
from swin_deploy.serving.predict.rows import Row
from swin_deploy.serving.predict.saving import Saving
from swin_deploy.serving.predict.scorer import Scorer
from swin_deploy.serving.runners import default_provider
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.runners.samples import read_examples
from swin_deploy.support.arrays import Arrays
from swin_deploy.tasks.base import Task
from swin_deploy.tasks.options import Depth, ResultOptions
from swin_deploy.tasks.setting_up import check_options, no_task, prompted, task_for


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
    options: ResultOptions = field(default_factory=ResultOptions)
    save: Path | None = None
    overlay: bool = False
    annotations: Path | None = None
    inputs: Path | None = None
    overwrite: bool = False

    def check(self) -> None:
        """Refuse flags that do not suit the bundle, before any image is read."""
        check_options(self.bundle.manifest, self.options)
        if self.overlay and not self.save:
            raise InputError("--overlay writes drawings. Add --save with a folder for them.")
        if self.save and not self.saving:
            raise no_task("--save")
        self.bundle.manifest.check_inputs(self._prompted[0])

    @cached_property
    def given(self) -> Given:
        return Given.read(self.inputs, self.bundle.manifest.signature) if self.inputs else Given()

    @cached_property
    def _prompted(self) -> tuple[Arrays, str | None]:
        """A value for each input that the flags give, and the text of the prompt."""
        manifest = self.bundle.manifest
        if not manifest.decoding:
            return self.given.sample, None
        return prompted(manifest, read_tokenizer(self.bundle), self.options.prompt, self.given.sample)

    @cached_property
    def task(self) -> Task[Any] | None:
        manifest = self.bundle.manifest
        if not manifest.decoding:
            return None
        tokenizer = read_tokenizer(self.bundle)
        inputs, prompt = self._prompted
        return task_for(manifest, read_examples(self.bundle) | inputs, tokenizer, prompt, self.options.threshold)

    @cached_property
    def saving(self) -> Saving | None:
        """`check` has cached this and `given` before a Ray worker, which lacks the files behind them, asks."""
        return Saving.of(self.task, self.overlay, self.overwrite) if self.save and self.task else None

    def scorer(self, runner: Runner) -> Scorer:
        return Scorer(runner, self.top, self.depth, self.options, self.saving, self.given)

    @property
    def on_cpu(self) -> bool:
        return (self.provider or default_provider(self.bundle)) == "cpu"

    @property
    def settings(self) -> str:
        """What a row depends on, apart from its image and the runtime that scored it."""
        checksum = self.bundle.manifest.to_document()["checksum"]
        full_scale = self.depth.full_scale if self.depth else None
        of_task = [self.options.model_dump(), self.overlay] if self.task else []
        return json.dumps([checksum, self.top, full_scale, digest_of(self.given.shared), *of_task])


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
