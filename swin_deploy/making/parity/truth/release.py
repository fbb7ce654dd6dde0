"""An export's last checks, on labelled images: it must beat chance, and not be clearly worse than what it replaces."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.parity_report import ParityError, StageResult
from swin_deploy.bundle.store import MANIFEST, Bundle, open_bundle, read_tokenizer
from swin_deploy.errors import GateError, InputError, SwinDeployError
from swin_deploy.images.feed import Feed
from swin_deploy.making.model.model import Model
from swin_deploy.making.options import ExportLimits
from swin_deploy.making.parity.routes import cpu_runner
from swin_deploy.making.parity.truth.answers import images_of, inputs_to_give, read_answers, truth_stage
from swin_deploy.scoring.answers import Answers
from swin_deploy.scoring.classes import CAUSES, TrueClasses
from swin_deploy.scoring.options import DEFAULT_MAX_DROP, TruthOptions
from swin_deploy.scoring.truth import lost_most
from swin_deploy.serving.runners.checks.candidates import Candidate
from swin_deploy.serving.runners.routes import STANDARD, Route, choose_route
from swin_deploy.support.progress import log, step
from swin_deploy.tasks.figures import figure_text, title_of
from swin_deploy.tasks.options import Reading, ResultOptions


def labels_of(bundle: Bundle, model: Model, feed: Feed, options: TruthOptions, limits: ExportLimits) -> Answers | None:
    """The right answers for the check data, from --truth or from class folders."""
    manifest = bundle.manifest
    answers = read_answers(bundle, feed, options, limits, model.tokenizer, Reading())
    if feed.root and manifest.scores and manifest.task != "regression" and not inputs_to_give(manifest):
        images = images_of(feed, ResultOptions(), Reading())
        (outputs,) = manifest.signature.outputs[manifest.scores]
        truth = TrueClasses(manifest.task, outputs, manifest.labels, images.paths, images.root)
        answers = Answers("the class folders", images, truth) if truth.classes else None
    if limits.max_drop is not None and not answers:
        raise InputError("--max-drop needs labelled --check-data: class folders, or --truth. Give that, or remove it.")
    return answers


def pass_on_labels(bundle: Bundle, model: Model, answers: Answers, limits: ExportLimits, output: Path) -> Bundle:
    """The bundle with these results in its report. Raises ParityError if it must not be published at `output`."""
    manifest = bundle.manifest
    report = manifest.parity
    assert report
    truth = answers.truth
    route = _route(manifest)
    with step(f"Scoring against {answers.name}"), cpu_runner(bundle, route) as runner:
        runner.tokenizer = model.tokenizer
        try:
            compared = answers.compared(runner)
        except InputError as error:  # Such as a clip of another length, of which the gate ran the middle.
            if not isinstance(truth, TrueClasses) or limits.max_drop is not None:
                raise
            if (output / MANIFEST).exists() and not isinstance(_old_results(manifest, answers, output), str):
                raise GateError(
                    f"Only the bundle in --output has a result for every image, so nothing was published. {error}"
                ) from error
            log.warning("Accuracy was not judged, as `predict` would fail on the class folders. %s", error)
            return bundle
        path = Candidate(route.title(manifest.recipe), runner, 0, route=route)
        if isinstance(truth, TrueClasses):  # The gate has stated both sides' accuracy, and applied --min-accuracy.
            stages = _above_chance(truth, compared) if limits.min_accuracy is None else []
            notes = []
        else:
            stages = [truth_stage(answers, compared, model.reference, path, limits.min_accuracy)]
            notes = list(truth.notes)
    if (output / MANIFEST).exists() and truth.measures(compared):
        with step("Scoring the bundle that it would replace"):
            stage = _against_old(manifest, answers, compared, output, limits.max_drop)
        if stage.status == "failed":
            stages.append(stage)
        else:  # As a note, which the readers of every format understand.
            notes.append(f"{stage.name}: {stage.detail}.")
    report = replace(report, stages=(*report.stages, *stages), notes=(*report.notes, *notes))
    if not report.passed:
        raise ParityError(report, "Nothing was published. The graph is your model, which does badly on your labels.")
    return Bundle(bundle.path, replace(manifest, parity=report))


def _route(manifest: Manifest) -> Route:
    """Both bundles are scored on the CPU, where every graph runs."""
    return choose_route(manifest.recipe, STANDARD.provider)


def _above_chance(truth: TrueClasses, compared: Sequence[Any]) -> list[StageResult]:
    chance = truth.near_chance(compared) if truth.is_certain else None
    if chance is None:
        return []
    measures = truth.measures(compared)
    detail = (
        f"{figure_text(*next(iter(measures.items())))} is near chance ({chance:.1f}%). Likely causes: {CAUSES}. "
        "If it is expected, or the folders are not the classes, add --min-accuracy 0"
    )
    return [StageResult("Accuracy on the class folders", "failed", detail, check="truth", measures=measures)]


def _against_old(
    manifest: Manifest, answers: Answers, compared: Sequence[Any], output: Path, max_drop: float | None
) -> StageResult:
    name = "Against the bundle in --output"
    truth = answers.truth
    theirs = _old_results(manifest, answers, output)
    if isinstance(theirs, str):
        return StageResult(name, "not run", f"not compared, as {theirs}")
    differences = truth.differences(compared, theirs)
    if not differences:
        return StageResult(name, "not run", "not compared, as it has no result where the images are labelled")
    main = differences[0]
    if max_drop is not None:
        is_worse = main.exceeds(max_drop)
    else:
        # Folders that may not be classes count only if the old bundle bears them out.
        is_doubtful = isinstance(truth, TrueClasses) and not truth.is_certain and main.old <= 50
        is_worse = main.exceeds(DEFAULT_MAX_DROP) and main.is_clear and not is_doubtful
    if not is_worse:
        return StageResult(name, "passed", str(main))
    detail = f"the new one is worse, with {main}"
    if lost := lost_most(differences, 3):
        detail += f". It lost most in {', '.join(title_of(each.measure) for each in lost)}"
    detail += ". To accept that, raise --max-drop or choose another --output"
    return StageResult(name, "failed", detail, check="truth", measures=truth.measures(compared))


def _old_results(manifest: Manifest, answers: Answers, output: Path) -> list[Any] | str:
    """What each image adds to the figures of the bundle in `output`, or why it was not scored."""
    try:
        old = open_bundle(output)
        if _meaning(old.manifest) != _meaning(manifest):
            return "its task or its labels differ"
        with cpu_runner(old, _route(old.manifest)) as runner:
            runner.tokenizer = read_tokenizer(old)
            return answers.compared(runner)
    except SwinDeployError as error:
        log.warning("The bundle in %s could not be scored: %s", output, error)
        return "it is damaged or does not run here"


def _meaning(manifest: Manifest) -> tuple[object, ...]:
    """What must be equal for one set of answers to score two bundles."""
    decoding = manifest.decoding
    if decoding:
        return manifest.task, manifest.labels, decoding.classes, decoding.prompt
    return manifest.task, manifest.labels, manifest.signature.outputs.get(manifest.scores or "")
