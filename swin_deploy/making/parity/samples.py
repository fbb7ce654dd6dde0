"""Checking a bundle against the outputs that it stores, and storing them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.parity_report import StageResult
from swin_deploy.bundle.recipes import CPU_ROUTES
from swin_deploy.bundle.store import MODEL, Bundle
from swin_deploy.images.feed import Feed, ImageBatch
from swin_deploy.making.parity.compare import expected_outputs, following, run_batch, showing_scores
from swin_deploy.making.parity.near_ties import NearTies, rounding_of
from swin_deploy.making.parity.routes import Candidate, affordable, with_outputs
from swin_deploy.making.parity.verdicts import judge
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.runners.onnxruntime import CheckRunner, OnnxRuntimeRunner
from swin_deploy.serving.runners.samples import (
    OWN_SELECTIONS,
    Selected,
    read_samples,
    read_selected,
    sample_batches,
    stored_scores,
    stored_values,
    write_samples,
    write_selected,
)
from swin_deploy.serving.runners.shortfalls import IMAGE_ALLOWANCE_DB
from swin_deploy.serving.runners.tally import Tally
from swin_deploy.support.arrays import Arrays

if TYPE_CHECKING:
    from swin_deploy.making.model.model import Reference

# Another CPU or GPU rounds differently, so the stored samples may score this much less than at export.
SAMPLE_ALLOWANCE_DB = 4.0


def compare_with_samples(
    bundle: Bundle, candidates: Sequence[Candidate], sorted_limit: float | None = None
) -> list[StageResult]:
    """Judge each candidate on the stored samples. `sorted_limit` replaces the bundle's own for the smoke check."""
    stages = []
    for candidate in candidates:
        candidate = replace(candidate, name=f"{candidate.name}, stored samples", check="samples")
        if isinstance(candidate.runner, str):
            stages += judge(candidate, Tally())
            continue
        limit = bundle.manifest.sorted_limit(candidate.min_sqnr) if sorted_limit is None else sorted_limit
        stages += _compare(bundle, candidate, candidate.runner, limit)
    return stages


def _compare(bundle: Bundle, candidate: Candidate, runner: Runner, sorted_limit: float) -> list[StageResult]:
    manifest = bundle.manifest
    signature = manifest.signature
    feed, stored = read_samples(bundle)
    selected = _by_route(manifest)
    others = [name for name in stored if name not in selected]
    in_order = [name for name in selected if signature.port(name).after_choice]
    recorded = read_selected(bundle, candidate.route)
    rounding = rounding_of(candidate, manifest)
    near_ties = NearTies(manifest, same_rounding=bool(recorded and rounding and recorded.rounding == rounding))
    tally = Tally()
    start = 0
    with ExitStack() as stack:
        scores = recorded.scores if recorded and isinstance(runner, OnnxRuntimeRunner) else {}
        if scores:
            runner = stack.enter_context(_with_scores(bundle, runner, list(scores)))
        for number, batch in enumerate(_batches(feed)):
            rows = slice(start, start + len(batch.names))
            start = rows.stop
            everything = run_batch(runner, batch)
            outputs = signature.by_image(everything, len(batch.names))
            values = {name: stored_values(signature, name, output) for name, output in outputs.items()}
            tally.add_comparable(batch.names, {name: stored[name][rows] for name in others}, values)
            near_ties.add_sorted(batch.names, {name: stored[name][rows] for name in in_order}, values)
            if recorded:
                wanted = {name: array[rows] for name, array in recorded.outputs.items()}
                # Equal integers count as checked, but these zeros only stand in for an empty output.
                wanted |= {name: wanted[name].astype(np.float32) for name in wanted if not outputs[name].size}
                near_ties.add_in_place(batch.names, wanted, _in_place(manifest, [outputs]))
            if scores:
                wanted = {name: array[number, None] for name, array in scores.items()}
                found = {name: stored_scores(everything[name]) for name in scores}
                near_ties.add_in_place(batch.names[:1], wanted, found)
                near_ties.add_sorted(batch.names[:1], _sorted(wanted), _sorted(found))
    stages = judge(candidate, tally)
    if selected:
        what = "as at export" if manifest.samples_from_graph else "after selections"
        stages += near_ties.stages(candidate, sorted_limit, "around selections" if scores else what)
    return stages


def _with_scores(bundle: Bundle, runner: Runner, names: list[str]) -> Runner:
    assert isinstance(runner, OnnxRuntimeRunner)
    model = with_outputs(runner.model or (bundle.path / MODEL).read_bytes(), names)
    taking = bundle.taking(runner.manifest.signature)
    return CheckRunner(taking, model=model, provider=runner.provider, kernels=bool(runner.kernels))


def _sorted(arrays: Arrays) -> Arrays:
    return {name: np.sort(array) for name, array in arrays.items()}


def store_samples(bundle: Bundle, reference: Reference, paths: Sequence[Candidate], scales: bytes | None) -> None:
    """Store the reference's outputs. What follows a selection is also stored as each CPU path makes it select."""
    manifest = bundle.manifest
    signature = manifest.signature
    write_samples(bundle, lambda batch: expected_outputs(reference, batch, signature), scales)
    if not _by_route(manifest):
        return
    feed, stored = read_samples(bundle)
    has_empty_output = not all(stored[name].any() for name in _by_route(manifest))
    batches = list(_batches(feed))
    own = [expected_outputs(reference, batch, signature) for batch in batches]
    by_route = {OWN_SELECTIONS: Selected(_in_place(manifest, own))}
    for path, runner in _on_cpu(paths):
        followed = []
        scores = defaultdict(list)
        with ExitStack() as stack:
            runner = showing_scores(bundle, runner, stack)
            for batch in batches:
                outputs, own_scores, _ = following(reference, batch, run_batch(runner, batch), manifest)
                followed.append(outputs)
                for name in own_scores.keys() & manifest.selections if has_empty_output else ():
                    scores[name].append(stored_scores(own_scores[name]))
        complete = {name: np.concatenate(rows) for name, rows in sorted(scores.items()) if len(rows) == len(batches)}
        by_route[str(path.route)] = Selected(_in_place(manifest, followed), rounding_of(path, manifest), complete)
    write_selected(bundle, by_route)


def store_graph_samples(bundle: Bundle, paths: Sequence[Candidate], scales: bytes | None) -> Bundle:
    """Store what the graph itself gives on each CPU path. Returns the bundle with a manifest that says so."""
    bundle = Bundle(bundle.path, replace(bundle.manifest, samples_from_graph=True))
    manifest = bundle.manifest

    def run(runner: Runner, batch: ImageBatch) -> Arrays:
        return manifest.signature.by_image(run_batch(runner, batch), len(batch.names))

    on_cpu = _on_cpu(paths)
    write_samples(bundle, partial(run, on_cpu[0][1]), scales)
    feed, _ = read_samples(bundle)
    by_route = {}
    for path, runner in on_cpu:
        outputs = [run(runner, batch) for batch in _batches(feed)]
        by_route[str(path.route)] = Selected(_in_place(manifest, outputs), rounding_of(path, manifest))
    write_selected(bundle, by_route | {OWN_SELECTIONS: Selected(by_route["graph"].outputs)})
    return bundle


def _on_cpu(paths: Sequence[Candidate]) -> list[tuple[Candidate, Runner]]:
    return [(path, path.runner) for path in paths if path.route in CPU_ROUTES and isinstance(path.runner, Runner)]


def _batches(feed: Feed) -> Iterator[ImageBatch]:
    return sample_batches(replace(feed, signature=affordable(feed.signature)))


def sample_floor(bundle: Bundle) -> float:
    """The least that the samples may score. It comes from the precision and from the user, never from the graph.

    A limit that the user has raised is meant for their own images, and these are synthetic.
    """
    manifest = bundle.manifest
    usual = manifest.recipe.tolerance.outputs
    return (usual if manifest.recipe.exact else min(manifest.min_sqnr, usual)) - SAMPLE_ALLOWANCE_DB


def sample_limit(bundle: Bundle, stages: Iterable[StageResult]) -> float:
    """The limit for later checks: the export's own, lowered towards the floor if the samples only just reach it."""
    limits = [bundle.manifest.min_sqnr]
    for stage in stages:
        if stage.check == "samples" and stage.sqnr is not None:
            score = min(stage.sqnr, stage.worst_images[0].sqnr + IMAGE_ALLOWANCE_DB)
            limits.append(max(round(score - SAMPLE_ALLOWANCE_DB, 1), sample_floor(bundle)))
    return min(limits)


def _by_route(manifest: Manifest) -> list[str]:
    """The outputs that are stored for each route by itself, as they depend on its rounding."""
    signature = manifest.signature
    return [name for name in signature.outputs if manifest.samples_from_graph or signature.port(name).after_choice]


def _in_place(manifest: Manifest, batches: list[Arrays]) -> Arrays:
    """The unsorted stored values of those outputs."""
    return {
        name: np.concatenate([stored_values(manifest.signature, name, each[name], in_place=True) for each in batches])
        for name in _by_route(manifest)
    }
