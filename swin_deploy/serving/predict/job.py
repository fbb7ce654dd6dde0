"""What a `predict` run is asked to do."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.bundle.store import Bundle, read_tokenizer
from swin_deploy.errors import InputError
from swin_deploy.images.encode import Format
from swin_deploy.images.trimaps import no_trimap
from swin_deploy.serving.predict.given import Given, digest_of
from swin_deploy.serving.predict.saving import Saving
from swin_deploy.serving.runners.routes import choose_route
from swin_deploy.serving.runners.samples import read_examples
from swin_deploy.tasks.base import Task
from swin_deploy.tasks.options import Reading, ResultOptions
from swin_deploy.tasks.setting_up import check_options, no_task, prompted, task_for


@dataclass(frozen=True)
class Job:
    """The bundle and the flags of one `predict` run."""

    bundle: Bundle
    top: int = 5
    reading: Reading = field(default_factory=Reading)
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
    format: Format | None = None
    trimap: Path | None = None

    def check(self) -> None:
        """Refuse flags that do not suit the bundle, before any image is read."""
        check_options(self.bundle.manifest, self.options)
        self.reading.applied(self.bundle.manifest)
        if self.trimap and not self.preprocessing.trimap:
            raise no_trimap()
        if self.overlay and not self.save:
            raise InputError("--overlay writes drawings. Add --save with a folder for them.")
        if self.format and not self.save:
            raise InputError("--format is that of saved files. Add --save with a folder for them.")
        if self.save and not self.saving:
            raise no_task("--save")
        if not self.task:  # Making a task checks its inputs.
            self.bundle.manifest.check_inputs(self.given.sample)

    @cached_property
    def given(self) -> Given:
        return Given.read(self.inputs, self.bundle.manifest.signature) if self.inputs else Given()

    @property
    def preprocessing(self) -> Preprocessing:
        return self.reading.applied(self.bundle.manifest)

    @cached_property
    def task(self) -> Task[Any] | None:
        manifest = self.bundle.manifest
        if not manifest.decoding:
            return None
        tokenizer = read_tokenizer(self.bundle)
        inputs, prompt = prompted(manifest, tokenizer, self.options.prompt, self.given.sample)
        manifest.check_inputs(inputs)
        task = task_for(manifest, read_examples(self.bundle) | inputs, tokenizer, prompt, self.options.threshold)
        return replace(task, preprocessing=self.preprocessing)

    @cached_property
    def saving(self) -> Saving | None:
        """`check` has cached this and `given` before a Ray worker, which lacks the files behind them, asks."""
        return Saving.of(self.task, self.overlay, self.overwrite, self.format) if self.save and self.task else None

    @property
    def on_cpu(self) -> bool:
        return not choose_route(self.bundle.manifest.recipe, self.provider).on_gpu

    @property
    def settings(self) -> str:
        """What a row depends on, apart from its image and the runtime that scored it."""
        checksum = self.bundle.manifest.to_document()["checksum"]
        of_task = [self.options.model_dump(), self.overlay, self.format] if self.task else []
        return json.dumps([checksum, self.top, self.reading.model_dump(), digest_of(self.given.shared), *of_task])
