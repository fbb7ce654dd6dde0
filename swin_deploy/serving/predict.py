"""Running a bundle on image files, with the source's own preprocessing."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from swin_deploy.errors import InputError
from swin_deploy.images.depth import Levels
from swin_deploy.images.inputs import input_row
from swin_deploy.runners.base import GraphFailure, Runner
from swin_deploy.serving.inputs import Item, expand
from swin_deploy.serving.rows import Row, row_of
from swin_deploy.support.progress import log
from swin_deploy.values.options import Depth
from swin_deploy.values.spec import Array


def predict(runner: Runner, paths: Sequence[Path], top: int, depth: Depth | None = None) -> list[Row]:
    """For each image, the likeliest classes, or a features bundle's output statistics. A bad image is an error."""
    scorer, rows = Scorer(runner, top, depth), []
    for row in scorer.stream(expand(paths), 1):
        if "error" in row:
            raise InputError(row["error"])
        rows.append(row)
    return rows


class Scorer:
    """Makes rows of images. One that cannot be read or run becomes a row with an `error`."""

    def __init__(self, runner: Runner, top: int, depth: Depth | None = None) -> None:
        self._runner, self._top, self._levels = runner, top, Levels()
        self._settings = depth.applied(runner.manifest.preprocessing) if depth else runner.manifest.preprocessing

    @property
    def warnings(self) -> list[str]:
        """Of the images so far."""
        return self._levels.warnings(self._runner.manifest.signature.input_type == "uint8")

    def stream(self, items: Iterable[Item], workers: int) -> Iterator[Row]:
        """The rows in order. Each worker decodes a batch and then runs it, so one's decoding overlaps another's run."""
        remaining, ahead = iter(items), deque[Future[list[Row]]]()
        pool = ThreadPoolExecutor(workers)
        try:
            while batch := list(itertools.islice(remaining, self._runner.manifest.signature.bulk)):
                ahead.append(pool.submit(self.rows, batch))
                if len(ahead) > 2 * workers:
                    yield from ahead.popleft().result()
            for future in ahead:
                yield from future.result()
        finally:
            pool.shutdown(cancel_futures=True)
        for warning in self.warnings:
            log.warning("%s", warning)

    def rows(self, items: Sequence[Item]) -> list[Row]:
        """The rows of at most one batch."""
        manifest, rows = self._runner.manifest, [Row(image=item.name) for item in items]
        ready: list[tuple[Row, Array]] = []
        for row, item in zip(rows, items, strict=True):
            try:
                ready.append(
                    (row, input_row(Path(item.path), item.name, manifest.signature, self._settings, self._levels))
                )
            except InputError as error:
                row["error"] = str(error)
        for _, group in itertools.groupby(ready, lambda pair: pair[1].shape):
            alike = list(group)
            try:
                outputs = self._runner.run_some(np.stack([x for _, x in alike]), **self._runner.default_inputs)
            except GraphFailure as error:
                results = [Row(error=str(error))] * len(alike)
            else:
                results = [row_of(manifest, outputs, index, self._top) for index in range(len(alike))]
            for (row, _), result in zip(alike, results, strict=True):
                row.update(result)
        return rows
