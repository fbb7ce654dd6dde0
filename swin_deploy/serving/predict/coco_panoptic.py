"""Writing segments as the JSON of COCO's panoptic format. Its PNG files are those of `--save`."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.serving.predict.coco_results import CocoWriter, write_list
from swin_deploy.serving.predict.inputs import row_name
from swin_deploy.serving.predict.rows import Row
from swin_deploy.support.progress import log
from swin_deploy.tasks.base import Task
from swin_deploy.tasks.coco import Annotations, result_of

# By this start, a file of ours is told from true annotations, which `--output` must not replace.
PANOPTIC_START = '{"info": {"description": "Segments from swin-deploy predict"}'


class PanopticWriter(CocoWriter):
    """A PNG's `file_name` is its path under the folder `save`."""

    def __init__(
        self, names: Sequence[str], task: Task[Any], annotations: Annotations | None, save: Path | None
    ) -> None:
        super().__init__(names, task.labels, annotations)
        self._save = save
        self._listed = [
            {"id": index, "name": task.label(index), "isthing": int(index not in task.decoding.stuff)}
            for index in range(task.decoding.classes)
        ]
        if annotations:
            self._listed = annotations.document["categories"]
        if not save:
            log.warning("COCO's panoptic format keeps each image's pixels in a PNG. Add --save to get those.")

    def __call__(self, path: Path, rows: Iterable[Row], manifest: Manifest, top: int) -> None:
        with path.open("wb") as file:
            file.write(f'{PANOPTIC_START},\n"categories": {json.dumps(self._listed)},\n"images": '.encode())
            write_list(file, ({"id": number, "file_name": name} for name, number in self._numbers.items()))
            file.write(b',"annotations": ')
            write_list(file, (self._annotation(row) for row in rows if "segments" in row))
            file.write(b"}\n")

    def _annotation(self, row: Row) -> dict[str, Any]:
        segments = []
        for segment in row["segments"]:
            result = result_of(segment, None, self._categories)
            del result["image_id"]
            segments.append(result | {"id": segment["id"], "area": segment["area"], "iscrowd": 0})
        name = Path(row["image"]).with_suffix(".png").name
        if self._save:
            name = Path(row["saved"][0]).relative_to(row_name(os.path.abspath(self._save))).as_posix()
        return {"image_id": self._numbers[row["image"]], "file_name": name, "segments_info": segments}
