"""Checking a published bundle."""

from __future__ import annotations

import os
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from swin_deploy.bundle.limits import Limits
from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.parity_report import BlockResult, ParityReport, StageResult
from swin_deploy.bundle.recipes import FP32
from swin_deploy.bundle.store import Bundle, read_tokenizer
from swin_deploy.errors import require
from swin_deploy.images.feed import Feed
from swin_deploy.making.parity.cut_feeds import tile_feed
from swin_deploy.making.parity.routes import batch_notes, bundle_paths
from swin_deploy.making.parity.samples import SAMPLE_ALLOWANCE_DB
from swin_deploy.making.parity.task_check import check_task_limits
from swin_deploy.making.parity.truth.answers import read_answers, truth_stage
from swin_deploy.scoring.answers import Answers
from swin_deploy.scoring.options import TruthOptions
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.runners.checks.candidates import Candidate
from swin_deploy.serving.runners.checks.first_load import note_gpu_results
from swin_deploy.serving.runners.checks.proof import failed_on_nothing, unproven
from swin_deploy.serving.runners.checks.stored_samples import compare_with_samples
from swin_deploy.serving.runners.routes import STANDARD
from swin_deploy.serving.runners.samples import read_samples
from swin_deploy.support.allocation import reusing_memory
from swin_deploy.support.options import reject_unknown
from swin_deploy.support.progress import step
from swin_deploy.tasks.options import Reading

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
    **keywords: Any,
) -> ParityReport:
    """Only `data`, `model` and `layers` need torch and the checkpoint. Limits default to those of the export."""
    manifest = bundle.manifest
    limits = Limits.take(keywords)
    reading = Reading.take(keywords)
    options = TruthOptions.take(keywords)
    reject_unknown(keywords)
    limits.check_images(data is not None, "--data")
    options.check_images(data is not None, "--data")
    check_task_limits(manifest.task, limits)
    feed = Feed.of(None if data is None else Path(data), manifest.signature, reading.applied(manifest))
    answers = read_answers(bundle, feed, options, limits, read_tokenizer(bundle), reading)
    tiles = tile_feed(manifest, feed) if options.tile else None
    against_eager = data is not None or model is not None or transform is not None
    needs_model = against_eager or layers
    with reusing_memory() if needs_model else nullcontext():
        source = reopened(bundle, model, transform, feed.root) if needs_model else None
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
    exported = manifest.parity or ParityReport("stored outputs", "", ())
    report = ParityReport(exported.reference, read_samples(bundle)[0].description, (), basis=exported.basis)
    with ExitStack() as stack:
        routes = stack.enter_context(bundle_paths(bundle, min_sqnr, limits.min_agreement, provider))
        sampled = [replace(each, min_sqnr=_sample_limit(manifest, each, sample_limit)) for each in routes]
        stages += compare_with_samples(bundle, sampled, for_samples)
        notes = batch_notes(routes, manifest.signature)
        on_truth = []
        if source and answers:
            from swin_deploy.making.parity.images import last_that_runs

            path = last_that_runs(routes)
            assert isinstance(path.runner, Runner)
            path.runner.tokenizer = read_tokenizer(bundle)
            with step(f"Scoring both against {answers.name}"):
                compared = answers.compared(path.runner)
                on_truth.append(truth_stage(answers, compared, source.reference, path, limits.min_accuracy))
            notes += answers.truth.notes
        if source and against_eager:
            from swin_deploy.making.parity.stages import compare_with_model, reopened_subject

            if manifest.selections:
                stack.close()
                routes = stack.enter_context(
                    bundle_paths(bundle, min_sqnr, limits.min_agreement, provider, scores=True)
                )
            own = limits if limits.of_task else manifest.limits_of_task
            own = own.model_copy(update={"min_accuracy": None if answers else limits.min_accuracy})
            report = compare_with_model(reopened_subject(bundle, source, feed, tiles), routes, own, stack.close)
    stages += [*report.stages, *on_truth]
    note_gpu_results(bundle, routes, stages)
    blocks: list[BlockResult] = []
    if source and layers:
        if not against_eager:
            feed, _ = read_samples(bundle)
            stages += _each_part(bundle, source)
        blocks, note = _layer_report(bundle, source, tiles or feed, stages)
        notes.append(note)
    stages += failed_on_nothing(stages)
    notes = [*report.notes, *notes]
    return replace(
        report, stages=tuple(stages), blocks=tuple(blocks), notes=tuple(notes), unproven=unproven(manifest, stages)
    )


def reopened(bundle: Bundle, model: object = None, transform: object = None, data: Path | None = None) -> Model:
    """The model that a bundle was exported from. A machine that only serves is told what it lacks."""
    for package in ("torch", "onnx", "onnx_ir", "onnxsim"):
        require(package, "Comparing with the eager model")
    from swin_deploy.making.loading import reopen_model

    return reopen_model(bundle, model, transform, data)


def _sample_limit(manifest: Manifest, candidate: Candidate, wanted: float) -> float:
    """An FP32 graph keeps its own limit, less the allowance that it may have needed at export."""
    if candidate.route.on_gpu or not manifest.recipe.exact:
        return wanted
    if manifest.min_sqnr < FP32.outputs:
        return max(wanted, FP32.outputs - SAMPLE_ALLOWANCE_DB)
    return max(wanted, min(manifest.sample_min_sqnr, FP32.outputs))


def _each_part(bundle: Bundle, model: Model) -> list[StageResult]:
    from swin_deploy.making.parity.parts.check import check_parts
    from swin_deploy.making.parity.stages import stored_scales

    with step("Comparing each block, window by window"):
        return check_parts(bundle, model, stored_scales(bundle))


def _layer_report(bundle: Bundle, model: Model, feed: Feed, stages: list[StageResult]) -> tuple[list[BlockResult], str]:
    """The rows, and a note on what was compared."""
    from swin_deploy.making.bare.reference import PLAIN
    from swin_deploy.making.parity.parts.layer_report import MOST_IMAGES, compare_parts

    kernels = not any(stage.path == STANDARD.name and stage.status == "failed" for stage in stages)
    with step("Comparing block by block"):
        blocks, ran = compare_parts(bundle, model, feed, bundle.manifest.recipe.tolerance.update, kernels)
    faulty = {name for stage in stages for name in stage.faulty}
    blocks = [replace(block, diverges=block.diverges or block.name in faulty) for block in blocks]
    return blocks, f"Blocks were compared with {PLAIN} on up to {MOST_IMAGES} of the images, in {ran}."
