"""Average precision against a COCO file, as pycocotools computes it."""

from __future__ import annotations

import copy
import io
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from swin_deploy.errors import InputError, first_line, require
from swin_deploy.scoring.truth import Measures, Truth, distinct_names
from swin_deploy.support.arrays import Array
from swin_deploy.tasks.base import Task
from swin_deploy.tasks.coco import Annotations, result_of

# Average precision looks at weak detections too. COCO then keeps each class's best hundred in an image.
SCORE_FLOOR = 0.001
# An AP below this is near chance.
_LEAST_AP = 1
_RECALLS = np.linspace(0, 1, 101)
# The places of 0.5 and 0.75 among COCO's ten overlaps.
_AT_50 = 0
_AT_75 = 5
# pycocotools sees one image at a time, under this number.
_IMAGE = 1


@dataclass(frozen=True)
class _Matches:
    """One category in one image. `hits` and `misses` are [overlaps, detections], and one in a crowd is neither."""

    objects: int
    scores: Array
    hits: Array
    misses: Array


# An image's number, and its matches by their kind (box or mask) and their category.
_Matched = tuple[Any, dict[tuple[str, int], _Matches]]


class TrueBoxes(Truth):
    """Only the images that were run count, so the file may list more.

    pycocotools matches each image once. Summing the matches here lets a bootstrap weigh the images anew at little cost.
    """

    def __init__(self, task: Task[Any], images: Sequence[Path], file: Path) -> None:
        if file.is_dir():
            raise InputError(f"--truth {file} is a folder. For detections, give a COCO annotation file.")
        require("pycocotools", "Average precision")
        self._annotations = Annotations(file)
        document = self._annotations.document
        if not isinstance(document.get("annotations"), list):
            raise InputError(f"{file} has no list of annotations. Give a COCO file with the right answers.")
        self._numbers = self._annotations.image_ids([str(image) for image in images])
        self._entries = {image["id"]: image for image in document["images"]}
        self._answers = _answers(self._annotations, self._numbers)
        categories, reading = self._annotations.categories_of(task.class_names)
        self._categories = {index: int(number) for index, number in categories.items()}
        self.notes = [reading]
        names = {int(category["id"]): str(category["name"]) for category in document["categories"]}
        self._names = dict(zip(names, distinct_names(list(names.values()), len(names)), strict=True))
        has_masks = any(answer.get("segmentation") for own in self._answers.values() for answer in own)
        self._kinds = ("mask", "box") if task.name == "instances" and has_masks else ("box",)

    def compare(self, position: int, result: Any) -> _Matched:
        number = self._numbers[position]
        entry = self._entries[number]
        stated = (entry.get("height", result.size[0]), entry.get("width", result.size[1]))
        if tuple(map(as_text, stated)) != tuple(map(as_text, result.size)):
            raise InputError(
                f"{self._annotations.path} says that {entry['file_name']} is {stated[1]} wide and {stated[0]} high, "
                f"and upright it is {result.size[1]} by {result.size[0]}. Annotate the image as a viewer shows it."
            )
        results = [result_of(each, _IMAGE, self._categories) for each in result.to_dict()["detections"]]
        matches: dict[tuple[str, int], _Matches] = {}
        try:
            with redirect_stdout(io.StringIO()):  # pycocotools prints its progress.
                for kind in self._kinds:
                    matches |= _matched(self._answers[number], results, result.size, kind)
        except (KeyError, TypeError, ValueError, IndexError) as error:
            raise InputError(
                f"pycocotools cannot use {self._annotations.path} ({type(error).__name__}: {first_line(error)}). "
                "Give every annotation a valid segmentation, or none of them."
            ) from error
        return number, matches

    def weighing(self, compared: Sequence[_Matched]) -> Callable[[Array], Measures]:
        grouped: dict[tuple[str, int], dict[int, _Matches]] = defaultdict(dict)
        # Equal scores are ranked by their images' numbers, as in pycocotools.
        for image in sorted(range(len(compared)), key=lambda image: as_text(compared[image][0]).zfill(20)):
            for key, matches in compared[image][1].items():
                grouped[key][image] = matches
        curves = {key: _Curve(own) for key, own in sorted(grouped.items()) if any(m.objects for m in own.values())}

        def measures(weights: Array) -> Measures:
            figures: Measures = {}
            of_classes: Measures = {}
            for kind in self._kinds:
                found = {category: curve.weighed(weights) for (own, category), curve in curves.items() if own == kind}
                present = {category: each for category, each in found.items() if each is not None}
                if not present:
                    return {}
                precision, recall = np.mean(list(present.values()), axis=0)
                means = {"ap": precision.mean(), "ap50": precision[_AT_50], "ap75": precision[_AT_75]}
                figures |= {f"{kind}_{name}": mean for name, mean in (means | {"recall": recall.mean()}).items()}
                of_classes |= {f"{kind}_ap_of_{self._names[own]}": each[0].mean() for own, each in present.items()}
            return {name: float(100 * figure) for name, figure in (figures | of_classes).items()}

        return measures

    def near_chance(self, compared: Sequence[_Matched]) -> float | None:
        return 0.0 if next(iter(self.measures(compared).values()), _LEAST_AP) < _LEAST_AP else None


class _Curve:
    """One category's detections in all the images, best first."""

    def __init__(self, by_image: dict[int, _Matches]) -> None:
        matches = list(by_image.values())
        self._images = np.array(list(by_image))
        self._objects = np.array([each.objects for each in matches])
        order = np.argsort(-np.concatenate([each.scores for each in matches]), kind="stable")
        hits = np.hstack([each.hits for each in matches])
        # What comes after the last hit changes neither figure.
        order = order[: np.flatnonzero(hits[:, order].any(axis=0)).max(initial=-1) + 1]
        self._hits = hits[:, order]
        self._misses = np.hstack([each.misses for each in matches])[:, order]
        self._owners = np.repeat(self._images, [len(each.scores) for each in matches])[order]

    def weighed(self, weights: Array) -> Array | None:
        """[2, overlaps]: the average precision and the recall. None if the images that count have no such object."""
        objects = self._objects @ weights[self._images]
        if not objects:
            return None
        hits, misses = (np.cumsum(side * weights[self._owners], axis=1) for side in (self._hits, self._misses))
        precision = np.zeros((len(hits), hits.shape[1] + 1))  # It is 0 at any recall that is never reached.
        precision[:, :-1] = hits / np.maximum(hits + misses, 1)
        best_from_here = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        recall = hits / objects
        reached = np.array([np.searchsorted(row, _RECALLS) for row in recall])
        return np.stack([np.take_along_axis(best_from_here, reached, 1).mean(axis=1), recall.max(axis=1, initial=0)])


def _matched(
    answers: list[dict[str, Any]], results: list[dict[str, Any]], size: tuple[int, int], kind: str
) -> dict[tuple[str, int], _Matches]:
    """One image's detections against its annotations."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": _IMAGE, "height": size[0], "width": size[1]}],
        "categories": [{"id": number} for number in {each["category_id"] for each in (*answers, *results)}],
        "annotations": copy.deepcopy(answers),
    }
    truth.createIndex()
    unused = "bbox" if kind == "mask" else "segmentation"
    results = [{key: value for key, value in result.items() if key != unused} for result in results]
    evaluation = COCOeval(truth, truth.loadRes(results) if results else COCO(), "segm" if kind == "mask" else "bbox")
    evaluation.params.areaRng = evaluation.params.areaRng[:1]  # Objects of any size.
    evaluation.evaluate()
    matches = {}
    for found in filter(None, evaluation.evalImgs):
        counts = ~found["dtIgnore"].astype(bool)
        is_matched = found["dtMatches"] > 0
        objects = int(np.count_nonzero(found["gtIgnore"] == 0))
        scores = np.array(found["dtScores"])
        matches[kind, int(found["category_id"])] = _Matches(objects, scores, is_matched & counts, ~is_matched & counts)
    return matches


def _answers(annotations: Annotations, numbers: Sequence[Any]) -> dict[Any, list[dict[str, Any]]]:
    """The annotations of each of these images as pycocotools needs them. It would pass over a faulty one."""
    images = {as_text(number): number for number in numbers}
    categories = {as_text(category["id"]): int(category["id"]) for category in annotations.document["categories"]}
    answers: dict[Any, list[dict[str, Any]]] = {number: [] for number in numbers}
    for position, annotation in enumerate(annotations.document["annotations"], 1):
        try:
            image = images.get(as_text(annotation["image_id"]))
            if image is None:
                continue
            left, top, width, height = map(float, annotation["bbox"])
            area = float(annotation.get("area", width * height))
            if not math.isfinite(left + top + width + height + area):
                raise ValueError("its bbox or its area is not finite")
            checked = {
                "id": position,  # pycocotools takes a match with the id 0 for no match.
                "image_id": _IMAGE,
                "category_id": categories[as_text(annotation["category_id"])],
                "bbox": [left, top, width, height],
                "area": area,
                "iscrowd": int(annotation.get("iscrowd", 0)),
            }
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"Annotation {position} of {annotations.path} is faulty ({type(error).__name__}: {first_line(error)}). "
                "Give each an image_id, a category_id that the file lists, and a bbox of four numbers."
            ) from error
        answers[image].append(annotation | checked)
    return answers


def as_text(number: object) -> str:
    """The same for 7, 7.0 and "7"."""
    return str(number).removesuffix(".0")
