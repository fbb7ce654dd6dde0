"""Joining the detections of overlapping tiles, so that each object is found once.

Two tiles see the same objects where they overlap, so their detections are matched one to one by how they agree there.
An object is taken from the tile that saw the most of it, and the others add what lies beyond that tile.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from swin_deploy.images.tiles import Tile
from swin_deploy.support.arrays import Size
from swin_deploy.tasks.detectors import Detection
from swin_deploy.tasks.drawing import Box
from swin_deploy.tasks.run_lengths import Patch, decode_patch, encode_patch

# The least IoU of a match. It is low because the boxes of two parts of a slanting object share little.
_LEAST_OVERLAP = 0.1
# The same for two classes. A tile that sees only a part of an object may take it for another.
_LEAST_OVERLAP_OF_UNLIKE = 0.5
# Boxes are compared with this many pixels around them, so that they meet even if the tiles do not overlap.
_MARGIN = 2


@dataclass(frozen=True, eq=False)
class _View:
    """An object as one tile sees it. `area` is the tile's, and like `box` is in the image's pixels.

    own: the part of the image in which that tile is the most central.
    """

    detection: Detection
    box: Box
    area: Box
    own: Box

    def patch(self) -> Patch:
        assert self.detection.mask
        patch = decode_patch(self.detection.mask)
        return replace(patch, top=patch.top + int(self.area[1]), left=patch.left + int(self.area[0]))


class Seams:
    """Gathers the detections of the tiles of an image of this size. The tiles must come row by row."""

    def __init__(self, size: Size) -> None:
        self._size = size
        self._views: list[_View] = []
        self._recent: list[list[_View]] = []
        self._matches: list[tuple[tuple[bool, float], _View, _View]] = []

    def add(self, tile: Tile, detections: Iterable[Detection]) -> None:
        """The detections are in the tile's own pixels."""
        rows = tile.rows
        columns = tile.columns
        area = (columns.start, rows.start, columns.stop, rows.stop)
        own = (columns.own.start, rows.own.start, columns.own.stop, rows.own.stop)
        views = []
        for detection in detections:
            left, top, right, bottom = detection.box
            box = _shared((left + area[0], top + area[1], right + area[0], bottom + area[1]), area)
            if _surface(box):
                views.append(_View(detection, box, area, own))
        self._recent = [earlier for earlier in self._recent if earlier[0].area[3] >= rows.start]
        for earlier in self._recent:
            self._match(earlier, views, _shared(_grown(earlier[0].area), _grown(area)))
        if views:
            self._recent.append(views)
            self._views += views

    def detections(self) -> list[Detection]:
        """Each object once, best first."""
        groups = {view: [view] for view in self._views}
        for _, one, other in sorted(self._matches, key=lambda match: match[0], reverse=True):
            joined = groups[one] + groups[other]
            if len({view.area for view in joined}) == len(joined):  # What one tile tells apart stays apart.
                groups.update(dict.fromkeys(joined, joined))
        found = (self._joined(group) for view, group in groups.items() if view is group[0])
        return sorted(filter(None, found), key=lambda detection: -detection.score)

    def _match(self, earlier: list[_View], later: list[_View], seam: Box) -> None:
        if not _surface(seam):
            return
        near = ([view for view in views if _surface(_shared(_grown(view.box), seam))] for views in (earlier, later))
        for one, other in itertools.product(*near):
            is_alike = one.detection.index == other.detection.index
            overlap = _overlap(one, other, seam)
            if overlap >= (_LEAST_OVERLAP if is_alike else _LEAST_OVERLAP_OF_UNLIKE):
                self._matches.append(((is_alike, overlap), one, other))

    def _joined(self, views: Sequence[_View]) -> Detection | None:
        """None if the tile with the best view of the place saw nothing there, as for a sliver at another's edge."""
        extent = reduce(_around, (view.box for view in views))
        if not any(_has_middle_of(view.own, extent) for view in views):
            return None
        best = max(views, key=lambda view: (_surface(_shared(extent, view.area)), _has_middle_of(view.own, extent)))
        parts = [best, *(view for view in views if _shared(view.box, best.area) != view.box)]
        left, top, right, bottom = map(float, reduce(_around, (view.box for view in parts)))
        mask = None
        if best.detection.mask:
            mask = encode_patch(reduce(Patch.united, (view.patch() for view in parts)), self._size)
        return replace(best.detection, box=(left, top, right, bottom), mask=mask)


def _overlap(one: _View, other: _View, seam: Box) -> float:
    """The IoU within the seam: of the masks if both reach into it, and otherwise of the boxes."""
    first, second = (_shared(_grown(view.box), seam) for view in (one, other))
    both = _surface(_shared(first, second))
    if both and one.detection.mask:
        place = _shared(_around(first, second), _shared(one.area, other.area))
        ours, theirs = (view.patch().within(*map(round, place)) for view in (one, other))
        if ours.any() and theirs.any():
            return np.count_nonzero(ours & theirs) / np.count_nonzero(ours | theirs)
    return both / (_surface(first) + _surface(second) - both)


def _shared(one: Box, other: Box) -> Box:
    return max(one[0], other[0]), max(one[1], other[1]), min(one[2], other[2]), min(one[3], other[3])


def _around(one: Box, other: Box) -> Box:
    return min(one[0], other[0]), min(one[1], other[1]), max(one[2], other[2]), max(one[3], other[3])


def _grown(box: Box) -> Box:
    return box[0] - _MARGIN, box[1] - _MARGIN, box[2] + _MARGIN, box[3] + _MARGIN


def _surface(box: Box) -> float:
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)


def _has_middle_of(area: Box, box: Box) -> bool:
    return area[0] <= (box[0] + box[2]) / 2 < area[2] and area[1] <= (box[1] + box[3]) / 2 < area[3]
