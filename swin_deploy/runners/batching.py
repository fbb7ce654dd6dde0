"""The one loop from images to a graph's outputs: decode, group into batches, and run."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from swin_deploy.errors import InputError
from swin_deploy.images.decode import Source
from swin_deploy.images.depth import Levels
from swin_deploy.images.inputs import input_row
from swin_deploy.runners.base import GraphFailure
from swin_deploy.values.signature import Signature
from swin_deploy.values.spec import Array, Arrays, Preprocessing

if TYPE_CHECKING:
    from swin_deploy.runners.base import Runner

# An input with more pixels than this is large: running one on every core would take too much memory.
LARGE_PIXELS = 512 * 512
LARGE_RUNS_AT_ONCE = 2


@dataclass(frozen=True)
class BatchResult:
    """The outputs for the images at `positions` in the input, or the error that they gave."""

    positions: list[int]
    outputs: Arrays = field(default_factory=dict)
    error: InputError | None = None


def batch_size(signature: Signature, pixels: int) -> int:
    """How many inputs of this many pixels to run together.

    An input larger than the bundle's OPT size gets a smaller batch, which holds no more pixels than a batch at OPT.
    """
    pixels_in_batch = signature.bulk * math.prod(signature.size)
    return max(min(pixels_in_batch // pixels, signature.bulk), signature.batch.min)


class Batcher:
    """Runs images through a runner in batches. Several threads may share one."""

    def __init__(self, runner: Runner, preprocessing: Preprocessing) -> None:
        self._runner = runner
        self._signature = runner.manifest.signature
        self._preprocessing = preprocessing
        self._levels = Levels()
        self._large_runs = threading.Semaphore(LARGE_RUNS_AT_ONCE)

    @property
    def warnings(self) -> list[str]:
        """Warnings about the bit depth of the images that were read so far."""
        return self._levels.warnings(self._signature.input_type == "uint8")

    def prepare(self, source: Source, name: object) -> Array:
        """One image as the graph takes it, without the batch axis. Messages call the image `name`."""
        return input_row(source, name, self._signature, self._preprocessing, self._levels)

    def run(self, images: Iterable[tuple[Source, object]], inputs: Arrays) -> Iterator[BatchResult]:
        """Run pairs of an image and its name. Consecutive images of one size share a batch.

        An image that cannot be read or run gives a result with an error, and the others go on. Each batched array in
        `inputs`, the model's extra inputs, has either one row for all the images or one row for each.
        """
        batch: dict[int, Array] = {}
        shape = None
        for position, (source, name) in enumerate(images):
            try:
                image = self.prepare(source, name)
            except InputError as error:
                yield BatchResult([position], error=error)
                continue
            if batch and image.shape != shape:
                yield from self._run_batch(batch, inputs)
                batch = {}
            batch[position] = image
            shape = image.shape
            if len(batch) == batch_size(self._signature, self._pixels(image)):
                yield from self._run_batch(batch, inputs)
                batch = {}
        if batch:
            yield from self._run_batch(batch, inputs)

    def _run_batch(self, batch: dict[int, Array], inputs: Arrays) -> list[BatchResult]:
        positions = list(batch)
        pixel_values = np.stack(list(batch.values()))
        batch_inputs = dict(inputs)
        for name, port in self._signature.inputs.items():
            if port.batched and name in inputs:
                rows = np.atleast_1d(inputs[name])
                batch_inputs[name] = rows[np.array(positions) % len(rows)]
        is_large = self._pixels(pixel_values[0]) > LARGE_PIXELS
        try:
            with self._large_runs if is_large else nullcontext():
                return [BatchResult(positions, self._runner.run_some(pixel_values, **batch_inputs))]
        except GraphFailure as error:
            if len(batch) == 1:
                return [BatchResult(positions, error=error)]
        # One image may be the cause, and it must not fail the others in its batch.
        results = []
        for position, image in batch.items():
            results += self._run_batch({position: image}, inputs)
        return results

    def _pixels(self, image: Array) -> int:
        return image.size // self._signature.channels
