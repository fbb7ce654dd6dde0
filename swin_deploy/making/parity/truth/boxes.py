"""Average precision against a COCO file, as pycocotools computes it."""

from __future__ import annotations

import copy
import io
import math
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from swin_deploy.errors import InputError, first_line, require
from swin_deploy.tasks.base import Task
from swin_deploy.tasks.coco import Annotations, result_of

_Results = list[dict[str, Any]]


class TrueBoxes:
    """Only the images that were run count, so the file may list more."""

    def __init__(self, task: Task[Any], images: Sequence[Path], file: Path) -> None:
        if file.is_dir():
            raise InputError(f"--truth {file} is a folder. For detections, give a COCO annotation file.")
        require("pycocotools", "Average precision")
        self._task = task
        self._annotations = Annotations(file)
        if not isinstance(self._annotations.document.get("annotations"), list):
            raise InputError(f"{file} has no list of annotations. Give a COCO file with the right answers.")
        self._numbers = self._annotations.image_ids([str(image) for image in images])
        self._entries = {image["id"]: image for image in self._annotations.document["images"]}
        self._answers = _answers(self._annotations, self._numbers)
        self._categories, reading = self._annotations.categories_of(task.class_names)
        self.notes = [reading]

    def compare(self, position: int, result: Any) -> _Results:
        number = self._numbers[position]
        entry = self._entries[number]
        stated = (entry.get("height", result.size[0]), entry.get("width", result.size[1]))
        if tuple(map(_as_text, stated)) != tuple(map(_as_text, result.size)):
            raise InputError(
                f"{self._annotations.path} says that {entry['file_name']} is {stated[1]} wide and {stated[0]} high, "
                f"and upright it is {result.size[1]} by {result.size[0]}. Annotate the image as a viewer shows it."
            )
        return [result_of(each, number, self._categories) for each in self._task.row(result)["detections"]]

    def measures(self, compared: Sequence[_Results]) -> dict[str, float]:
        results = [result for of_image in compared for result in of_image]
        kinds = {"box_ap": "bbox"}
        has_masks = any(annotation.get("segmentation") for annotation in self._answers)
        if self._task.name == "instances" and has_masks:
            kinds = {"mask_ap": "segm"} | kinds
        try:
            with redirect_stdout(io.StringIO()):  # pycocotools prints its progress.
                figures = {name: self._precision(results, kind) for name, kind in kinds.items()}
        except (KeyError, TypeError, ValueError, IndexError) as error:
            raise InputError(
                f"pycocotools cannot use {self._annotations.path} ({type(error).__name__}: {first_line(error)}). "
                "Give every annotation a valid segmentation, or none of them."
            ) from error
        return {name: 100 * figure for name, figure in figures.items() if figure >= 0}

    def chance(self, compared: Sequence[_Results]) -> float:
        return 0.0

    def _precision(self, results: _Results, kind: str) -> float:
        """The mean over overlaps from 0.5 to 0.95. It is -1 if the images have no annotations."""
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval

        if not results:
            return 0.0
        truth = COCO()
        truth.dataset = {"info": {}} | self._annotations.document | {"annotations": copy.deepcopy(self._answers)}
        truth.createIndex()
        results = copy.deepcopy(results)
        if kind == "segm":  # With a box, pycocotools would take that for the mask's area.
            for result in results:
                del result["bbox"]
        evaluation = COCOeval(truth, truth.loadRes(results), kind)
        evaluation.params.imgIds = self._numbers
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        return float(evaluation.stats[0])


def _answers(annotations: Annotations, numbers: Sequence[Any]) -> list[dict[str, Any]]:
    """The annotations of these images as pycocotools needs them. It would pass over a faulty one with no word."""
    images = {_as_text(number): number for number in numbers}
    categories = {_as_text(category["id"]): category["id"] for category in annotations.document["categories"]}
    answers: list[dict[str, Any]] = []
    for position, annotation in enumerate(annotations.document["annotations"], 1):
        try:
            image = images.get(_as_text(annotation["image_id"]))
            if image is None:
                continue
            left, top, width, height = map(float, annotation["bbox"])
            area = float(annotation.get("area", width * height))
            if not math.isfinite(left + top + width + height + area):
                raise ValueError("its bbox or its area is not finite")
            checked = {
                "id": len(answers) + 1,  # pycocotools takes a match with the id 0 for no match.
                "image_id": image,
                "category_id": categories[_as_text(annotation["category_id"])],
                "bbox": [left, top, width, height],
                "area": area,
                "iscrowd": int(annotation.get("iscrowd", 0)),
            }
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"Annotation {position} of {annotations.path} is faulty ({type(error).__name__}: {first_line(error)}). "
                "Give each an image_id, a category_id that the file lists, and a bbox of four numbers."
            ) from error
        answers.append(annotation | checked)
    return answers


def _as_text(number: object) -> str:
    """The same for 7, 7.0 and "7"."""
    return str(number).removesuffix(".0")
