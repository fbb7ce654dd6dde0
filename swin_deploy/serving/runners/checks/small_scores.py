"""Checking that a mask which is made from a segmenter's small scores is that of its full-size output."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from swin_deploy.bundle.parity_report import StageResult
from swin_deploy.images.feed import ImageBatch
from swin_deploy.images.placement import Placement
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.runners.checks.candidates import Candidate
from swin_deploy.support.arrays import Array
from swin_deploy.support.sqnr import EXTREME_DB, comparable, decibels, energies
from swin_deploy.tasks.enlarged import Enlarged
from swin_deploy.tasks.winners import mark_winners

# Both come from one graph, so only the rounding of the resize lies between them. In FP16 that leaves about 65 dB.
_MIN_SQNR = 50.0


def check_small_scores(candidate: Candidate, batches: Iterable[ImageBatch]) -> list[StageResult]:
    """Run one image of each size as `run` does and as `results` does. The other stages judge the former."""
    runner = candidate.runner
    if not (isinstance(runner, Runner) and runner.enlargement and runner.manifest.decoding):
        return []
    name = runner.manifest.decoding.outputs["map"]
    sqnr = EXTREME_DB
    for image in {batch.graph_input.shape[1:]: batch.graph_input[:1] for batch in batches}.values():
        small = runner.run_for_task(image, {}, [name])[name][0]
        sqnr = min(sqnr, _sqnr(small, runner.run_some(image)[name][0]))
    named = candidate.named("masks from the small scores", check="samples")
    if sqnr >= _MIN_SQNR:
        return [named.stage("passed", f"{sqnr:.1f} dB from the full-size {name}, limit {_MIN_SQNR:g}")]
    return [named.stage("failed", f"{sqnr:.1f} dB from the full-size {name}, below {_MIN_SQNR:g}")]


def _sqnr(small: Enlarged, full: Array) -> float:
    """The lower of two: that of all the scores, and that of the mask's classes' scores beside the highest ones."""
    if small.shape != full.shape:
        return -EXTREME_DB
    mask = np.empty(small.size, np.uint16)
    mark_winners(mask, small, Placement.filling(small.size))
    of_mask = _energies(full.max(axis=0), np.take_along_axis(full, mask[None], axis=0)[0])
    of_scores = np.sum([_energies(plane, np.asarray(small[index])) for index, plane in enumerate(full)], axis=0)
    return min(decibels(*of_mask), decibels(*of_scores))


def _energies(reference: Array, output: Array) -> Array:
    return energies(*comparable(reference[None], output[None]))[0]
