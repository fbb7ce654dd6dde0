"""Object detection, and instance segmentation, which adds a mask to each box."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from swin_deploy.bundle.decoding import SpatialTask
from swin_deploy.images.header import Header
from swin_deploy.images.placement import Placement
from swin_deploy.images.preprocess import size_of
from swin_deploy.images.tiles import Tile
from swin_deploy.support.arrays import Array, Arrays, Size
from swin_deploy.tasks.base import WITHOUT_TIES, Stitcher, Task
from swin_deploy.tasks.detectors import Detection, read_detections
from swin_deploy.tasks.drawing import bright_colour_of, draw_box, tint
from swin_deploy.tasks.results import BaseResult
from swin_deploy.tasks.run_lengths import Patch, decode_patch, encode_patch
from swin_deploy.tasks.seams import Seams

# Two detections match if they have one class, overlap this much, which is COCO's strict limit, and have near scores.
_LEAST_OVERLAP = 0.75
_SCORE_TOLERANCE = 0.15
# An object with less than this share on pixels that have data was found in what stood in for the others.
_LEAST_SHARE_WITH_DATA = 0.2


@dataclass(frozen=True)
class Detections(BaseResult):
    """The objects in an image of this `size`, best first."""

    detections: tuple[Detection, ...]
    size: Size

    def to_dict(self) -> dict[str, Any]:
        entries = []
        for each in self.detections:
            entry = {"index": each.index, "label": each.label, "score": each.score, "box": list(each.box)}
            entries.append(entry | {"mask": each.mask} if each.mask else entry)
        return {"detections": entries}

    def above(self, threshold: float) -> Detections:
        return Detections(tuple(each for each in self.detections if each.score >= threshold), self.size)


class ObjectDetection(Task[Detections]):
    name: ClassVar[SpatialTask] = "detection"
    columns: ClassVar[dict[str, Any]] = {
        "detections": [
            {"index": int, "label": str, "score": float, "box": [float], "mask": {"size": [int], "counts": str}}
        ]
    }
    is_dense = False
    has_threshold = True
    default_limits: ClassVar = {"boxes_matched" + WITHOUT_TIES: 90}

    def decode(self, outputs: Arrays, placement: Placement) -> Detections:
        return Detections(tuple(read_detections(self, outputs, placement, self.threshold)), placement.image)

    def stitcher(
        self, image: Image.Image | Array, channels: int, header: Header | None = None, in_strips: bool = False
    ) -> Stitcher[Detections]:
        size = header.size if header else size_of(image)
        seams = Seams(size)

        def add(tile: Tile, outputs: Arrays) -> None:
            found = self.decode(outputs, tile.placement)
            seams.add(tile, (found if tile.missing is None else self.without_missing(found, tile.missing)).detections)

        return Stitcher(add, lambda: Detections(tuple(seams.detections()), size))

    def without_missing(self, result: Detections, missing: Array) -> Detections:
        kept = (_with_data(detection, missing) for detection in result.detections)
        return Detections(tuple(filter(None, kept)), result.size)

    def describe(self, row: dict[str, Any]) -> list[str]:
        lines = []
        for entry in row["detections"]:
            box = " ".join(f"{corner:.0f}" for corner in entry["box"])
            lines.append(f"{entry['score']:6.1%}  {entry['label']}  at {box}")
        return lines or [f"nothing with a score of {self.threshold:g} or more"]

    def draw(self, result: Detections, photograph: Image.Image) -> Image.Image:
        weakest_first = result.detections[::-1]
        for detection in weakest_first:
            if detection.mask and (patch := decode_patch(detection.mask)).pixels.size:
                tint(photograph, patch.pixels, bright_colour_of(detection.index), (patch.left, patch.top))
        for detection in weakest_first:
            text = f"{detection.label} {detection.score:.2f}"
            draw_box(photograph, detection.box, text, bright_colour_of(detection.index))
        return photograph

    def difference(self, reference: Detections, result: Detections) -> Array:
        """The pixels that the two sides cover with other objects, or with another number of them."""
        balance = np.zeros(reference.size, np.int64)
        for sign, side in ((1, reference), (-1, result)):
            for detection in side.detections:
                balance += sign * (detection.index + 1) * _covered(detection, side.size)
        return balance != 0

    @property
    def lowest_match(self) -> float:
        """The least score of a detection that can match one that is kept."""
        return max(self.threshold - _SCORE_TOLERANCE, 0)

    def compare(self, reference: Arrays, outputs: Arrays, placement: Placement) -> Array:
        lenient = replace(self, threshold=self.lowest_match)
        return self.compare_results(lenient.decode(reference, placement), lenient.decode(outputs, placement))

    def compare_results(self, reference: Detections, result: Detections) -> Array:
        """The detections that are matched, those that count, and the sum of the matched ones' overlaps.

        A detection counts if either side keeps it. Its match may be under the threshold, as that is a near tie.
        """
        wanted, found = (side.above(self.lowest_match).detections for side in (reference, result))
        counts = np.zeros(3)
        for first, second, overlap in self._pairs(wanted, found):
            if any(detection and detection.score >= self.threshold for detection in (first, second)):
                counts += (1 if first and second else 0, 1, overlap)
        return counts

    def measures(self, counts: Array) -> dict[str, float]:
        matched, total, overlap = counts.tolist()
        if not total:
            return {}
        (judged,) = self.default_limits
        figures = {judged.removesuffix(WITHOUT_TIES): 100 * matched / total}
        if matched:
            figures["mask_iou" if self.name == "instances" else "box_iou"] = 100 * overlap / matched
        return figures | {judged: 100 * matched / total}

    def _pairs(
        self, wanted: Sequence[Detection], found: Sequence[Detection]
    ) -> list[tuple[Detection | None, Detection | None, float]]:
        """Each detection once, with its match and their overlap if it has one. The closest pairs are made first."""
        candidates = []
        for row, first in enumerate(wanted):
            for column, second in enumerate(found):
                gap = abs(first.score - second.score)
                if first.index == second.index and gap <= _SCORE_TOLERANCE:
                    overlap = self._overlap(first, second)
                    candidates.append((overlap - gap, overlap, row, column))
        unmatched_wanted = dict(enumerate(wanted))
        unmatched_found = dict(enumerate(found))
        pairs: list[tuple[Detection | None, Detection | None, float]] = []
        for _, overlap, row, column in sorted(candidates, reverse=True):
            if overlap >= _LEAST_OVERLAP and row in unmatched_wanted and column in unmatched_found:
                pairs.append((unmatched_wanted.pop(row), unmatched_found.pop(column), overlap))
        pairs += [(detection, None, 0.0) for detection in unmatched_wanted.values()]
        pairs += [(None, detection, 0.0) for detection in unmatched_found.values()]
        return pairs

    def _overlap(self, first: Detection, second: Detection) -> float:
        return _box_overlap(first, second)


class Instances(ObjectDetection):
    name = "instances"
    default_limits: ClassVar = {"instances_matched" + WITHOUT_TIES: 90}

    def _overlap(self, first: Detection, second: Detection) -> float:
        boxes = _box_overlap(first, second)
        if not boxes:
            return 0.0
        one, other = (np.asarray(detection.mask_pixels()) for detection in (first, second))
        either = np.count_nonzero(one | other)
        return np.count_nonzero(one & other) / either if either else boxes


def _box_overlap(first: Detection, second: Detection) -> float:
    """The intersection over the union. Each box is a pixel larger, so that two flat ones can match."""
    one = first.box
    other = second.box
    width = min(one[2], other[2]) - max(one[0], other[0]) + 1
    height = min(one[3], other[3]) - max(one[1], other[1]) + 1
    if width <= 0 or height <= 0:
        return 0.0
    areas = sum((right - left + 1) * (bottom - top + 1) for left, top, right, bottom in (one, other))
    return width * height / (areas - width * height)


def _with_data(detection: Detection, missing: Array) -> Detection | None:
    """The part of an object that lies on pixels with data, if that is enough of it."""
    patch = decode_patch(detection.mask) if detection.mask else None
    if not (patch and patch.pixels.size):
        left, top, right, bottom = (max(round(corner), 0) for corner in detection.box)
        patch = Patch(np.ones_like(missing[top:bottom, left:right]), top, left)
    kept = patch.pixels & ~Patch(missing).within(*patch.box)
    if kept.sum() == patch.pixels.sum():
        return detection
    if kept.sum() < _LEAST_SHARE_WITH_DATA * patch.pixels.sum():
        return None
    patch = replace(patch, pixels=kept).trimmed()
    left, top, right, bottom = np.clip(detection.box, patch.box[:2] * 2, patch.box[2:] * 2).tolist()
    mask = encode_patch(patch, missing.shape) if detection.mask else None
    return replace(detection, box=(left, top, right, bottom), mask=mask)


def _covered(detection: Detection, size: Size) -> Array:
    if (mask := detection.mask_pixels()) is not None:
        return mask
    left, top, right, bottom = (max(round(corner), 0) for corner in detection.box)
    mask = np.zeros(size, bool)
    mask[top:bottom, left:right] = True
    return mask
