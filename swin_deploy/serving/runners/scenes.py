"""The loop from a scene to its result, which holds only one row of tiles of either."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from swin_deploy.images.decode import NO_DATA_AT_ALL, Decoded, alpha_of, named_errors
from swin_deploy.images.scenes import Scene
from swin_deploy.images.tiles import Tile
from swin_deploy.serving.runners.batching import Piece
from swin_deploy.serving.runners.finishing import Finished, Finisher
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.tasks.picture import Picture, repeat_alpha
from swin_deploy.tasks.result_size import check_result_size

# Tiles with no data wait for the outputs of the next tile that runs. After this many, one of them runs.
_MOST_WAITING = 1024


class SceneFinisher(Finisher):
    """Runs a scene in tiles, and gives its result in strips of whole rows."""

    def strips(self, scene: Scene) -> Iterator[Finished]:
        """They come from the top down, and a detector has only one. All have the outputs of the first tile."""
        task = self.task
        height, width = scene.header.size
        rows_at_once = min(height, self._signature.size[0])
        check_result_size(task, self._signature, replace(scene.header, size=(rows_at_once, width)), scene.name, True)
        stitcher = None
        has_data = False
        done = 0
        for tile, part, outputs in self._run_tiles(scene):
            if not stitcher:
                assert part
                header = replace(part.header, size=scene.header.size)
                stitcher = task.stitcher(part.image, self._signature.channels, header, in_strips=True)
                first = Finished(0, outputs=outputs, name=scene.name, header=header)
            stitcher.add(tile, outputs)
            has_data = has_data or not _is_empty(tile)
            if not task.is_dense:
                continue
            if not tile.columns.start:
                missing = _RowOfTiles(tile)
                alpha = _RowOfTiles(tile)
            missing.add(tile, tile.missing)
            if part and (seen := alpha_of(part.image, self._signature.channels)) is not None:
                alpha.add(tile, tile.without_border(seen))
            if tile.ends_row:
                result = stitcher.result()
                rows = range(done, done + result.size[0] * width // result.size[1])
                done = rows.stop
                if isinstance(result, Picture) and result.has_alpha:
                    repeat_alpha(alpha.part(rows), result.pixels)
                if rows:
                    gaps = missing.part(rows)
                    strip = replace(first, missing=gaps if gaps.any() else None)
                    self._finish(strip, result)
                    yield strip
        assert stitcher
        if not has_data:
            with named_errors(scene.name):
                raise ValueError(NO_DATA_AT_ALL)
        if not task.is_dense:
            yield replace(first, result=stitcher.result())

    def _run_tiles(self, scene: Scene) -> Iterator[tuple[Tile, Decoded | None, Arrays]]:
        """Each tile in turn, with its pixels and its outputs.

        The model is spared a tile with no data. None of its result is kept, so it gets another's outputs.
        """
        waiting: deque[tuple[Tile, Decoded | None]] = deque()

        def pieces() -> Iterator[Piece]:
            for index, tile in enumerate(self._tiles_of(scene.header.size)):
                part = self.batcher.read(scene.window(*tile.stretches), scene.name, self._picture_channels)
                tile = tile.with_missing(part.missing)
                if index and _is_empty(tile) and len(waiting) < _MOST_WAITING:
                    waiting.append((replace(tile, missing=np.broadcast_to(True, tile.placement.image)), None))
                else:
                    waiting.append((tile, part))
                    yield self._tile_piece(part, tile, 0, None)

        for batch in self.batcher.run_pieces(pieces(), self._inputs, overlapped=True):
            for row in range(len(batch.pieces)):
                outputs = self._outputs(batch, row)
                part = None
                while not part:
                    tile, part = waiting.popleft()
                    yield tile, part, outputs
        for tile, part in waiting:
            yield tile, part, outputs


def _is_empty(tile: Tile) -> bool:
    return tile.missing is not None and bool(tile.missing.all())


class _RowOfTiles:
    """A value for each pixel that one row of tiles covers. Those of a tile that gives none are 0."""

    def __init__(self, first: Tile) -> None:
        self._top = first.rows.start
        self._values = np.zeros((first.rows.stop - self._top, first.columns.length), bool)

    def add(self, tile: Tile, values: Array | None) -> None:
        if values is not None:
            self._values = self._values.astype(values.dtype, copy=False)
            self._values[:, tile.columns.start : tile.columns.stop] = values

    def part(self, rows: range) -> Array:
        """Those in these rows of the scene."""
        return self._values[rows.start - self._top : rows.stop - self._top]
