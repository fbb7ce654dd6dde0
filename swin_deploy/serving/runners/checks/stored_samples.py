"""Comparing runners with the outputs that their bundle stores."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from swin_deploy.bundle.exposing import further_outputs
from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.parity_report import StageResult
from swin_deploy.bundle.store import MODEL, Bundle
from swin_deploy.images.feed import Feed, ImageBatch
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.runners.checks.candidates import Candidate, affordable, run_batch
from swin_deploy.serving.runners.checks.near_ties import NearTies
from swin_deploy.serving.runners.checks.small_scores import check_small_scores
from swin_deploy.serving.runners.checks.tally import Tally
from swin_deploy.serving.runners.checks.verdicts import judge
from swin_deploy.serving.runners.routes import STANDARD, Route
from swin_deploy.serving.runners.samples import (
    Selected,
    read_samples,
    read_selected,
    sample_batches,
    stored_scores,
    stored_values,
)
from swin_deploy.support.arrays import Arrays


def compare_with_samples(
    bundle: Bundle, candidates: Sequence[Candidate], sorted_limit: float | None = None, repeat_shapes: bool = False
) -> list[StageResult]:
    """Judge each candidate on the stored samples. `sorted_limit` replaces the bundle's own for the smoke check.

    With `repeat_shapes`, each batch follows other images of its shape, so that a GPU replays it as a CUDA graph.
    """
    named = [candidate.named("stored samples", check="samples") for candidate in candidates]
    return [stage for candidate in named for stage in _compare(bundle, candidate, sorted_limit, repeat_shapes)]


def _compare(
    bundle: Bundle, candidate: Candidate, sorted_limit: float | None, repeat_shapes: bool
) -> list[StageResult]:
    runner = candidate.runner
    if isinstance(runner, str):
        return [candidate.stage("not run", runner)]
    manifest = bundle.manifest
    signature = manifest.signature
    feed, stored = read_samples(bundle)
    selected = stored_by_route(manifest)
    others = [name for name in stored if name not in selected]
    in_order = [name for name in selected if signature.port(name).after_choice]
    recorded = read_selected(bundle, candidate.route.name)
    rounding = candidate.route.rounding(runner)
    near_ties = NearTies(manifest, same_rounding=bool(recorded and rounding and recorded.rounding == rounding))
    tally = Tally()
    start = 0
    with ExitStack() as stack:
        scores: Arrays = {}
        if candidate.route.takes_graph and (scores := _recorded_scores(bundle, recorded)):
            runner = stack.enter_context(_with_scores(bundle, candidate.route, runner, list(scores)))
        for number, batch in enumerate(affordable_batches(feed)):
            rows = slice(start, start + len(batch.names))
            start = rows.stop
            if repeat_shapes:
                run_batch(runner, replace(batch, graph_input=np.flip(batch.graph_input, axis=2)))
            everything = run_batch(runner, batch)
            outputs = signature.by_image(everything, len(batch.names))
            values = {name: stored_values(signature, name, output) for name, output in outputs.items()}
            tally.add_comparable(batch.names, {name: stored[name][rows] for name in others}, values)
            near_ties.add_sorted(batch.names, {name: stored[name][rows] for name in in_order}, values)
            if recorded:
                wanted = {name: array[rows] for name, array in recorded.outputs.items()}
                # Equal integers count as checked, but these zeros only stand in for an empty output.
                wanted |= {name: wanted[name].astype(np.float32) for name in wanted if not outputs[name].size}
                near_ties.add_in_place(batch.names, wanted, values_in_place(manifest, [outputs]))
            if scores:
                wanted = {name: array[number, None] for name, array in scores.items()}
                found = {name: stored_scores(everything[name]) for name in scores}
                near_ties.add_in_place(batch.names[:1], wanted, found)
                near_ties.add_sorted(batch.names[:1], _sorted(wanted), _sorted(found))
    stages = judge(candidate, tally)
    if selected:
        what = "as at export" if manifest.samples_from_graph else "after selections"
        limit = manifest.sorted_limit(candidate.min_sqnr) if sorted_limit is None else sorted_limit
        stages += near_ties.stages(candidate, limit, "around selections" if scores else what)
    return stages + check_small_scores(candidate, affordable_batches(feed))


def _recorded_scores(bundle: Bundle, recorded: Selected | None) -> Arrays:
    """A route that did not run at export is compared with the scores of the standard operators."""
    if recorded and not recorded.scores:
        recorded = read_selected(bundle, STANDARD.name)
    return recorded.scores if recorded else {}


def _with_scores(bundle: Bundle, route: Route, runner: Runner, names: list[str]) -> Runner:
    model = runner.model or bundle.path / MODEL
    content = model if isinstance(model, bytes) else model.read_bytes()
    return route.open_for_check(bundle.taking(runner.manifest.signature), content + further_outputs(names))


def _sorted(arrays: Arrays) -> Arrays:
    return {name: np.sort(array) for name, array in arrays.items()}


def affordable_batches(feed: Feed) -> Iterator[ImageBatch]:
    return sample_batches(replace(feed, signature=affordable(feed.signature)))


def stored_by_route(manifest: Manifest) -> list[str]:
    """The outputs that are stored for each route by itself, as they depend on its rounding."""
    signature = manifest.signature
    return [name for name in signature.outputs if manifest.samples_from_graph or signature.port(name).after_choice]


def values_in_place(manifest: Manifest, batches: list[Arrays]) -> Arrays:
    """The unsorted stored values of those outputs."""
    return {
        name: np.concatenate([stored_values(manifest.signature, name, each[name], in_place=True) for each in batches])
        for name in stored_by_route(manifest)
    }
