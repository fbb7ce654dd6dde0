"""Panoptic quality against COCO's panoptic format, by the rules of COCO's own evaluation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from swin_deploy.errors import InputError, first_line
from swin_deploy.images.decode import read_image
from swin_deploy.scoring.boxes import as_text
from swin_deploy.scoring.truth import Measures, Truth, distinct_names
from swin_deploy.support.arrays import Array, Size
from swin_deploy.support.names import some_of
from swin_deploy.tasks.base import Task
from swin_deploy.tasks.coco import Annotations
from swin_deploy.tasks.panoptic import Segments, shared_pixels

# A panoptic quality below this is near chance.
_LEAST_QUALITY = 1
_FORMAT = "Give a file in COCO's panoptic format, whose annotations have image_id, file_name and segments_info."


@dataclass(frozen=True)
class _Answer:
    """One image's PNG, and each segment's id, its category's place among the categories, and whether it is a crowd."""

    file: Path
    ids: Array
    categories: Array
    crowds: Array


class TrueSegments(Truth):
    """The PNG files of NAME.json are in the folder NAME, as in COCO itself, or else beside it."""

    def __init__(self, task: Task[Any], images: Sequence[Path], file: Path) -> None:
        if file.is_dir():
            raise InputError(f"--truth {file} is a folder. {_FORMAT}")
        annotations = Annotations(file)
        categories = annotations.document["categories"]
        places = {as_text(category["id"]): place for place, category in enumerate(categories)}
        self._answers = _answers(annotations, annotations.image_ids([str(image) for image in images]), places)
        numbers, reading = annotations.categories_of(task.labels)
        self._places = {index: places[as_text(number)] for index, number in numbers.items()}
        self._names = distinct_names([str(category["name"]) for category in categories], len(categories))
        marks = np.array([as_text(category.get("isthing")) for category in categories])
        self._kinds = {"things": np.isin(marks, ("1", "True")), "stuff": np.isin(marks, ("0", "False"))}
        self.notes = [reading]
        stuff = (index for index, place in self._places.items() if self._kinds["stuff"][place])
        if unfused := [task.label(index) for index in stuff if index not in task.decoding.stuff]:
            self.notes.append(f"The bundle does not fuse the stuff {some_of(unfused)}. Export it with --stuff.")

    def compare(self, position: int, result: Segments) -> Array:
        """[4, categories]: the summed IoU of the matches, and the matched, the false and the missed segments."""
        answer = self._answers[position]
        shape = (len(answer.ids) + 1, int(result.ids.max()) + 1)
        table = shared_pixels(_positions(answer, result.ids.shape), result.ids, shape)
        unlabelled, shared = table[0], table[1:]
        areas = shared.sum(axis=1)
        counts = np.zeros((4, len(self._names)))
        overlaps, matched, false, missed = counts
        np.add.at(missed, answer.categories[~answer.crowds], 1)
        for segment in result.segments:
            if (place := self._places.get(segment.index)) is None:
                continue
            both = np.where(answer.categories == place, shared[:, segment.id], 0)
            labelled = segment.area - unlabelled[segment.id]
            overlap = (both / (areas + labelled - both))[~answer.crowds].max(initial=0)
            if overlap > 0.5:
                overlaps[place] += overlap
                matched[place] += 1
                missed[place] -= 1
            elif labelled - both[answer.crowds].sum() >= segment.area / 2:
                false[place] += 1
        return counts

    def weighing(self, compared: Sequence[Array]) -> Callable[[Array], Measures]:
        counts = np.array(compared)
        return lambda weights: self._measures(np.tensordot(weights, counts, 1))

    def near_chance(self, compared: Sequence[Array]) -> float | None:
        return 0.0 if self.measures(compared).get("panoptic_quality", _LEAST_QUALITY) < _LEAST_QUALITY else None

    def _measures(self, counts: Array) -> Measures:
        """Each is a mean over the categories that either side has."""
        overlaps, matched, false, missed = counts
        segments = matched + (false + missed) / 2
        present = segments > 0
        if not present.any():
            return {}
        quality, recognition = np.stack([overlaps, matched]) / np.where(present, segments, 1)
        figures = {
            "panoptic_quality": quality[present],
            "segmentation_quality": (overlaps / np.maximum(matched, 1))[present],
            "recognition_quality": recognition[present],
        }
        figures |= {f"{kind}_pq": quality[present & is_kind] for kind, is_kind in self._kinds.items()}
        figures |= {f"pq_of_{self._names[place]}": quality[place] for place in np.flatnonzero(present)}
        return {name: float(100 * each.mean()) for name, each in figures.items() if each.size}


def _answers(annotations: Annotations, numbers: Sequence[Any], places: dict[str, int]) -> list[_Answer]:
    path = annotations.path
    folder = path.with_suffix("") if path.with_suffix("").is_dir() else path.parent
    found: dict[str, list[_Answer]] = {as_text(number): [] for number in numbers}
    try:
        for entry in annotations.document["annotations"]:
            if (own := found.get(as_text(entry["image_id"]))) is None:
                continue
            rows = [
                (int(each["id"]), places[as_text(each["category_id"])], int(each.get("iscrowd", 0)))
                for each in entry["segments_info"]
            ]
            ids, categories, crowds = np.array(sorted(rows), np.int64).reshape(-1, 3).T
            own.append(_Answer(folder / entry["file_name"].replace("\\", "/"), ids, categories, crowds > 0))
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(f"Cannot use {path} ({type(error).__name__}: {first_line(error)}). {_FORMAT}") from error
    for number, own in found.items():
        if len(own) != 1:
            raise InputError(f"{path} has {len(own)} annotations for the image {number}. Give it one.")
        if not own[0].file.is_file():
            raise InputError(f"{own[0].file} does not exist. Put the PNG files in the folder {path.with_suffix('')}.")
    return [found[as_text(number)][0] for number in numbers]


def _positions(answer: _Answer, size: Size) -> Array:
    """Each pixel's place among the answer's segments, counted from 1, or 0 if it is unlabelled."""
    colours = np.asarray(read_image(answer.file, 3))
    if colours.shape[:2] != size:
        raise InputError(
            f"{answer.file} is {colours.shape[1]} wide and {colours.shape[0]} high, and its image {size[1]} by "
            f"{size[0]}. Annotate the image as a viewer shows it."
        )
    ids = colours @ np.array([1, 256, 65536], np.uint32)
    present = np.unique(ids)
    if not np.array_equal(present[present > 0], answer.ids):
        raise InputError(
            f"The ids in {answer.file} are not those of its segments_info. List each segment once, and store its id "
            "as red + 256 * green + 65536 * blue, with 0 for unlabelled."
        )
    return np.searchsorted(answer.ids, ids, side="right")
