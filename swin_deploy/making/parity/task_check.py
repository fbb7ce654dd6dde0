"""Parity in the task's own units: pixels that agree, boxes that match, the error of depth or alpha, and PSNR."""

from __future__ import annotations

from typing import Any

import numpy as np

from swin_deploy.bundle.decoding import TaskName
from swin_deploy.bundle.limits import Limits
from swin_deploy.bundle.parity_report import ImageResult, StageResult, Status
from swin_deploy.bundle.store import Bundle
from swin_deploy.errors import InputError
from swin_deploy.images.feed import ImageBatch
from swin_deploy.serving.runners.checks.candidates import Candidate
from swin_deploy.serving.runners.checks.verdicts import WORST_IMAGES
from swin_deploy.serving.runners.samples import read_examples
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.support.options import flag
from swin_deploy.support.sqnr import comparable, sqnr
from swin_deploy.tasks import TASKS
from swin_deploy.tasks.base import WITHOUT_TIES, Limit, Task
from swin_deploy.tasks.figures import amount, figure_text, figures_text
from swin_deploy.tasks.setting_up import task_for


def check_task_limits(task: TaskName, limits: Limits) -> None:
    """Refuse a limit that this task has no figure for."""
    own = TASKS[task].limit_keywords if task in TASKS else ("min_agreement",)
    for keyword in limits.of_task:
        if keyword not in own:
            raise InputError(f"{flag(keyword)} does not apply to the task {task}. Remove it.")


def task_of(bundle: Bundle, tokenizer: str | None = None) -> Task[Any]:
    """The bundle's task for its stored examples, which are the inputs that the gate runs."""
    assert bundle.manifest.decoding
    return task_for(bundle.manifest, read_examples(bundle), tokenizer, bundle.manifest.decoding.prompt)


class TaskTally:
    """The running comparison of one route's results with the reference's."""

    def __init__(self, task: Task[Any]) -> None:
        self._task = task
        self._images: list[ImageResult] = []
        self._counts: Array = np.zeros(())
        self._counts_following: Array = np.zeros(())
        self._problem: str | None = None

    def add(self, batch: ImageBatch, wanted: Arrays, outputs: Arrays, followed: Arrays | None = None) -> None:
        """Every output has a row for each image. `followed` are the reference's when it selected as the graph did."""
        task = self._task
        for row, (name, placement) in enumerate(zip(batch.names, batch.placements, strict=True)):
            own, found = ({key: side[key][row] for key in task.decoding.outputs.values()} for side in (wanted, outputs))
            try:
                task.check_finite(own)
            except InputError:
                continue  # The model itself has no result for this image.
            references = [own]
            if followed and not all(np.array_equal(followed[key][row], own[key]) for key in own):
                references.append({key: followed[key][row] for key in own})
            try:
                task.check_finite(found)
                each = task.compare_each(references, found, placement.within_canvas)
            except InputError as error:
                self._problem = self._problem or f"{name}: {str(error).partition('. ')[0]}"
                continue
            counts = each[0]
            self._counts = self._counts + counts
            if followed:
                self._counts_following = self._counts_following + each[-1]
            if measures := task.measures(counts):
                worst = min(sqnr(*comparable(own[key][None], found[key][None])) for key in own)
                self._images.append(ImageResult(name, worst, measures=measures))

    @property
    def measures(self) -> dict[str, float]:
        """What a tipped selection changed is a near tie too, so those figures come from the reference that follows."""
        if not self._images:
            return {}
        measures = self._task.measures(self._counts)
        if self._counts_following.ndim:
            following = self._task.measures(self._counts_following)
            measures |= {name: figure for name, figure in following.items() if name.endswith(WITHOUT_TIES)}
        return measures

    def missed(self, asked: Limits) -> list[Limit]:
        measures = self.measures
        limits = self._task.limits(asked) if measures else []
        return [limit for limit in limits if not limit.is_met_by(measures[limit.measure])]

    def stage(self, candidate: Candidate, asked: Limits, is_synthetic: bool, saw_boxes: bool = False) -> StageResult:
        """`saw_boxes` says that a detector's scores and boxes were compared before its threshold."""
        measures = self.measures
        status, detail = self._verdict(asked, is_synthetic, saw_boxes)
        main = next(iter(measures), "")
        sign = -1 if self._task.limits(asked)[0].at_most else 1
        worst = sorted(self._images, key=lambda image: ([sign * each for each in image.measures.values()], image.sqnr))
        return candidate.named(self._task.name, check="task").stage(
            status,
            detail,
            agreement=measures.get(main) if "min_agreement" in self._task.limit_keywords else None,
            worst_images=tuple(worst[:WORST_IMAGES]),
            measures=measures,
        )

    def _verdict(self, asked: Limits, is_synthetic: bool, saw_boxes: bool) -> tuple[Status, str]:
        measures = self.measures
        remedy = "Give real images, with --check-data for export or --data for verify"
        if self._problem:
            return "failed", self._problem
        if not measures:
            nothing = "neither side found anything"
            if not self._task.is_dense:
                nothing += f" with a score of {self._task.threshold:g} or more"
                if saw_boxes:
                    return "passed", f"{nothing}, and the scores and boxes below that were compared"
            return "not run", f"{nothing}. {remedy if is_synthetic else 'Give images of what the model knows'}"
        missed = self.missed(asked)
        judged = []
        for limit in missed or self._task.limits(asked):
            relation = "limit"
            if missed:
                relation = "above" if limit.at_most else "below"
            figure = figure_text(limit.measure, measures[limit.measure])
            judged.append(f"{figure}, {relation} {amount(limit.measure, limit.value)}")
        limited = {limit.measure for limit in self._task.limits(asked)}
        others = {name: figure for name, figure in measures.items() if name not in limited}
        detail = "; ".join(filter(None, [figures_text(others), *judged]))
        if not missed:
            return "passed", detail
        if is_synthetic and not self._task.suits_synthetic_images and not asked.of_task:
            return "not run", f"{detail}; but a model is unsure everywhere on synthetic images. {remedy}"
        return "failed", detail
