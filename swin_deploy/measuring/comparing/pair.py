"""Two bundles of one task, whose results are stated in one list of classes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from swin_deploy.errors import InputError
from swin_deploy.scoring.class_folders import are_named
from swin_deploy.scoring.images import Images
from swin_deploy.serving.runners.base import Runner
from swin_deploy.support.arrays import Array
from swin_deploy.tasks import Classes, DepthMap, Detections, Mask, Regions, Segments, Task
from swin_deploy.tasks.detection import ObjectDetection


class Pair:
    """The classes are those of OLD, and then those that only NEW has. A class that moved is found by its name.

    labels: their names. `new_labels` differ from those only where NEW has renamed a class.
    task: the task in those classes, if the bundles have one.
    """

    def __init__(self, new: Runner, old: Runner, images: Images) -> None:
        if new.manifest.task != old.manifest.task or bool(new.manifest.scores) != bool(old.manifest.scores):
            raise InputError("The two bundles give different kinds of answer. Compare bundles of one task.")
        self.new = new
        self.old = old
        self.images = images
        new_task, self.task = images.task(new), images.task(old)
        after, before = _names(new, new_task), _names(old, self.task)
        self._places = _places(after, before)
        self.count = max([len(before), *(place + 1 for place in self._places)])
        names = dict(zip(self._places, after, strict=True))
        self.new_labels = _listed(dict(enumerate(before)) | names, self.count)
        self.labels = _listed(names | dict(enumerate(before)), self.count) if are_named(before) else self.new_labels
        self._old_places = list(range(len(before)))
        if self.task and self.count:
            decoding = replace(self.task.decoding, classes=self.count)
            self.task = replace(self.task, decoding=decoding, labels=self.labels, phrases=())

    def results(self, images: Images, threshold: float | None = None) -> Iterator[tuple[Any, Any]]:
        """NEW's and OLD's for each image. Either may be an InputError."""
        if isinstance(self.task, ObjectDetection) and threshold is None:
            threshold = self.task.lowest_match
        for new, old in zip(images.results(self.new, threshold), images.results(self.old, threshold), strict=True):
            if isinstance(new, DepthMap) and isinstance(old, DepthMap):  # Score both on the pixels that both saw.
                unseen = np.isnan(new.depth) | np.isnan(old.depth)
                new, old = (replace(side, depth=np.where(unseen, np.nan, side.depth)) for side in (new, old))
            yield self._moved(new, self._places), self._moved(old, self._old_places)

    def _moved(self, result: Any, places: list[int]) -> Any:
        """The result with each class at its place in the shared list."""
        if places == list(range(self.count)):
            return result
        if isinstance(result, Classes):
            shares = None if result.probabilities is None else self._spread(result.probabilities, places, 0)
            return Classes(self._spread(result.logits, places, -np.inf), shares, self.labels)
        if isinstance(result, Regions):
            return Regions(self._spread(result.planes, places, 0), self.labels)
        if isinstance(result, Mask):
            table = np.full(2**16, 2**16 - 1, np.uint16)  # The highest value stands for no result.
            table[: len(places)] = places
            return Mask(table[result.classes], self.labels)
        if isinstance(result, Segments):
            return replace(result, segments=tuple(replace(each, index=places[each.index]) for each in result.segments))
        if isinstance(result, Detections):
            moves = dict(enumerate(places))
            found = (replace(each, index=moves.get(each.index, each.index)) for each in result.detections)
            return Detections(tuple(found), result.size)
        return result

    def _spread(self, rows: Array, places: list[int], absent: float) -> Array:
        spread = np.full((self.count, *rows.shape[1:]), absent, rows.dtype)
        spread[places] = rows
        return spread


def _names(runner: Runner, task: Task[Any] | None) -> list[str]:
    """One for each class. A class with no name has the one that transformers would make up."""
    manifest = runner.manifest
    labels = task.class_names if task else manifest.labels
    count = 0
    if manifest.scores:
        (count,) = manifest.signature.outputs[manifest.scores]
    elif task and task.name in ("segmentation", "regions", "panoptic"):
        count = task.decoding.classes
    return [*labels, *(f"LABEL_{index}" for index in range(len(labels), count))]


def _places(new: Sequence[str], old: Sequence[str]) -> list[int]:
    """Where each of NEW's classes is in the shared list. One with a new name in the place of a lost name is that."""
    free = defaultdict(list)
    for place, name in enumerate(old):
        free[name].append(place)
    kept = set(new)
    places = []
    spare = len(old)
    for index, name in enumerate(new):
        if free[name]:
            places.append(free[name].pop(0))
        elif index < len(old) and old[index] not in kept:
            places.append(index)
        else:
            places.append(spare)
            spare += 1
    return places


def _listed(names: dict[int, str], count: int) -> tuple[str, ...]:
    labels = tuple(names[place] for place in range(count))
    return labels if are_named(labels) else ()
