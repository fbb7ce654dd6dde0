"""Writing detections as COCO results."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import IO, Any

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.serving.predict.rows import Row
from swin_deploy.support.progress import log
from swin_deploy.tasks.coco import Annotations, result_of


class CocoWriter:
    """Numbers the images and the classes as the annotations do, if there are any.

    Without them an image's number is its file's name, as in COCO itself, or else its position from 1.
    """

    def __init__(self, names: Sequence[str], labels: Sequence[str], annotations: Annotations | None) -> None:
        self._categories = None
        self._numbers: dict[str, Any] = {}
        stems = {name: PurePath(name).stem for name in names}
        if annotations:
            self._numbers = dict(zip(names, annotations.image_ids(names), strict=True))
            self._categories, reading = annotations.categories_of(labels)
            log.info("%s", reading)
        elif all(stem.isdecimal() for stem in stems.values()):
            self._numbers = {name: int(stem) for name, stem in stems.items()}
        if not annotations and len(set(self._numbers.values())) < len(stems):
            self._numbers = {name: position for position, name in enumerate(stems, 1)}
            log.warning("The images are numbered by position. Give --annotations to use a COCO file's numbers.")

    def __call__(self, path: Path, rows: Iterable[Row], manifest: Manifest, top: int) -> None:
        with path.open("wb") as file:
            write_list(file, self._results(rows))

    def write_masks(self, rows: Iterable[Row], file: IO[bytes]) -> None:
        """The results without their boxes. Where there is a box, pycocotools takes its area for the mask's."""
        write_list(file, ({key: each[key] for key in each if key != "bbox"} for each in self._results(rows)))

    def _results(self, rows: Iterable[Row]) -> Iterator[dict[str, Any]]:
        for row in rows:
            for detection in row.get("detections", ()):
                result = result_of(detection, self._numbers[row["image"]], self._categories)
                yield result | {"file_name": row["image"], "label": detection["label"]}


def write_list(file: IO[bytes], results: Iterable[dict[str, Any]]) -> None:
    file.write(b"[")
    separator = b"\n"
    for result in results:
        file.write(separator + json.dumps(result, allow_nan=False).encode())
        separator = b",\n"
    file.write(b"\n]\n")
