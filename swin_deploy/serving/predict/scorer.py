"""Scores image files with a runner, giving one row for each."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from swin_deploy.errors import InputError
from swin_deploy.serving.predict.given import Given
from swin_deploy.serving.predict.inputs import Item, expand
from swin_deploy.serving.predict.rows import Row, row_of, row_of_image
from swin_deploy.serving.predict.saving import Saving
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.runners.batching import Batcher, as_row_error
from swin_deploy.serving.runners.finishing import Finished, Finisher
from swin_deploy.support.arrays import Arrays
from swin_deploy.support.ordered import ordered_map
from swin_deploy.support.progress import log
from swin_deploy.support.textfiles import DiskFullError
from swin_deploy.tasks.options import Depth, ResultOptions


def predict(runner: Runner, paths: Sequence[Path], top: int, depth: Depth | None = None) -> list[Row]:
    """A row for each image. Raises InputError for the first image that cannot be scored."""
    rows = []
    for row in Scorer(runner, top, depth).stream(expand(paths), workers=1):
        if "error" in row:
            raise InputError(row["error"])
        rows.append(row)
    return rows


class Scorer:
    """Turns image files into rows. An image that cannot be scored becomes a row with an `error`."""

    def __init__(
        self,
        runner: Runner,
        top: int,
        depth: Depth | None = None,
        options: ResultOptions | None = None,
        saving: Saving | None = None,
        given: Given | None = None,
    ) -> None:
        self._runner = runner
        self._top = top
        self._saving = saving
        self._given = given or Given()
        preprocessing = depth.applied(runner.manifest.preprocessing) if depth else runner.manifest.preprocessing
        self._new_finisher = partial(Finisher, runner, preprocessing, options or ResultOptions())
        self._finisher = None
        if runner.manifest.decoding:
            self._finisher = self._new_finisher(self._given.sample)
        else:
            runner.manifest.check_inputs(self._given.sample)
        self._batcher = self._finisher.batcher if self._finisher else Batcher(runner, preprocessing)

    @property
    def warnings(self) -> list[str]:
        """Warnings about the bit depth of the images that were scored so far."""
        return self._batcher.warnings

    def stream(self, items: Iterable[Item], workers: int) -> Generator[Row]:
        """Yield the rows in order. Each worker decodes a few images and runs them, so decoding overlaps running."""
        remaining = iter(items)
        chunks = iter(lambda: list(itertools.islice(remaining, self._runner.manifest.signature.bulk)), [])
        with closing(ordered_map(self.rows, chunks, workers, ahead=2 * workers)) as results:
            for rows in results:
                yield from rows
        for warning in self.warnings:
            log.warning("%s", warning)

    def rows(self, items: Sequence[Item]) -> list[Row]:
        """Score these images on the calling thread. Only a full disk raises an error."""
        rows = [Row(image=item.name) for item in items]
        groups: dict[object, dict[int, Arrays]] = defaultdict(dict)
        for position, item in enumerate(items):
            try:
                values = self._given.of(item)
            except InputError as error:
                rows[position]["error"] = str(error)
            else:
                groups[self._shared_by_a_batch(values)][position] = values
        for group in groups.values():
            positions = list(group)
            inputs = self._stacked(list(group.values()))
            for index, row in self._results([items[position] for position in positions], inputs):
                rows[positions[index]].update(row)
        return rows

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
        images = [(Path(item.path), item.name) for item in items]
        if finisher := self._finisher:
            if self._given.own:
                finisher = self._new_finisher(inputs)
                finisher.batcher = self._batcher  # It gathers the warnings, and limits the large runs.
            for finished in finisher.run(images, keep_images=bool(self._saving and self._saving.overlay)):
                yield finished.position, self._finished_row(finished, items[finished.position])
                finished.release()
            return
        for result in self._batcher.run(images, self._runner.default_inputs | inputs):
            for index, position in enumerate(result.positions):
                if result.error:
                    yield position, {"error": str(result.error)}
                else:
                    yield position, row_of(self._runner.manifest, result.outputs, index, self._top)

    def _finished_row(self, finished: Finished, item: Item) -> Row:
        assert self._finisher
        if finished.error:
            return {"error": str(finished.error)}
        of_outputs = row_of_image(self._runner.manifest, finished.outputs, self._top)
        if "error" in of_outputs:
            return of_outputs
        row = self._finisher.task.row(finished.result)
        if self._saving and item.target:
            try:
                with as_row_error(item.name):
                    row |= self._saving.write(self._finisher.task, finished, item.target)
            except DiskFullError:
                raise
            except InputError as error:
                return {"error": str(error)}
        return row | of_outputs
