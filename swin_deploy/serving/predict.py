"""Scores image files with a runner, giving one row for each."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from swin_deploy.errors import InputError
from swin_deploy.runners.base import Runner
from swin_deploy.runners.batching import Batcher
from swin_deploy.serving.inputs import Item, expand
from swin_deploy.serving.rows import Row, row_of
from swin_deploy.support.progress import log
from swin_deploy.values.options import Depth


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

    def __init__(self, runner: Runner, top: int, depth: Depth | None = None) -> None:
        self._runner = runner
        self._top = top
        preprocessing = runner.manifest.preprocessing
        self._batcher = Batcher(runner, depth.applied(preprocessing) if depth else preprocessing)

    @property
    def warnings(self) -> list[str]:
        """Warnings about the bit depth of the images that were scored so far."""
        return self._batcher.warnings

    def stream(self, items: Iterable[Item], workers: int) -> Generator[Row]:
        """Yield the rows in order. Each worker decodes a few images and runs them, so decoding overlaps running."""
        remaining = iter(items)
        in_flight: deque[Future[list[Row]]] = deque()
        pool = ThreadPoolExecutor(workers)
        try:
            while chunk := list(itertools.islice(remaining, self._runner.manifest.signature.bulk)):
                in_flight.append(pool.submit(self.rows, chunk))
                if len(in_flight) > 2 * workers:
                    yield from in_flight.popleft().result()
            for future in in_flight:
                yield from future.result()
        finally:
            pool.shutdown(cancel_futures=True)
        for warning in self.warnings:
            log.warning("%s", warning)

    def rows(self, items: Sequence[Item]) -> list[Row]:
        """Score these images on the calling thread."""
        rows = [Row(image=item.name) for item in items]
        images = [(Path(item.path), item.name) for item in items]
        for result in self._batcher.run(images, self._runner.default_inputs):
            for index, position in enumerate(result.positions):
                if result.error:
                    rows[position]["error"] = str(result.error)
                else:
                    rows[position].update(row_of(self._runner.manifest, result.outputs, index, self._top))
        return rows
