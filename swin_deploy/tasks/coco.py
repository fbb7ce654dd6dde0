"""COCO's files: reading annotations, and stating detections as results that pycocotools loads."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from swin_deploy.errors import InputError
from swin_deploy.support.names import CLASS_RULES, Names, composed, path_endings
from swin_deploy.support.textfiles import read_text

# The number of an image or a category. Some tools write it as text, and results must then do the same.
Id = int | str

_MOST_BYTES = 2**30
# The category of a class that the annotations do not have. pycocotools leaves such results out.
_NO_CATEGORY = -1


class Annotations:
    """A COCO annotation file, which gives each image and each category a number."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._files: list[tuple[str, Id]] = []
        self._categories: dict[Id, str] = {}
        self.document = read_text(path, self._parse, _MOST_BYTES)
        self._images = Names(self._files)

    def image_ids(self, paths: Sequence[str]) -> list[Any]:
        """The number of each image. No two files may have the same."""
        numbers = [self._image_id(os.path.abspath(path)) for path in paths]
        owners: dict[Any, str] = {}
        for number, path in zip(numbers, paths, strict=True):
            if os.path.abspath(owners.setdefault(number, path)) != os.path.abspath(path):
                raise InputError(
                    f"{owners[number]} and {path} match one entry of {self.path}. Give each its own file_name there."
                )
        return numbers

    def _image_id(self, name: str) -> Any:
        """That of the image whose `file_name` shares the longest ending with this path, and exactly if one does."""
        for ending in path_endings(name):
            numbers = set(self._images.find(ending))
            if len(numbers) > 1:
                raise InputError(
                    f"{self.path} lists {len(numbers)} images that could be {name}. Give each its own path."
                )
            if numbers:
                return numbers.pop()
        if namesakes := Names((os.path.basename(file), file) for file, _ in self._files).find(os.path.basename(name)):
            raise InputError(
                f"{self.path} lists {namesakes[0]}, whose folders are not those of {name}. "
                "Give each file_name as the end of its image's path."
            )
        raise InputError(f"{self.path} does not list the image {name}. Give the annotations of these images.")

    def categories_of(self, labels: Sequence[str]) -> tuple[dict[int, Id], str]:
        """Each class's category, and a sentence that says how they were paired."""
        named = self._by_name(labels)
        in_order = dict(enumerate(sorted(self._categories, key=int)))
        missing = [name for number, name in self._categories.items() if number not in named.values()]
        if not missing:
            return named, "Classes were matched to categories by name."
        if len(labels) == len(in_order) and named.items() <= in_order.items():
            return in_order, f"No class is named {', '.join(missing[:5])}, so classes and categories pair in order."
        by_number = {int(number): number for number in self._categories}
        if not named:
            return by_number, "No class has a category's name, so a class's index was taken for its category."
        # Several names that agree with the numbers are no accident, as with torchvision's 91 classes.
        if len(named) > 1 and named.items() <= by_number.items() and max(by_number) < len(labels):
            return by_number, f"No class is named {', '.join(missing[:5])}, so a class's index is its category."
        return named, f"Classes were matched to categories by name. No class is named {', '.join(missing[:5])}."

    def _by_name(self, labels: Sequence[str]) -> dict[int, Id]:
        """A category that some class names exactly is not also given to one that names it loosely."""
        taken = set(map(composed, labels))
        pairs = [(name, number) for number, name in self._categories.items()]
        exact = Names(pairs)
        loose = Names((pair for pair in pairs if composed(pair[0]) not in taken), *CLASS_RULES, _bare)
        named = {}
        for index, label in enumerate(labels):
            numbers = exact.find(label) or loose.find(label)
            if len(numbers) > 1:
                raise InputError(
                    f"{self.path} has {len(numbers)} categories that could be {label!r}. Give each its own name there."
                )
            if numbers:
                named[index] = numbers[0]
        return named

    def _parse(self, text: str) -> dict[str, Any]:
        document = json.loads(text)
        if not isinstance(document, dict) or not document.keys() >= {"images", "categories"}:
            raise ValueError("COCO annotations have the keys images and categories")
        try:
            for image in document["images"]:
                if not (parts := _parts(image["file_name"] or "")):
                    raise ValueError(f"the image {image['id']} has no file_name")
                self._files.append((os.path.join(*parts), image["id"]))
            for category in document["categories"]:
                int(category["id"])  # Any other text is refused.
                self._categories[category["id"]] = str(category["name"])
        except KeyError as error:
            raise ValueError(f"an image or a category has no {error}") from error
        return document


def result_of(detection: Mapping[str, Any], image_id: Any, categories: Mapping[int, Id] | None) -> dict[str, Any]:
    """One of a row's `detections` as a COCO result, whose box is a corner and a size."""
    left, top, right, bottom = detection["box"]
    index = detection["index"]
    result = {
        "image_id": image_id,
        "category_id": index if categories is None else categories.get(index, _NO_CATEGORY),
        "bbox": [left, top, right - left, bottom - top],
        "score": detection["score"],
    }
    if "mask" in detection:
        result["segmentation"] = detection["mask"]
    return result


def _parts(path: str) -> tuple[str, ...]:
    return tuple(part for part in PurePosixPath(path.replace("\\", "/")).parts if part != "..")


def _bare(name: str) -> str:
    """A name without its spaces and hyphens, or the article that a prompt puts before it."""
    words = name.replace("-", " ").split()
    return "".join(words[1:] if words[1:] and words[0] in ("a", "an", "the") else words)
