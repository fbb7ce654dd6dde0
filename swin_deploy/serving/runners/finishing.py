"""The one loop from images to a task's results. `predict`, Ray, Triton and `verify` all use it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.errors import InputError
from swin_deploy.images.decode import Decoded, Source
from swin_deploy.images.header import Header
from swin_deploy.images.inputs import as_input
from swin_deploy.images.placement import Placement
from swin_deploy.images.preprocess import place
from swin_deploy.images.tiles import Tile, filled, part_of, tiles_of
from swin_deploy.serving.runners.batching import Batcher, BatchResult, Piece, as_row_error
from swin_deploy.serving.runners.tensors import TensorRunner
from swin_deploy.support.arrays import Array, Arrays, Size
from swin_deploy.tasks.base import Stitcher, Task
from swin_deploy.tasks.options import ResultOptions
from swin_deploy.tasks.result_size import check_result_size
from swin_deploy.tasks.setting_up import check_options, prompted, runs_in_tiles, task_for, tile_settings


@dataclass
class Finished:
    """The image at `position` in the input, with its result or its error.

    image: the decoded image, if it was asked for.
    outputs: the graph's outputs for it or, in tiles, for the first tile. They have no batch axis, and one may be
        `Enlarged`.
    name: what messages call it.
    header, missing: as in `Decoded`.
    """

    position: int
    result: Any = None
    error: InputError | None = None
    image: Image.Image | Array | None = None
    outputs: Arrays = field(default_factory=dict)
    name: object = None
    header: Header | None = None
    missing: Array | None = None

    def release(self) -> None:
        """Free the large arrays now. The loop may refer to this object until the next image has been decoded."""
        self.result = None
        self.image = None
        self.missing = None


@dataclass
class _Tiled:
    """An image of which some tiles are still to come. It has no `stitcher` once it has its result or its error."""

    finished: Finished
    stitcher: Stitcher[Any] | None
    remaining: int


class Finisher:
    """Runs images through a runner and decodes their outputs. Several threads may share one.

    `inputs` are the model's extra inputs that the caller gave. Without `every_output`, only the task's are fetched.
    """

    def __init__(
        self,
        runner: TensorRunner,
        preprocessing: Preprocessing,
        options: ResultOptions,
        inputs: Arrays | None = None,
        every_output: bool = True,
    ) -> None:
        manifest = runner.manifest
        check_options(manifest, options)
        self._runner = runner
        self._signature = manifest.signature
        self._preprocessing = preprocessing
        self._options = options
        given, self._prompt = prompted(manifest, runner.tokenizer, options.prompt, inputs or {})
        manifest.check_inputs(given)
        self._inputs = runner.default_inputs | given
        self.task = self._task_of(0)
        outputs = self._signature.outputs if every_output else self.task.decoding.outputs.values()
        self.batcher = Batcher(runner, preprocessing, for_task=list(outputs))
        self._picture_channels = self.task.decoding.classes if self.task.name == "image" else None

    def run(self, images: Iterable[tuple[Source, object]], keep_images: bool = False) -> Iterator[Finished]:
        """Run pairs of an image and its name. One that cannot be read comes before those that wait in a batch."""
        in_tiles = runs_in_tiles(self._runner.manifest, self._options)
        pieces = self._pieces(images, in_tiles, keep_images)
        for batch in self.batcher.run_pieces(pieces, self._inputs, overlapped=in_tiles):
            if not batch.pieces:
                yield Finished(batch.positions[0], error=batch.error)
            for row, piece in enumerate(batch.pieces):
                if in_tiles:
                    tiled, tile = piece.context
                    yield from self._add_tile(tiled, tile, batch, row)
                else:
                    finished, placement = piece.context
                    yield self._decode(finished, placement, batch, row)

    def _pieces(
        self, images: Iterable[tuple[Source, object]], in_tiles: bool, keep_images: bool
    ) -> Iterator[Piece | BatchResult]:
        for position, (source, name) in enumerate(images):
            check = partial(check_result_size, self.task, self._signature, name=name, in_tiles=in_tiles)
            try:
                with as_row_error(name):
                    decoded = self.batcher.read(source, name, self._picture_channels, check)
                    finished = Finished(position, name=name, header=decoded.header, missing=decoded.missing)
                    finished.image = decoded.image if keep_images else None
                    pieces = self._tiles(decoded, finished) if in_tiles else self._whole(decoded, finished)
            except InputError as error:
                yield BatchResult([position], error=error)
                continue
            del decoded, finished  # Or a large image would stay in memory until the next has been decoded.
            yield from pieces

    def _whole(self, decoded: Decoded, finished: Finished) -> Iterator[Piece]:
        pixels, placement = place(decoded.covered(), self._signature, self._preprocessing)
        return iter([self._piece(pixels, finished.position, (finished, placement))])

    def _tiles(self, decoded: Decoded, finished: Finished) -> Iterator[Piece]:
        tiles = list(self._tiles_of(decoded.header.size))
        task = self._task_of(finished.position)
        tiled = _Tiled(finished, task.stitcher(decoded.image, self._signature.channels, decoded.header), len(tiles))
        if not task.is_dense:
            finished.missing = None  # A detector's stitcher leaves those pixels out of each tile.

        def piece(tile: Tile) -> Piece:
            missing = None if decoded.missing is None else decoded.missing[*tile.stretches]
            part = Decoded(part_of(decoded.image, tile.stretches), decoded.header, missing)
            return self._tile_piece(part, tile, finished.position, (tiled, tile.with_missing(missing)))

        return (piece(tile) for tile in tiles if tiled.stitcher)

    def _tiles_of(self, size: Size) -> Iterator[Tile]:
        decoding = self.task.decoding
        overlap = self._options.overlap
        return tiles_of(size, self._signature, self._preprocessing, decoding.tile_step, overlap, decoding.border)

    def _tile_piece(self, part: Decoded, tile: Tile, position: int, context: object) -> Piece:
        """`part` is what the tile sees of its image."""
        settings = tile_settings(self._runner.manifest, self._preprocessing)
        return self._piece(filled(part.covered(), tile, self._signature.channels, settings), position, context)

    def _piece(self, pixels: Array, position: int, context: object) -> Piece:
        return Piece(position, as_input(pixels, self._signature, self._preprocessing), context)

    def _decode(self, finished: Finished, placement: Placement, batch: BatchResult, row: int) -> Finished:
        try:
            finished.outputs = self._outputs(batch, row)
            with as_row_error(finished.name):
                self._finish(finished, self._task_of(finished.position).decode(finished.outputs, placement))
        except InputError as error:
            finished.error = error
        return finished

    def _add_tile(self, tiled: _Tiled, tile: Tile, batch: BatchResult, row: int) -> Iterator[Finished]:
        if not tiled.stitcher:
            return
        finished = tiled.finished
        tiled.remaining -= 1
        try:
            outputs = self._outputs(batch, row)
            finished.outputs = finished.outputs or outputs
            with as_row_error(finished.name):
                tiled.stitcher.add(tile, outputs)
                if tiled.remaining:
                    return
                self._finish(finished, tiled.stitcher.result())
        except InputError as error:
            finished.error = error
        tiled.stitcher = None
        yield finished

    def _finish(self, finished: Finished, result: Any) -> None:
        if finished.missing is not None:
            result = self.task.without_missing(result, finished.missing)
        if self.task.is_dense:
            result = replace(result, header=finished.header, missing=finished.missing)
        finished.result = result

    def _outputs(self, batch: BatchResult, row: int) -> Arrays:
        if batch.error:
            raise batch.error
        outputs = self._signature.of_image(batch.outputs, row)
        self.task.check_finite(outputs)
        return outputs

    def _task_of(self, position: int) -> Task[Any]:
        """Each image may have a prompt of its own."""
        inputs = dict(self._inputs)
        for name, port in self._signature.inputs.items():
            if port.batched:
                rows = np.atleast_1d(inputs[name])
                inputs[name] = rows[position % len(rows)]
        task = task_for(self._runner.manifest, inputs, self._runner.tokenizer, self._prompt, self._options.threshold)
        return replace(task, preprocessing=self._preprocessing)  # The caller may have another white level.
