"""How far a graph that is being tuned lies from the gate's limits, by the gate's own measures and on other images."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from swin_deploy.bundle.limits import Limits
from swin_deploy.images.feed import Feed, ImageBatch
from swin_deploy.making.model.model import Model
from swin_deploy.making.parity.compare import expected_outputs, following
from swin_deploy.making.parity.task_check import TaskTally
from swin_deploy.serving.runners.checks.shortfalls import IMAGE_ALLOWANCE_DB, judged_variations, variation_limit
from swin_deploy.serving.runners.checks.tally import Tally
from swin_deploy.support.arrays import Arrays
from swin_deploy.support.spool import Spool
from swin_deploy.support.sqnr import decibels
from swin_deploy.tasks import TASKS
from swin_deploy.tasks.base import Limit, Task
from swin_deploy.tasks.prompts import TOKENS, Phrase, phrases_of

# Room for other images than those that were measured.
MARGIN_DB = 3.0


class Headroom:
    """Some images with the reference's outputs. `min_sqnr` is wanted as it is, and the task's limits with a margin."""

    def __init__(self, model: Model, feed: Feed, min_sqnr: float, limits: Limits) -> None:
        self._model = model
        self._min_sqnr = min_sqnr
        self._limits = limits
        self._images = list(feed.singles("Reference"))
        spool = Spool()
        references = (expected_outputs(model.reference, image, model.signature) for image in self._images)
        self._wanted = [{name: spool.keep(output) for name, output in outputs.items()} for outputs in references]
        self._task = _task_of(model)
        if self._task and not (feed.root or self._task.suits_synthetic_images or limits.of_task):
            self._task = None

    def of(self, run: Callable[[ImageBatch], Arrays], most_images: int | None = None) -> dict[str, float]:
        """Each figure's room in dB. `run` gives the outputs, and the scores of each selection by `probe_name`."""
        model = self._model
        tally = Tally()
        results = TaskTally(self._task) if self._task else None
        for image, kept in zip(self._images[:most_images], self._wanted, strict=False):
            wanted = {name: read() for name, read in kept.items()}
            tensors = run(image)
            outputs = model.signature.by_image(tensors, 1)
            followed = following(model.reference, image, tensors, model, tally)[0] if model.selections else None
            tally.add_comparable(image.names, followed or wanted, outputs)
            if results:
                results.add(image, wanted, outputs, followed)
        rooms = {name: sqnr - self._min_sqnr for name, sqnr in tally.outputs.items()}
        rooms["the worst image"] = tally.worst_first()[0].sqnr + IMAGE_ALLOWANCE_DB - self._min_sqnr
        for name, sqnr in judged_variations(tally, model.signature, None).items():
            rooms[f"what varies in {name}"] = sqnr - variation_limit(self._min_sqnr)
        if self._task and results and (measures := results.measures):
            for limit in self._task.limits(self._limits):
                rooms[limit.measure] = room_to(limit, measures[limit.measure]) - MARGIN_DB
        return rooms


def room_to(limit: Limit, figure: float) -> float:
    """An error, and the share of pixels or boxes that differ, both grow as the amplitude of the noise does."""
    if limit.at_most:
        return decibels(limit.value**2, figure**2)
    if limit.measure == "psnr":
        return figure - limit.value
    return decibels((100 - limit.value) ** 2, (100 - figure) ** 2)


def _task_of(model: Model) -> Task[Any] | None:
    decoding = model.decoding
    if not decoding:
        return None
    phrases: tuple[Phrase, ...] = ()
    if decoding.form == "phrase-queries":
        ids = model.examples[TOKENS]
        phrases = phrases_of(ids.reshape(-1, ids.shape[-1])[0], model.tokenizer, decoding.prompt)
    return TASKS[model.task](decoding, model.labels, model.preprocessing, decoding.threshold, phrases)
