"""Checking a bundle against the outputs that it stores, and storing them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from swin_deploy.bundle.samples import (
    OWN_SELECTIONS,
    Selected,
    read_samples,
    read_selected,
    sample_batches,
    stored_values,
    write_samples,
    write_selected,
)
from swin_deploy.bundle.store import Bundle
from swin_deploy.parity.compare import expected_outputs, following, run_batch, showing_scores
from swin_deploy.parity.near_ties import NearTies, rounding_of
from swin_deploy.parity.routes import Candidate, affordable
from swin_deploy.parity.verdicts import judge
from swin_deploy.runners.base import Runner
from swin_deploy.values.measures import Tally
from swin_deploy.values.recipes import CPU_ROUTES
from swin_deploy.values.results import StageResult
from swin_deploy.values.shortfalls import IMAGE_ALLOWANCE_DB
from swin_deploy.values.signature import Signature
from swin_deploy.values.spec import Arrays

if TYPE_CHECKING:
    from swin_deploy.model.model import Reference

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
    signature = bundle.manifest.signature
    feed, stored = read_samples(bundle)
    selected = [name for name in stored if signature.port(name).after_choice]
    others = [name for name in stored if name not in selected]
    recorded = read_selected(bundle, candidate.route)
    rounding = rounding_of(candidate, bundle.manifest)
    near_ties = NearTies(bundle.manifest, same_rounding=bool(recorded and rounding and recorded.rounding == rounding))
    tally = Tally()
    start = 0
    for batch in sample_batches(replace(feed, signature=affordable(signature))):
        rows = slice(start, start + len(batch.names))
        start = rows.stop
        outputs = signature.by_image(run_batch(runner, batch), len(batch.names))
        values = {name: stored_values(signature, name, output) for name, output in outputs.items()}
        tally.add_comparable(batch.names, {name: stored[name][rows] for name in others}, values)
        near_ties.add_sorted(batch.names, {name: stored[name][rows] for name in selected}, values)
        if recorded:
            wanted = {name: array[rows] for name, array in recorded.outputs.items()}
            near_ties.add_in_place(batch.names, wanted, _in_place(signature, [outputs]))
    stages = judge(candidate, tally)
    if selected:
        stages += near_ties.stages(candidate, sorted_limit)
    return stages


def store_samples(bundle: Bundle, reference: Reference, paths: Sequence[Candidate], scales: bytes | None) -> None:
    """Store the reference's outputs. What follows a selection is also stored as each CPU path makes it select."""
    manifest = bundle.manifest
    signature = manifest.signature
    write_samples(bundle, reference, scales)
    if not any(port.after_choice for port in signature.ports.values()):
        return
    feed, _ = read_samples(bundle)
    batches = list(sample_batches(replace(feed, signature=affordable(signature))))
    own = [expected_outputs(reference, batch, signature) for batch in batches]
    by_route = {OWN_SELECTIONS: Selected(_in_place(signature, own))}
    for path in paths:
        if path.route in CPU_ROUTES and isinstance(path.runner, Runner):
            with ExitStack() as stack:
                runner = showing_scores(bundle, path.runner, stack)
                followed = [following(reference, batch, run_batch(runner, batch), manifest)[0] for batch in batches]
            by_route[path.route] = Selected(_in_place(signature, followed), rounding_of(path, manifest))
    write_selected(bundle, by_route)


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


def _in_place(signature: Signature, batches: list[Arrays]) -> Arrays:
    """The unsorted stored values of the outputs that follow a selection."""
    rows = defaultdict(list)
    for outputs in batches:
        for name, output in outputs.items():
            if signature.port(name).after_choice:
                rows[name].append(stored_values(signature, name, output, in_place=True))
    return {name: np.concatenate(arrays) for name, arrays in rows.items()}
