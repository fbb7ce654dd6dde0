"""The gate at the end of an export: it runs the stages, and stores the samples."""

from __future__ import annotations

from contextlib import ExitStack, nullcontext
from dataclasses import replace

import numpy as np

from swin_deploy.bundle.limits import Limits
from swin_deploy.bundle.parity_report import ParityError, ParityReport, StageResult
from swin_deploy.bundle.store import Bundle
from swin_deploy.errors import GateError, InputError
from swin_deploy.making.model.model import Model, Reference
from swin_deploy.making.parity.advice import advice_for
from swin_deploy.making.parity.routes import batch_notes, bundle_paths
from swin_deploy.making.parity.samples import (
    sample_floor,
    sample_limit,
    store_graph_samples,
    store_samples,
)
from swin_deploy.making.parity.stages import Subject, compare_with_model
from swin_deploy.making.parity.synthetic import is_excused
from swin_deploy.making.whole.eager.forward import ForwardFailure
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.runners.checks.candidates import Candidate
from swin_deploy.serving.runners.checks.proof import unproven
from swin_deploy.serving.runners.checks.stored_samples import compare_with_samples
from swin_deploy.serving.runners.routes import route_of
from swin_deploy.serving.runners.samples import read_samples, write_examples
from swin_deploy.serving.runners.tensors import GraphFailure
from swin_deploy.support.progress import step


def pass_gate(subject: Subject, limits: Limits) -> Bundle:
    """The staged bundle with its stored samples and its parity report. Raises GateError if it does not pass."""
    try:
        bundle, report = _examined(subject, limits)
    except GraphFailure as error:
        raise InputError(
            f"{error} Nothing was published. Export one --size and one --batch, or keep that step in tensor operators."
        ) from error
    if not report.passed:
        guesses = "".join(f"\nGuessed: {guess}" for guess in subject.model.source.guesses)
        raise ParityError(report, f"Nothing was published. {advice_for(report, subject.model)}{guesses}")
    if not _saw_an_output(report, subject.model):
        raise GateError(
            f"Every output was empty or zero on {report.data}, so nothing could be checked, and nothing was "
            "published. Give images on which the model finds something, with --check-data."
        )
    return Bundle(bundle.path, replace(bundle.manifest, parity=report))


def _examined(subject: Subject, limits: Limits) -> tuple[Bundle, ParityReport]:
    bundle = subject.bundle
    model = subject.model
    write_examples(bundle, model.examples)
    on_samples: list[StageResult] = []
    with ExitStack() as stack:
        with step("Opening the graph on each route"):
            routes = stack.enter_context(
                bundle_paths(bundle, bundle.manifest.min_sqnr, limits.min_agreement, scores=True)
            )
        notes = [*batch_notes(routes, bundle.manifest.signature), *model.notes]

        def store_and_release() -> None:
            nonlocal bundle, on_samples
            with step("Storing the samples"):
                reference = _store_samples(subject, routes)
                if has_probes := bool(bundle.manifest.selections):
                    stack.close()  # Those routes ran a copy with more outputs, and users run the file itself.
                with bundle_paths(bundle, bundle.manifest.min_sqnr) if has_probes else nullcontext(routes) as shipped:
                    bundle, on_samples = _judge_samples(subject, shipped, reference)
            stack.close()

        report = compare_with_model(subject, routes, limits, store_and_release)
    stages = report.stages
    if report.passed:
        stages += tuple(stage for stage in on_samples if stage.status == "failed")
    if bundle.manifest.samples_from_graph:
        notes.append(
            "Synthetic images do not suit this model, so the bundle stores its own outputs for them. "
            "`verify` needs --data wherever those cannot be compared."
        )
    report = replace(report, stages=stages, notes=(*report.notes, *notes), unproven=unproven(bundle.manifest, stages))
    return Bundle(bundle.path, replace(bundle.manifest, sample_min_sqnr=sample_limit(bundle, on_samples))), report


def _store_samples(subject: Subject, routes: list[Candidate]) -> Reference | None:
    """Returns the reference that gave them, or None if it cannot. From here on, routes run the bundle's own inputs."""
    bundle = subject.bundle
    model = subject.model
    reference = model.reference
    if model.made_up_inputs:
        assert model.reference_given
        stored = model.examples | model.made_up_inputs
        write_examples(bundle, stored)
        reference = model.reference_given(stored)
        for each in routes:
            if isinstance(each.runner, Runner):
                each.runner.examples = stored
    try:
        store_samples(bundle, reference, routes, subject.scales_json)
    except ForwardFailure:
        if not subject.feed.root:
            raise
        return None
    return reference


def _judge_samples(
    subject: Subject, routes: list[Candidate], reference: Reference | None
) -> tuple[Bundle, list[StageResult]]:
    """Judge the routes on the samples. Where the `reference`'s do not suit, the graph's own take their place."""
    bundle = subject.bundle
    scales = subject.scales_json
    has_real_images = bool(subject.feed.root)
    routes = [replace(each, min_sqnr=sample_floor(bundle)) for each in routes]
    if reference is None:
        bundle = store_graph_samples(bundle, routes, scales)
        return bundle, compare_with_samples(bundle, routes)
    stages = compare_with_samples(bundle, routes)
    feed, outputs = read_samples(bundle)
    all_nan = [name for name, values in outputs.items() if values.size and np.isnan(values).all()]
    if not has_real_images and all_nan:
        raise GateError(
            f"The model's {all_nan[0]} is NaN for every synthetic image, so it could not be checked. Nothing was "
            "published. Check --mean and --std, or give images that suit the model with --check-data."
        )
    failed = [stage.sqnr or 0 for stage in stages if stage.status == "failed" and not route_of(stage).on_gpu]
    if has_real_images and failed and (not bundle.manifest.recipe.exact or is_excused(min(failed), reference, feed)):
        bundle = store_graph_samples(bundle, routes, scales)
        stages = compare_with_samples(bundle, routes)
    return bundle, stages


def _saw_an_output(report: ParityReport, model: Model) -> bool:
    def saw(stage: StageResult) -> bool:
        return stage.check == "outputs" and not stage.outputs.keys().isdisjoint(model.signature.outputs)

    return any(map(saw, report.stages))
