"""Finding the right answers for some images, and scoring one runner against them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from swin_deploy.errors import InputError
from swin_deploy.scoring.boxes import SCORE_FLOOR, TrueBoxes
from swin_deploy.scoring.images import Images
from swin_deploy.scoring.maps import TrueMaps
from swin_deploy.scoring.segments import TrueSegments
from swin_deploy.scoring.truth import Truth
from swin_deploy.serving.runners.tensors import TensorRunner
from swin_deploy.support.progress import counted
from swin_deploy.tasks.base import Task


@dataclass(frozen=True)
class Answers:
    """Some images, and their right answers. `name` says where those are."""

    name: str
    images: Images
    truth: Truth

    @property
    def threshold(self) -> float | None:
        return SCORE_FLOOR if isinstance(self.truth, TrueBoxes) else None

    def compared(self, runner: TensorRunner) -> list[Any]:
        """What each image adds to the runner's figures."""
        results = counted(self.images.results(runner, self.threshold), len(self.images.paths), "Scoring", "images")
        compared: list[Any] = []
        for result in results:
            if isinstance(result, InputError):
                raise result
            compared.append(self.truth.compare(len(compared), result))
            del result  # Or a large one would stay in memory beside the next.
        return compared


def read_truth(task: Task[Any], images: Images, place: Path, reduce_labels: bool) -> Truth:
    if reduce_labels:
        task = replace(task, decoding=replace(task.decoding, reduce_labels=True))
    if task.name == "panoptic":
        return TrueSegments(task, images.paths, place)
    return TrueMaps(task, images.paths, images.root, place) if task.is_dense else TrueBoxes(task, images.paths, place)
