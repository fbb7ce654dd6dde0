"""Panoptic segmentation: every pixel belongs to at most one segment, which is an object or a class of stuff."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO, Any, ClassVar

import numpy as np
from PIL import Image

from swin_deploy.images.encode import write_png
from swin_deploy.images.geotiff import Raster
from swin_deploy.images.header import Header
from swin_deploy.images.placement import Placement
from swin_deploy.images.resample import resized
from swin_deploy.support.arrays import Array, Arrays, Size
from swin_deploy.tasks.base import WITHOUT_TIES, Stitcher, Task, sigmoid, softmax
from swin_deploy.tasks.contest import LEAST_HOLD, contest_of
from swin_deploy.tasks.drawing import Box, bright_colour_of, draw_box, tint
from swin_deploy.tasks.results import MapResult
from swin_deploy.tasks.run_lengths import Patch
from swin_deploy.tasks.segmentation import SMALLEST_JUDGED_SHARE
from swin_deploy.tasks.winners import LOWEST_SCORE

# These are a detector's limits too.
_LEAST_OVERLAP = 0.75
_SCORE_TOLERANCE = 0.15
_HOLD_TOLERANCE = 0.1
_ROWS_AT_ONCE = 512


@dataclass(frozen=True)
class Segment:
    """`id` is the value of its pixels, `index` is its class, and `box` is (x0, y0, x1, y1)."""

    id: int
    index: int
    label: str
    score: float
    area: int
    box: Box


@dataclass(frozen=True, eq=False)
class Segments(MapResult):
    """`ids` is [rows, columns] of uint16: the `id` of each pixel's segment, or 0 if it has none."""

    ids: Array
    segments: tuple[Segment, ...]

    def to_dict(self) -> dict[str, Any]:
        return {"segments": [vars(each) | {"box": list(each.box)} for each in self.segments]}

    @property
    def suffix(self) -> str:
        return ".png"

    def write(self, file: IO[bytes]) -> None:
        """In COCO's form, an id is red + 256 * green + 65536 * blue."""
        colours = np.zeros((*self.ids.shape, 3), np.uint8)
        colours[..., 0] = self.ids & 255
        colours[..., 1] = self.ids >> 8
        write_png(file, colours)

    def raster(self) -> Raster:
        return Raster(self.ids[..., None], no_data=0)


@dataclass(frozen=True, eq=False)
class _Queries:
    """One image's queries. `shares` is [queries, classes + 1]; `winners` and `holds` are as in `Contest`."""

    shares: Array
    winners: Array
    holds: Array


class Panoptic(Task[Segments]):
    name = "panoptic"
    columns: ClassVar[dict[str, Any]] = {
        "segments": [{"id": int, "index": int, "label": str, "score": float, "area": int, "box": [float]}]
    }
    has_threshold = True
    why_no_tiles = "each segment is judged on the whole image, and two tiles would cut it in two"
    default_limits: ClassVar = {"segments_matched" + WITHOUT_TIES: 90}

    def decode(self, outputs: Arrays, placement: Placement) -> Segments:
        return self._segments(self._queries(outputs, self._shares(outputs), placement))

    def stitcher(
        self, image: Image.Image | Array, channels: int, header: Header | None = None, in_strips: bool = False
    ) -> Stitcher[Segments]:
        raise NotImplementedError(self.why_no_tiles)

    def without_missing(self, result: Segments, missing: Array) -> Segments:
        result.ids[missing] = 0
        return self._measured(result.ids, {each.id: (each.index, each.score) for each in result.segments})

    def describe(self, row: dict[str, Any]) -> list[str]:
        lines = [f"{each['score']:6.1%}  {each['label']}  {each['area']:,} pixels" for each in row["segments"]]
        return lines or [f"no segment with a score of {self.threshold:g} or more"]

    def draw(self, result: Segments, photograph: Image.Image) -> Image.Image:
        for segment in result.segments:
            tint(photograph, result.ids == segment.id, bright_colour_of(segment.index))
        for segment in result.segments:
            draw_box(photograph, segment.box, f"{segment.label} {segment.score:.2f}", bright_colour_of(segment.index))
        return photograph

    def difference(self, reference: Segments, result: Segments) -> Array:
        """The pixels that do not lie in both segments of a matched pair, or in none on both sides."""
        partners = np.full(int(reference.ids.max()) + 1, -1, np.int32)
        partners[0] = 0
        for wanted, found, _ in _matches(reference, result):
            partners[wanted.id] = found.id
        return partners[reference.ids] != result.ids

    def compare(self, reference: Arrays, outputs: Arrays, placement: Placement) -> Array:
        """[with near ties or without, 3], as `_counts` gives them.

        Without near ties, a query takes the reference's scores and hold where its own are near those.
        """
        wanted, found = (self._queries(side, self._shares(side), placement) for side in (reference, outputs))
        is_near = np.abs(found.shares - wanted.shares).max(axis=1, keepdims=True) <= _SCORE_TOLERANCE
        following = self._queries(outputs, np.where(is_near, wanted.shares, found.shares), placement)
        is_near = np.abs(following.holds - wanted.holds) <= _HOLD_TOLERANCE
        following = replace(following, holds=np.where(is_near, wanted.holds, following.holds))
        first, second, third = map(self._segments, (wanted, found, following))
        return np.stack([_counts(first, second), _counts(first, third, SMALLEST_JUDGED_SHARE)])

    def compare_results(self, reference: Segments, result: Segments) -> Array:
        return np.stack([_counts(reference, result)] * 2)

    def measures(self, counts: Array) -> dict[str, float]:
        (matched, total, overlap), (judged_matched, judged, _) = counts.tolist()
        if not total:
            return {}
        figures = {"segments_matched": 100 * matched / total}
        if matched:
            figures["mask_iou"] = 100 * overlap / matched
        return figures | {"segments_matched" + WITHOUT_TIES: 100 * judged_matched / judged if judged else 100}

    def _shares(self, outputs: Arrays) -> Array:
        return softmax(self.output(outputs, "logits").astype(np.float32))

    def _queries(self, outputs: Arrays, shares: Array, placement: Placement) -> _Queries:
        """A query takes part if it is sure enough of a class. The last class is "no object"."""
        scores = shares.max(axis=1)
        kept = np.flatnonzero((shares.argmax(axis=1) < shares.shape[1] - 1) & (scores >= self.threshold))
        logits = np.maximum(self.output(outputs, "masks")[kept], LOWEST_SCORE, dtype=np.float32)
        if side := self.decoding.mask_side:
            logits = resized(logits, (side, side))
        contest = contest_of(sigmoid(logits) * scores[kept, None, None], placement, self.decoding.form)
        holds = np.zeros(len(shares))
        holds[kept] = contest.holds
        return _Queries(shares, np.array([0, *(kept + 1)], np.uint16)[contest.winners], holds)

    def _segments(self, queries: _Queries) -> Segments:
        """The queries of one class of stuff are fused into one segment, which has the best of their scores."""
        ids = np.zeros(len(queries.shares) + 1, np.uint16)
        found: dict[int, tuple[int, float]] = {}
        of_stuff: dict[int, int] = {}
        for query in np.flatnonzero(queries.holds > LEAST_HOLD):
            index = int(queries.shares[query].argmax())
            number = len(found) + 1
            if index in self.decoding.stuff:
                number = of_stuff.setdefault(index, number)
            _, earlier = found.get(number, (index, 0.0))
            found[number] = (index, max(float(queries.shares[query, index]), earlier))
            ids[query + 1] = number
        return self._measured(ids[queries.winners], found)

    def _measured(self, ids: Array, found: dict[int, tuple[int, float]]) -> Segments:
        """`found` has the class and the score of each id. One with no pixels is left out."""
        segments = []
        for number, (index, score) in found.items():
            patch = Patch(ids == number).trimmed()
            left, top, right, bottom = map(float, patch.box)
            if area := int(np.count_nonzero(patch.pixels)):
                segments.append(Segment(number, index, self.label(index), score, area, (left, top, right, bottom)))
        return Segments(ids, tuple(segments))


def shared_pixels(first: Array, second: Array, shape: Size) -> Array:
    """A table of this shape, with how many pixels have each pair of values."""
    table = np.zeros(shape, np.int64)
    for top in range(0, len(first), _ROWS_AT_ONCE):
        pairs = first[top : top + _ROWS_AT_ONCE].astype(np.intp) * shape[1] + second[top : top + _ROWS_AT_ONCE]
        table += np.bincount(pairs.ravel(), minlength=table.size).reshape(shape)
    return table


def _matches(reference: Segments, result: Segments) -> Iterator[tuple[Segment, Segment, float]]:
    """The pairs of one class that overlap enough, with their IoU. Above one half, no segment can have two."""
    shape = tuple(int(side.ids.max()) + 1 for side in (reference, result))
    table = shared_pixels(reference.ids, result.ids, shape)
    for wanted in reference.segments:
        for found in result.segments:
            both = int(table[wanted.id, found.id])
            overlap = both / (wanted.area + found.area - both)
            if wanted.index == found.index and overlap >= _LEAST_OVERLAP:
                yield wanted, found, overlap


def _counts(reference: Segments, result: Segments, smallest_share: float = 0) -> Array:
    """The matched pairs, those and the unmatched segments above this share of the pixels, and the pairs' summed IoU."""
    pairs = list(_matches(reference, result))
    alone = [
        *({*reference.segments} - {pair[0] for pair in pairs}),
        *({*result.segments} - {pair[1] for pair in pairs}),
    ]
    missed = sum(segment.area > smallest_share * reference.ids.size for segment in alone)
    return np.array([len(pairs), len(pairs) + missed, sum(overlap for _, _, overlap in pairs)])
