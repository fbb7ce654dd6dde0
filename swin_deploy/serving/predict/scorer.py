"""Scores image files with a runner, giving one row for each."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from swin_deploy.errors import InputError
from swin_deploy.images.opening import Source, WithTrimap
from swin_deploy.serving.predict.inputs import Item
from swin_deploy.serving.predict.job import Job
from swin_deploy.serving.predict.rows import Row, row_of, row_of_image
from swin_deploy.serving.predict.scenes import goes_by_windows, scene_row
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.runners.batching import Batcher, as_row_error
from swin_deploy.serving.runners.finishing import Finished, Finisher
from swin_deploy.serving.runners.scenes import SceneFinisher
from swin_deploy.support.arrays import Arrays
from swin_deploy.support.ordered import ordered_map
from swin_deploy.support.progress import log
from swin_deploy.support.textfiles import DiskFullError


class Scored(NamedTuple):
    """A row, and the runtime that scored it: the provider and kernels, as `Runner.path` describes them."""

    row: Row
    runtime: str


class Scorer:
    """Turns image files into rows, with one runner for all `workers` threads. A row may be only an `error`."""

    def __init__(self, job: Job, runner: Runner, workers: int = 1) -> None:
        self._job = job
        self._runner = runner
        self._workers = workers
        self._finisher = None
        if runner.manifest.decoding:
            self._finisher = Finisher(runner, job.preprocessing, job.options, job.given.sample)
        self._batcher = self._finisher.batcher if self._finisher else Batcher(runner, job.preprocessing)

    def runtime(self) -> str:
        return self._runner.path

    @property
    def warnings(self) -> list[str]:
        """Warnings about the bit depth of the images that were scored so far."""
        return self._batcher.warnings

    def score(self, items: Iterator[Item]) -> Generator[Scored]:
        """Yield the rows in order. Each worker decodes a few images and runs them, so decoding overlaps running."""
        chunks = iter(lambda: list(itertools.islice(items, self._runner.manifest.signature.bulk)), [])
        with closing(ordered_map(self.rows, chunks, self._workers, ahead=2 * self._workers)) as results:
            for rows in results:
                yield from (Scored(row, self.runtime()) for row in rows)
        for warning in self.warnings:
            log.warning("%s", warning)

    def rows(self, items: Sequence[Item]) -> list[Row]:
        """Score these images on the calling thread. Only a full disk raises an error."""
        rows = [Row(image=item.name) for item in items]
        groups: dict[object, dict[int, Arrays]] = defaultdict(dict)
        for position, item in enumerate(items):
            try:
                values = self._job.given.of(item)
                if goes_by_windows(self._job, item):
                    rows[position].update(self._scene_row(item, values))
                else:
                    groups[self._shared_by_a_batch(values)][position] = values
            except DiskFullError:
                raise
            except InputError as error:
                rows[position]["error"] = str(error)
        for group in groups.values():
            positions = list(group)
            inputs = self._stacked(list(group.values()))
            for index, row in self._results([items[position] for position in positions], inputs):
                rows[positions[index]].update(row)
        return rows

    def _scene_row(self, item: Item, inputs: Arrays) -> Row:
        finisher = SceneFinisher(self._runner, self._job.preprocessing, self._job.options, inputs)
        finisher.batcher = self._batcher
        with as_row_error(item.name):
            return scene_row(self._job, finisher, item)

    def _shared_by_a_batch(self, values: Arrays) -> object:
        """Images can run together if their inputs have one shape, and those with no batch axis have one value."""
        ports = self._runner.manifest.signature.inputs
        return frozenset((name, x.shape, None if ports[name].batched else x.tobytes()) for name, x in values.items())

    def _stacked(self, values: Sequence[Arrays]) -> Arrays:
        ports = self._runner.manifest.signature.inputs
        batched = {name: np.concatenate([own[name] for own in values]) for name in values[0] if ports[name].batched}
        return values[0] | batched

    def _results(self, items: Sequence[Item], inputs: Arrays) -> Iterator[tuple[int, Row]]:
        """The position of each image and its results, in any order."""
        images = [(_source(item), item.name) for item in items]
        if finisher := self._finisher:
            if self._job.given.own:
                finisher = Finisher(self._runner, self._job.preprocessing, self._job.options, inputs)
                finisher.batcher = self._batcher  # It gathers the warnings, and limits the large runs.
            for finished in finisher.run(images, keep_images=self._job.overlay):
                yield finished.position, self._finished_row(finished, items[finished.position])
                finished.release()
            return
        for result in self._batcher.run(images, self._runner.default_inputs | inputs):
            for index, position in enumerate(result.positions):
                if result.error:
                    yield position, {"error": str(result.error)}
                else:
                    yield position, row_of(self._runner.manifest, result.outputs, index, self._job.top)

    def _finished_row(self, finished: Finished, item: Item) -> Row:
        if finished.error:
            return {"error": str(finished.error)}
        of_outputs = row_of_image(self._runner.manifest, finished.outputs, self._job.top)
        if "error" in of_outputs:
            return of_outputs
        row = finished.result.to_dict()
        if self._job.saving and item.target:
            try:
                with as_row_error(item.name):
                    row |= self._job.saving.write(finished, item.target)
            except DiskFullError:
                raise
            except InputError as error:
                return {"error": str(error)}
        return row | of_outputs


def _source(item: Item) -> Source:
    return WithTrimap(Path(item.path), Path(item.trimap)) if item.trimap else Path(item.path)
