"""The one loop from images to a graph's outputs: decode, group into batches, and run."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.bundle.signature import Signature
from swin_deploy.bundle.sizes import size_text
from swin_deploy.errors import InputError, UnavailableError
from swin_deploy.images.decode import Decoded, Source
from swin_deploy.images.depth import Levels
from swin_deploy.images.header import Header
from swin_deploy.images.inputs import as_input, read_input
from swin_deploy.images.limits import lack_of_memory
from swin_deploy.images.placement import Placement
from swin_deploy.images.preprocess import place
from swin_deploy.images.volumes import whole_volume
from swin_deploy.serving.runners.tensors import GraphFailure, TensorRunner
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.support.ordered import ordered_map

# An input with more pixels than this is large: running one on every core would take too much memory.
LARGE_PIXELS = 512 * 512
LARGE_RUNS_AT_ONCE = 2


@dataclass(frozen=True)
class Piece:
    """One row of a batch: the image at `position` in the input, or one of its tiles. `context` is the caller's own."""

    position: int
    pixels: Array
    context: Any = None


@dataclass(frozen=True)
class BatchResult:
    """The outputs for the images at `positions` in the input, or the error that they gave."""

    positions: list[int]
    outputs: Arrays = field(default_factory=dict)
    error: InputError | None = None
    pieces: Sequence[Piece] = ()


def batch_size(signature: Signature, pixels: int) -> int:
    """How many inputs of this many pixels to run together.

    An input larger than the bundle's OPT size gets a smaller batch, which holds no more pixels than a batch at OPT.
    """
    pixels_in_batch = signature.bulk * math.prod(signature.size)
    return max(min(pixels_in_batch // pixels, signature.bulk), signature.batch.min)


@contextmanager
def as_row_error(name: object) -> Iterator[None]:
    """A codec or memory that one image lacks is an error of that image, and the others can go on."""
    try:
        yield
    except UnavailableError as error:
        raise InputError(str(error)) from error
    except MemoryError as error:
        raise lack_of_memory(name) from error


class Batcher:
    """Runs images through a runner in batches. Several threads may share one.

    `for_task` names the outputs that a task needs, if they are for one.
    """

    def __init__(self, runner: TensorRunner, preprocessing: Preprocessing, for_task: Sequence[str] = ()) -> None:
        self._for_task = for_task
        self._runner = runner
        self._signature = runner.manifest.signature
        self._preprocessing = preprocessing
        self._levels = Levels()
        self._large_runs = threading.Semaphore(LARGE_RUNS_AT_ONCE)

    @property
    def warnings(self) -> list[str]:
        """Warnings about the images that were read so far."""
        return self._levels.warnings(self._signature.input_type == "uint8")

    def read(
        self,
        source: Source,
        name: object,
        picture_channels: int | None = None,
        check: Callable[[Header], None] | None = None,
    ) -> Decoded:
        """One image before any resizing. The arguments are those of `read_for_model`."""
        settings = self._preprocessing
        return read_input(source, name, self._signature, settings, self._levels, picture_channels, check)

    def prepare(self, source: Source, name: object) -> Array:
        """One image as the graph takes it, without the batch axis."""
        with as_row_error(name):
            image = self.read(source, name).covered()
            if self._signature.takes_volumes:
                pixels = whole_volume(np.asarray(image), name, self._signature.size, self._preprocessing)
            else:
                pixels, placement = place(image, self._signature, self._preprocessing)
                self._check_not_shrunk(placement, name)
            return as_input(pixels, self._signature, self._preprocessing)

    def _check_not_shrunk(self, placement: Placement, name: object) -> None:
        """Scores and masks stand for an image at any scale, but a picture of a shrunk image has lost its detail."""
        manifest = self._runner.manifest
        may_give_pictures = manifest.task == "image" or not (manifest.scores or manifest.decoding)
        if may_give_pictures and self._preprocessing.keeps_every_pixel and placement.scaled != placement.image:
            remedy = "Use `results`" if manifest.decoding else "Export with a larger --size, or with --task image"
            raise InputError(
                f"The image {name} is {size_text(placement.image)}, and this bundle, which never shrinks one, takes at "
                f"most {size_text(self._signature.largest_size)}. {remedy}, which runs it in tiles."
            )

    def run(self, images: Iterable[tuple[Source, object]], inputs: Arrays) -> Iterator[BatchResult]:
        """Run pairs of an image and its name. Consecutive images of one size share a batch.

        An image that cannot be read or run gives a result with an error, and the others go on. Each batched array in
        `inputs`, the model's extra inputs, has either one row for all the images or one row for each.
        """

        def pieces() -> Iterator[Piece | BatchResult]:
            for position, (source, name) in enumerate(images):
                try:
                    yield Piece(position, self.prepare(source, name))
                except InputError as error:
                    yield BatchResult([position], error=error)

        return self.run_pieces(pieces(), inputs)

    def run_pieces(
        self, pieces: Iterable[Piece | BatchResult], inputs: Arrays, overlapped: bool = False
    ) -> Iterator[BatchResult]:
        """As `run`, for inputs that are ready. Any result among them is passed on.

        If `overlapped`, a batch runs while the caller works on the results of the one before.
        """

        def run(batch: list[Piece] | BatchResult) -> list[BatchResult]:
            return [batch] if isinstance(batch, BatchResult) else self._run_batch(batch, inputs)

        batches = self._batches(pieces)
        for results in ordered_map(run, batches, LARGE_RUNS_AT_ONCE, ahead=1) if overlapped else map(run, batches):
            yield from results

    def _batches(self, pieces: Iterable[Piece | BatchResult]) -> Iterator[list[Piece] | BatchResult]:
        batch: list[Piece] = []
        for piece in pieces:
            if isinstance(piece, BatchResult):
                yield piece
                continue
            if batch and piece.pixels.shape != batch[0].pixels.shape:
                yield batch
                batch = []
            batch.append(piece)
            if len(batch) == batch_size(self._signature, self._pixels(piece.pixels)):
                yield batch
                batch = []
        if batch:
            yield batch

    def _run_batch(self, batch: list[Piece], inputs: Arrays) -> list[BatchResult]:
        positions = [piece.position for piece in batch]
        pixel_values = batch[0].pixels[None] if len(batch) == 1 else np.stack([piece.pixels for piece in batch])
        batch_inputs = dict(inputs)
        for name, port in self._signature.inputs.items():
            if port.batched and name in inputs:
                rows = np.atleast_1d(inputs[name])
                batch_inputs[name] = rows[np.array(positions) % len(rows)]
        is_large = self._pixels(pixel_values[0]) > LARGE_PIXELS
        try:
            with self._large_runs if is_large else nullcontext():
                outputs = self._runner.run_for_task(pixel_values, batch_inputs, self._for_task)
            return [BatchResult(positions, outputs, pieces=batch)]
        except GraphFailure as error:
            if len(batch) == 1:
                return [BatchResult(positions, error=error, pieces=batch)]
        # One image may be the cause, and it must not fail the others in its batch.
        return [result for piece in batch for result in self._run_batch([piece], inputs)]

    def _pixels(self, image: Array) -> int:
        return image.size // self._signature.channels
