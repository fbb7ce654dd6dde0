"""Storing the samples that later checks compare a bundle with, and the limit for those."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from swin_deploy.bundle.parity_report import StageResult
from swin_deploy.bundle.store import Bundle
from swin_deploy.images.feed import ImageBatch
from swin_deploy.making.parity.compare import expected_outputs, following
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.runners.checks.candidates import Candidate, run_batch
from swin_deploy.serving.runners.checks.shortfalls import IMAGE_ALLOWANCE_DB
from swin_deploy.serving.runners.checks.stored_samples import affordable_batches, stored_by_route, values_in_place
from swin_deploy.serving.runners.routes import STANDARD
from swin_deploy.serving.runners.samples import (
    OWN_SELECTIONS,
    Selected,
    read_samples,
    stored_scores,
    write_samples,
    write_selected,
)
from swin_deploy.support.arrays import Arrays

if TYPE_CHECKING:
    from swin_deploy.making.model.model import Reference

# Another CPU or GPU rounds differently, so the stored samples may score this much less than at export.
SAMPLE_ALLOWANCE_DB = 4.0


def store_samples(bundle: Bundle, reference: Reference, paths: Sequence[Candidate], scales: bytes | None) -> None:
    """Store the reference's outputs. What follows a selection is also stored as each CPU route makes it select."""
    manifest = bundle.manifest
    signature = manifest.signature
    if not stored_by_route(manifest):
        write_samples(bundle, lambda batch: expected_outputs(reference, batch, signature), scales)
        return
    in_place: dict[str, list[Arrays]] = defaultdict(list)
    scores: dict[str, list[Arrays]] = defaultdict(list)

    def run(batch: ImageBatch) -> Arrays:
        own = expected_outputs(reference, batch, signature)
        in_place[OWN_SELECTIONS].append(values_in_place(manifest, [own]))
        for path, runner in _on_cpu(paths):
            followed, own_scores = following(reference, batch, run_batch(runner, batch), manifest)
            in_place[path.route.name].append(values_in_place(manifest, [followed]))
            names = sorted(own_scores.keys() & manifest.selections)
            scores[path.route.name].append({name: stored_scores(own_scores[name]) for name in names})
        return own

    write_samples(bundle, run, scales, affordable_batches)
    _, stored = read_samples(bundle)
    has_empty_output = not all(stored[name].any() for name in stored_by_route(manifest))
    by_route = {OWN_SELECTIONS: Selected(_joined(in_place[OWN_SELECTIONS]))}
    for path, runner in _on_cpu(paths):
        route = path.route.name
        own_scores = _joined(scores[route]) if has_empty_output else {}
        by_route[route] = Selected(_joined(in_place[route]), path.route.rounding(runner), own_scores)
    write_selected(bundle, by_route)


def _joined(batches: list[Arrays]) -> Arrays:
    """The arrays that every batch has."""
    names = [name for name in batches[0] if all(name in batch for batch in batches)]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in names}


def store_graph_samples(bundle: Bundle, paths: Sequence[Candidate], scales: bytes | None) -> Bundle:
    """Store what the graph itself gives on each CPU route. Returns the bundle with a manifest that says so."""
    bundle = Bundle(bundle.path, replace(bundle.manifest, samples_from_graph=True))
    manifest = bundle.manifest

    def run(runner: Runner, batch: ImageBatch) -> Arrays:
        return manifest.signature.by_image(run_batch(runner, batch), len(batch.names))

    on_cpu = _on_cpu(paths)
    write_samples(bundle, partial(run, on_cpu[0][1]), scales)
    feed, _ = read_samples(bundle)
    by_route = {}
    for path, runner in on_cpu:
        outputs = [run(runner, batch) for batch in affordable_batches(feed)]
        by_route[path.route.name] = Selected(values_in_place(manifest, outputs), path.route.rounding(runner))
    write_selected(bundle, by_route | {OWN_SELECTIONS: Selected(by_route[STANDARD.name].outputs)})
    return bundle


def _on_cpu(paths: Sequence[Candidate]) -> list[tuple[Candidate, Runner]]:
    return [(path, path.runner) for path in paths if not path.route.on_gpu and isinstance(path.runner, Runner)]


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
