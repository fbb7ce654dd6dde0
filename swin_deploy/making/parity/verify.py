"""Checking a published bundle."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from swin_deploy.bundle.guesses import basis_of
from swin_deploy.bundle.limits import Limits
from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.parity_report import BlockResult, ParityReport, StageResult, pixels_passed
from swin_deploy.bundle.recipes import CPU_ROUTES, FP32
from swin_deploy.bundle.store import Bundle
from swin_deploy.errors import require
from swin_deploy.images.feed import Feed
from swin_deploy.making.parity.cut_feeds import tile_feed
from swin_deploy.making.parity.fp16_range import check_fp16_range
from swin_deploy.making.parity.proof import failed_on_nothing, unproven
from swin_deploy.making.parity.routes import Candidate, batch_notes, bundle_paths
from swin_deploy.making.parity.samples import SAMPLE_ALLOWANCE_DB, compare_with_samples
from swin_deploy.making.parity.task_check import check_task_limits
from swin_deploy.making.parity.truth.answers import Answers, read_answers
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.runners.first_load import forget_pass
from swin_deploy.serving.runners.samples import read_samples, read_scales
from swin_deploy.support.options import reject_unknown
from swin_deploy.support.progress import step
from swin_deploy.tasks.options import Depth

if TYPE_CHECKING:
    from swin_deploy.making.model.model import Model


def verify_bundle(
    bundle: Bundle,
    data: str | os.PathLike[str] | None = None,
    *,
    model: object = None,
    provider: str | None = None,
    layers: bool = False,
    transform: object = None,
    truth: str | os.PathLike[str] | None = None,
    tile: bool = False,
    reduce_labels: bool = False,
    **keywords: Any,
) -> ParityReport:
    """Only `data`, `model` and `layers` need torch and the checkpoint. Limits default to those of the export."""
    manifest = bundle.manifest
    limits = Limits.take(keywords)
    depth = Depth.take(keywords)
    reject_unknown(keywords)
    limits.check_images(data is not None, "--data")
    check_task_limits(manifest.task, limits)
    feed = Feed.of(None if data is None else Path(data), manifest.signature, depth.applied(manifest.preprocessing))
    answers = read_answers(bundle, feed, None if truth is None else Path(truth), tile, reduce_labels, limits)
    tiles = tile_feed(manifest, feed) if tile else None
    against_eager = data is not None or model is not None or transform is not None
    source = reopened(bundle, model, transform) if against_eager or layers else None
    return verify_opened(bundle, feed, source, against_eager, layers, limits, provider, answers, tiles)


def verify_opened(
    bundle: Bundle,
    feed: Feed,
    source: Model | None,
    against_eager: bool,
    layers: bool,
    limits: Limits,
    provider: str | None = None,
    answers: Answers | None = None,
    tiles: Feed | None = None,
) -> ParityReport:
    """`source` is the reopened model. The bundle's outputs are compared with it on `feed` if `against_eager`.

    `tiles` are those of the feed's images, and are judged in their place.
    """
    manifest = bundle.manifest
    min_sqnr = manifest.min_sqnr if limits.min_sqnr is None else limits.min_sqnr
    # A limit that is given beside images is meant for those images.
    for_samples = None if against_eager else limits.min_sqnr
    sample_limit = min(min_sqnr, manifest.sample_min_sqnr) if for_samples is None else for_samples
    files = f"the manifest and {len(manifest.files)} files are unchanged"
    stages = [StageResult("File hashes", "passed", files, check="files")]
    name = manifest.parity.reference if manifest.parity else "stored outputs"
    basis = manifest.parity.basis if manifest.parity else None
    on_images: list[StageResult] = []
    notes: list[str] = []
    with bundle_paths(bundle, min_sqnr, limits.min_agreement, provider) as paths:
        sampled = [replace(path, min_sqnr=_sample_limit(manifest, path, sample_limit)) for path in paths]
        stages += compare_with_samples(bundle, sampled, for_samples)
        if source and against_eager:
            from swin_deploy.making.parity.images import compare_on_images, last_that_runs

            name = source.reference.name
            with step(f"Comparing with {name} on {feed.description}"):
                min_accuracy = None if answers else limits.min_accuracy
                task_limits = limits if limits.of_task else manifest.limits_of_task
                on_images, notes = compare_on_images(bundle, source, paths, feed, min_accuracy, task_limits, tiles)
            if answers:
                with step(f"Scoring both against {answers.name}"):
                    on_images.append(answers.score(source.reference, last_that_runs(paths), limits.min_accuracy))
                notes += answers.notes
            own_pixels = bool(source.transform) or pixels_passed(on_images)
            # The source was opened with the export's settings, so the guesses are the export's.
            basis = basis_of(manifest.source.topical_guesses, source.reference.own, own_pixels)
        else:
            feed, _ = read_samples(bundle)
        notes += batch_notes(paths, manifest.signature)
        _forget_failed_gpus(bundle, paths, [*stages, *on_images])
    feed = tiles or feed
    if source:
        stages += _each_block(bundle, source, feed)
    stages += on_images
    if source and manifest.half and against_eager:
        stages.append(check_fp16_range(bundle, feed, source.examples))
    stages += failed_on_nothing(stages)
    blocks: list[BlockResult] = []
    if source and layers:
        blocks, note = _layer_report(bundle, source, feed, stages)
        notes.append(note)
    missing = unproven(manifest, stages)
    return ParityReport(name, feed.description, tuple(stages), tuple(blocks), tuple(notes), basis, missing)


def reopened(bundle: Bundle, model: object = None, transform: object = None) -> Model:
    """The model that a bundle was exported from. A machine that only serves is told what it lacks."""
    for package in ("torch", "onnx", "onnx_ir", "onnxsim"):
        require(package, "Comparing with the eager model")
    from swin_deploy.making.loading import reopen_model

    return reopen_model(bundle, model, transform)


def _forget_failed_gpus(bundle: Bundle, paths: list[Candidate], stages: list[StageResult]) -> None:
    failed = {stage.path for stage in stages if stage.status == "failed" and stage.path not in CPU_ROUTES}
    for path in paths:
        if path.route in failed and isinstance(path.runner, Runner):
            forget_pass(bundle, path.runner)


def _sample_limit(manifest: Manifest, path: Candidate, wanted: float) -> float:
    """An FP32 graph keeps its own limit, less the allowance that it may have needed at export."""
    if not (manifest.recipe.exact and path.route in CPU_ROUTES):
        return wanted
    if manifest.min_sqnr < FP32.outputs:
        return max(wanted, FP32.outputs - SAMPLE_ALLOWANCE_DB)
    return max(wanted, min(manifest.sample_min_sqnr, FP32.outputs))


def _each_block(bundle: Bundle, model: Model, feed: Feed) -> list[StageResult]:
    from swin_deploy.calibration.cache import LAYERS_JSON
    from swin_deploy.making.parity.parts.block_check import check_blocks

    stored = read_scales(bundle)
    with step("Comparing each block, window by window"):
        return check_blocks(bundle, model, LAYERS_JSON.validate_json(stored) if stored else None, feed)


def _layer_report(bundle: Bundle, model: Model, feed: Feed, stages: list[StageResult]) -> tuple[list[BlockResult], str]:
    """The rows, and a note on what was compared."""
    from swin_deploy.making.bare.reference import PLAIN
    from swin_deploy.making.parity.parts.layer_report import MOST_IMAGES, compare_parts

    kernels = not any(stage.path == "graph" and stage.status == "failed" for stage in stages)
    with step("Comparing block by block"):
        blocks, ran = compare_parts(bundle, model, feed, bundle.manifest.recipe.tolerance.update, kernels)
    faulty = {name for stage in stages for name in stage.faulty}
    blocks = [replace(block, diverges=block.diverges or block.name in faulty) for block in blocks]
    return blocks, f"Blocks were compared with {PLAIN} on up to {MOST_IMAGES} of the images, in {ran}."
