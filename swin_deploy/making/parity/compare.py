"""Running every route of a bundle on the same images as the reference.

Where a model selects (a top-k, an argmax, a threshold), rounding tips near ties, and all that follows differs by any
amount. So the scores that feed each selection are compared as outputs are. PyTorch is then rerun with the graph's
scores, so that both pick the same items. Every output keeps the limit of its precision, and integers must be equal.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.parity_report import StageResult
from swin_deploy.bundle.signature import Signature
from swin_deploy.bundle.store import Bundle
from swin_deploy.images.feed import Feed, ImageBatch
from swin_deploy.making.parity.task_check import TaskTally, task_of
from swin_deploy.making.parity.truth.accuracy import Truth
from swin_deploy.serving.runners.checks.candidates import Candidate, affordable, run_batch
from swin_deploy.serving.runners.checks.near_ties import NearTies
from swin_deploy.serving.runners.checks.proof import shown_before_threshold
from swin_deploy.serving.runners.checks.tally import Tally
from swin_deploy.serving.runners.checks.verdicts import judge
from swin_deploy.serving.runners.samples import stored_values
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.support.sqnr import comparable

if TYPE_CHECKING:
    from swin_deploy.making.model.model import Model


def compare_with_eager(
    bundle: Bundle,
    candidates: Sequence[Candidate],
    reference: Callable[[Array], Arrays],
    feed: Feed,
    rows: int | None = None,
) -> tuple[list[StageResult], list[str]]:
    """The stages, and notes on them. `rows` asks for one batch size in place of the gate's usual ones.

    The candidates must have been opened with their scores.
    """
    manifest = bundle.manifest
    truth = Truth.of(manifest, feed, required=any(each.min_accuracy is not None for each in candidates))
    # Synthetic images have no clear class, so their top-1 flips on rounding and says nothing.
    comparisons = [_Comparison(bundle, each, classify=feed.root is not None) for each in candidates]
    running = [each for each in comparisons if each.runner]
    affordable_feed = replace(feed, signature=affordable(feed.signature))
    for batch in feed.batches("Comparing", [rows]) if rows else affordable_feed.batches("Comparing"):
        wanted = expected_outputs(reference, batch, manifest.signature)
        for comparison in running:
            comparison.add(batch, wanted, reference)
    last = running[-1]
    truth = truth.settled(last.unaided)
    stages = [stage for comparison in comparisons for stage in comparison.stages(truth.classes)]
    return stages, [*feed.notes, *truth.notes(last.unaided), *last.notes()]


def following(
    reference: Any, batch: ImageBatch, outputs: Arrays, model: Manifest | Model, tally: Tally | None = None
) -> tuple[Arrays, Arrays]:
    """Rerun the reference so that it selects by the graph's scores, which are among `outputs`.

    Returns its outputs, and the scores that it computed itself. Both sides' scores join the `tally`.
    """
    from swin_deploy.exporters.probes import probe_name

    signature = model.signature
    scores = {name: outputs[probe_name(name)] for name in model.selections}
    followed, own_scores = reference.following(signature.with_least_rows(batch.eager_input), scores)
    if tally:
        for name in scores.keys() & own_scores.keys():
            tally.add_aside(name, *comparable(own_scores[name], scores[name]))
    return signature.by_image(followed, len(batch.names)), own_scores


def expected_outputs(reference: Callable[[Array], Arrays], batch: ImageBatch, signature: Signature) -> Arrays:
    """The reference's outputs, with a row for each image of the batch."""
    if signature.holds_batch:
        return signature.by_image(reference(signature.with_least_rows(batch.eager_input)), len(batch.names))
    results = [reference(image[None]) for image in batch.eager_input]
    return {name: np.concatenate([result[name] for result in results]) for name in results[0]}


class _Comparison:
    """One candidate against the reference. `unaided` is the tally without the help of following its scores."""

    def __init__(self, bundle: Bundle, candidate: Candidate, classify: bool) -> None:
        manifest = bundle.manifest
        self._manifest = manifest
        self._candidate = candidate
        self.runner = None if isinstance(candidate.runner, str) else candidate.runner
        self._follows = bool(self.runner and manifest.selections) and candidate.route.takes_graph
        self._names = tuple(manifest.signature.outputs)
        self._selected = [name for name in self._names if manifest.signature.port(name).after_choice]
        self.unaided = Tally(classify, manifest.task, manifest.scores)
        self._judged = Tally(classify, manifest.task, manifest.scores) if manifest.selections else self.unaided
        self._near_ties = NearTies(manifest, same_rounding=False)
        self._is_synthetic = not classify
        self._results = TaskTally(task_of(bundle)) if manifest.decoding and candidate.task_limits else None

    def add(self, batch: ImageBatch, wanted: Arrays, reference: Any) -> None:
        assert self.runner
        signature = self._manifest.signature
        everything = run_batch(self.runner, batch)
        outputs = signature.by_image(everything, len(batch.names))
        self.unaided.add_comparable(batch.names, _only(wanted, self._names), outputs)
        if self._results and not self._follows:
            self._results.add(batch, wanted, outputs)
        if self._judged is self.unaided:
            return
        if self._follows:
            followed, _ = following(reference, batch, everything, self._manifest, self._judged)
            self._judged.add_comparable(batch.names, _only(followed, self._names), outputs)
            if self._results:
                self._results.add(batch, wanted, outputs, followed)
            return
        others = [name for name in self._names if name not in self._selected]
        self._judged.add_comparable(batch.names, _only(wanted, others), outputs)

        def selected(arrays: Arrays, in_place: bool) -> Arrays:
            return {name: stored_values(signature, name, arrays[name], in_place) for name in self._selected}

        self._near_ties.add_in_place(batch.names, selected(wanted, in_place=True), selected(outputs, in_place=True))
        self._near_ties.add_sorted(batch.names, selected(wanted, in_place=False), selected(outputs, in_place=False))

    def stages(self, truth: dict[int, int]) -> list[StageResult]:
        self._judged.classify_as(self.unaided)
        stages = judge(self._candidate, self._judged, truth)
        if self.runner and self._judged is not self.unaided and not self._follows:
            stages += self._near_ties.stages(self._candidate, self._manifest.sorted_limit(self._candidate.min_sqnr))
        if self.runner and self._results and self._candidate.task_limits:
            limits = self._candidate.task_limits
            stages.append(self._results.stage(self._candidate, limits, self._is_synthetic, self._saw_task_outputs()))
        return stages

    def _saw_task_outputs(self) -> bool:
        assert self._manifest.decoding
        seen = self._judged.outputs.keys() - self._judged.unseen
        seen |= shown_before_threshold(self._manifest, seen)
        return seen.issuperset(self._manifest.decoding.outputs.values())

    def notes(self) -> list[str]:
        unaided = {name: self.unaided.outputs[name] for name in self._selected if name not in self.unaided.unseen}
        if not (unaided and self._follows):
            return []
        shown = (f"{name} differs" if sqnr <= -200 else f"{name} has {sqnr:.1f} dB" for name, sqnr in unaided.items())
        return [
            "The model has a top-k, an argmax or a threshold, so PyTorch was given the graph's scores to select from. "
            f"With its own scores: {', '.join(shown)}."
        ]


def _only(arrays: Arrays, names: Sequence[str]) -> Arrays:
    return {name: array for name, array in arrays.items() if name in names}
