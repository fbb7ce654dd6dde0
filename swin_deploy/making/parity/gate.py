"""The gate at the end of an export: its stages, in order."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from swin_deploy.bundle.guesses import basis_of
from swin_deploy.bundle.limits import Limits
from swin_deploy.bundle.parity_report import ParityError, ParityReport, StageResult, pixels_passed
from swin_deploy.bundle.recipes import CPU_ROUTES, FP32
from swin_deploy.bundle.store import Bundle
from swin_deploy.calibration.cache import LAYERS_JSON
from swin_deploy.calibration.scales import LayerScales
from swin_deploy.errors import GateError, InputError
from swin_deploy.images.feed import Feed
from swin_deploy.making.model.model import Model
from swin_deploy.making.parity.advice import advice_for
from swin_deploy.making.parity.compare import with_scores
from swin_deploy.making.parity.fp16_range import check_fp16_range
from swin_deploy.making.parity.images import compare_on_images
from swin_deploy.making.parity.parts.block_check import check_blocks
from swin_deploy.making.parity.parts.traced_check import check_traced_layers
from swin_deploy.making.parity.proof import unproven
from swin_deploy.making.parity.routes import Candidate, batch_notes, bundle_paths, cpu_runner
from swin_deploy.making.parity.samples import (
    compare_with_samples,
    sample_floor,
    sample_limit,
    store_graph_samples,
    store_samples,
)
from swin_deploy.making.parity.synthetic import is_excused
from swin_deploy.serving.runners.base import GraphFailure, Runner
from swin_deploy.serving.runners.samples import read_samples, write_examples
from swin_deploy.support.progress import step


def pass_gate(
    bundle: Bundle,
    model: Model,
    fp32: bytes | None,
    scales: dict[str, LayerScales] | None,
    feed: Feed,
    limits: Limits,
    traced_scales: dict[str, float] | None = None,
) -> Bundle:
    """The staged bundle with its stored samples and its parity report. Raises GateError if it does not pass.

    `fp32` is the graph that a lossy one came from, and `scales` are those of its calibrated layers.
    `traced_scales` are those of the calibrated layers around a whole model's Swin.
    """
    try:
        bundle, report = _examined(bundle, model, fp32, scales, feed, limits)
        if fp32 and traced_scales:
            first, *others = report.stages
            report = replace(
                report, stages=(first, check_traced_layers(bundle, fp32, traced_scales, model.examples), *others)
            )
    except GraphFailure as error:
        raise InputError(
            f"{error} Nothing was published. Export one --size and one --batch, or keep that step in tensor operators."
        ) from error
    if not report.passed:
        raise ParityError(report, f"Nothing was published. {advice_for(report, model)}")
    if not _saw_an_output(report, model):
        raise GateError(
            f"Every output was empty or zero on {feed.description}, so nothing could be checked, and nothing was "
            "published. Give images on which the model finds something, with --check-data."
        )
    return Bundle(bundle.path, replace(bundle.manifest, parity=report))


def _examined(
    bundle: Bundle, model: Model, fp32: bytes | None, scales: dict[str, LayerScales] | None, feed: Feed, limits: Limits
) -> tuple[Bundle, ParityReport]:
    manifest = bundle.manifest
    reference = model.reference
    write_examples(bundle, model.examples)
    with step(f"Comparing with {reference.name} on {feed.description}"), ExitStack() as stack:
        paths = stack.enter_context(bundle_paths(bundle, manifest.min_sqnr, limits.min_agreement))
        scored_paths = with_scores(bundle, paths, stack)
        candidates = list(scored_paths)
        if fp32:
            runner = stack.enter_context(cpu_runner(bundle, kernels=False, model=fp32))
            candidates.insert(0, Candidate("FP32 graph, ONNX Runtime CPU", runner, FP32.outputs, check="model"))
        stages, notes = compare_on_images(bundle, model, candidates, feed, limits.min_accuracy, limits)
        notes += batch_notes(paths, manifest.signature)
        stored_scales = None if scales is None else LAYERS_JSON.dump_json(scales)
        bundle, on_samples = _with_samples(bundle, model, paths, scored_paths, stored_scales, bool(feed.root))
    with step("Comparing each block, window by window"):
        # The report starts with the FP32 graph, and the blocks come next.
        stages = [stages[0], *check_blocks(bundle, model, scales, feed), *stages[1:]]
    if manifest.half:
        stages.append(check_fp16_range(bundle, feed, model.examples))
    if all(stage.status != "failed" for stage in stages):
        stages += [stage for stage in on_samples if stage.status == "failed"]
    if bundle.manifest.samples_from_graph:
        notes.append(
            "Synthetic images do not suit this model, so the bundle stores its own outputs for them. "
            "`verify` needs --data wherever those cannot be compared."
        )

    basis = basis_of(manifest.source.topical_guesses, reference.own, bool(model.transform) or pixels_passed(stages))
    report = ParityReport(
        reference.name,
        feed.description,
        tuple(stages),
        notes=(*notes, *model.notes),
        basis=basis,
        unproven=unproven(manifest, stages),
    )
    return Bundle(bundle.path, replace(bundle.manifest, sample_min_sqnr=sample_limit(bundle, on_samples))), report


def _with_samples(
    bundle: Bundle,
    model: Model,
    paths: list[Candidate],
    scored_paths: list[Candidate],
    scales: bytes | None,
    has_real_images: bool,
) -> tuple[Bundle, list[StageResult]]:
    """Store the samples, and judge the paths on them. From here on, the paths run the inputs that the bundle stores."""
    reference = model.reference
    if model.made_up_inputs:
        assert model.reference_given
        stored = model.examples | model.made_up_inputs
        write_examples(bundle, stored)
        reference = model.reference_given(stored)
        for path in (*paths, *scored_paths):
            if isinstance(path.runner, Runner):
                path.runner.examples = stored
    paths = [replace(path, min_sqnr=sample_floor(bundle)) for path in paths]
    store_samples(bundle, reference, scored_paths, scales)
    stages = compare_with_samples(bundle, paths)
    feed, outputs = read_samples(bundle)
    all_nan = [name for name, values in outputs.items() if values.size and np.isnan(values).all()]
    if not has_real_images and all_nan:
        raise GateError(
            f"The model's {all_nan[0]} is NaN for every synthetic image, so it could not be checked. Nothing was "
            "published. Check --mean and --std, or give images that suit the model with --check-data."
        )
    failed = [stage.sqnr or 0 for stage in stages if stage.status == "failed" and stage.path in CPU_ROUTES]
    if has_real_images and failed and (not bundle.manifest.recipe.exact or is_excused(min(failed), reference, feed)):
        bundle = store_graph_samples(bundle, paths, scales)
        stages = compare_with_samples(bundle, paths)
    return bundle, stages


def _saw_an_output(report: ParityReport, model: Model) -> bool:
    def saw(stage: StageResult) -> bool:
        return stage.check == "outputs" and not stage.outputs.keys().isdisjoint(model.signature.outputs)

    return any(map(saw, report.stages))
