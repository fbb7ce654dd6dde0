"""Running any bundle on the images that it is scored on."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from swin_deploy.errors import InputError
from swin_deploy.serving.predict.given import Given
from swin_deploy.serving.predict.inputs import Item
from swin_deploy.serving.runners.batching import Batcher
from swin_deploy.serving.runners.finishing import Finished, Finisher
from swin_deploy.serving.runners.tensors import TensorRunner
from swin_deploy.support.arrays import Arrays
from swin_deploy.support.names import printable
from swin_deploy.tasks.base import Task
from swin_deploy.tasks.classes import Classes
from swin_deploy.tasks.options import Reading, ResultOptions
from swin_deploy.tasks.setting_up import check_options


@dataclass(frozen=True)
class Images:
    """Image files under `root`, and how to run them. Each bundle prepares them in its own way.

    inputs: a file of the model's other inputs, as `predict --inputs` takes.
    """

    paths: Sequence[Path]
    root: Path
    options: ResultOptions = field(default_factory=ResultOptions)
    reading: Reading = field(default_factory=Reading)
    inputs: Path | None = None

    def name(self, position: int) -> str:
        return printable(str(self.paths[position].relative_to(self.root)))

    def task(self, runner: TensorRunner) -> Task[Any] | None:
        """The task of the first image, if the bundle has one."""
        if not runner.manifest.decoding:
            return None
        inputs, _ = next(self._groups(runner))
        return Finisher(runner, self.reading.applied(runner.manifest), self.options, inputs).task

    def results(self, runner: TensorRunner, threshold: float | None = None) -> Iterator[Any]:
        """For each image in order: its task's result, its classes, its raw outputs, or else an InputError."""
        check_options(runner.manifest, self.options)
        options = self.options if threshold is None else self.options.model_copy(update={"threshold": threshold})
        for inputs, paths in self._groups(runner):
            waiting = {}  # An unreadable image overtakes those that wait for their batch.
            turn = 0
            for finished in self._run(runner, paths, options, inputs):
                waiting[finished.position] = finished.error or finished.result
                finished.release()
                while turn in waiting:
                    yield waiting.pop(turn)
                    turn += 1

    def _groups(self, runner: TensorRunner) -> Iterator[tuple[Arrays, list[Path]]]:
        """Each run of images that have the same other inputs."""
        given = Given.read(self.inputs, runner.manifest.signature) if self.inputs else Given()
        items = given.matched(Item(str(path), str(path), folder=str(self.root)) for path in self.paths)
        for _, group in itertools.groupby(items, key=lambda item: item.inputs):
            alike = list(group)
            yield given.of(alike[0]), [Path(item.path) for item in alike]

    def _run(
        self, runner: TensorRunner, paths: list[Path], options: ResultOptions, inputs: Arrays
    ) -> Iterator[Finished]:
        manifest = runner.manifest
        preprocessing = self.reading.applied(manifest)
        named = zip(paths, paths, strict=True)
        if manifest.decoding:
            yield from Finisher(runner, preprocessing, options, inputs).run(named)
            return
        manifest.check_inputs(inputs)
        for batch in Batcher(runner, preprocessing).run(named, runner.default_inputs | inputs):
            for row, position in enumerate(batch.positions):
                outputs = manifest.signature.of_image(batch.outputs, row)
                if batch.error or not manifest.scores:
                    yield Finished(position, outputs, batch.error)
                elif np.isfinite((logits := outputs[manifest.scores]).max()):
                    yield Finished(position, Classes.of(logits, manifest.labels, manifest.task))
                else:
                    problem = f"The scores of {paths[position]} are not finite. Check what the original model gives."
                    yield Finished(position, error=InputError(problem))
