"""`--truth`: scoring both the reference and the bundle against the right answers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from swin_deploy.bundle.limits import Limits
from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.parity_report import StageResult
from swin_deploy.bundle.store import Bundle
from swin_deploy.errors import InputError
from swin_deploy.images.feed import Feed
from swin_deploy.images.preprocess import normalise
from swin_deploy.making.parity.task_check import task_of
from swin_deploy.scoring.answers import Answers, read_truth
from swin_deploy.scoring.images import Images
from swin_deploy.scoring.options import TruthOptions
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.runners.checks.candidates import Candidate
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.support.names import printable
from swin_deploy.tasks.figures import amount, figures_text, overall
from swin_deploy.tasks.options import Reading, ResultOptions
from swin_deploy.tasks.setting_up import check_options

_CAUSES = "the order of the classes, the preprocessing, or untrained weights. If it is expected, state a --min-accuracy"


class _EagerRunner(Runner):
    """The reference as a runner, so that its results go the very way that the bundle's do."""

    def __init__(self, like: Runner, reference: Callable[[Array], Arrays]) -> None:
        super().__init__(like.manifest, "eager PyTorch", like.examples)
        self.tokenizer = like.tokenizer
        self._reference = reference

    def _run(self, /, pixel_values: Array, **inputs: Array) -> Arrays:
        if self.manifest.signature.input_type == "uint8":
            pixel_values = normalise(pixel_values, self.manifest.preprocessing)
        return self._reference(pixel_values)

    def close(self) -> None:
        """The caller owns the reference."""


def truth_stage(
    answers: Answers,
    compared: Sequence[Any],
    reference: Callable[[Array], Arrays],
    path: Candidate,
    min_accuracy: float | None,
) -> StageResult:
    """`compared` is what the route's own results gave."""
    truth = answers.truth
    ours = truth.measures(compared)
    path = path.named(f"against {answers.name}", check="truth")
    if not ours:
        return path.stage("failed", "it labels nothing in these images")
    assert isinstance(path.runner, Runner)
    theirs = truth.measures(answers.compared(_EagerRunner(path.runner, reference)))
    main = next(iter(ours))
    problem = ""
    if min_accuracy is not None and ours[main] < min_accuracy:
        problem = f"; the limit is {amount(main, min_accuracy)}"
    if min_accuracy is None and (chance := truth.near_chance(compared)) is not None:
        masks = "true masks whose classes count from 1 (--reduce-labels), " if main == "miou" else ""
        problem = f"; that is near chance ({chance:.1f}%). Likely causes: {masks}{_CAUSES}"
    detail = f"{figures_text(overall(ours))}; the reference has {figures_text(overall(theirs))}{problem}"
    return path.stage("failed" if problem else "passed", detail, measures=ours, reference_measures=theirs)


def read_answers(
    bundle: Bundle, feed: Feed, options: TruthOptions, limits: Limits, tokenizer: str | None, reading: Reading
) -> Answers | None:
    """Pair each image with its answer now, before any is run."""
    manifest = bundle.manifest
    options.check_task(manifest)
    if options.truth is None:
        return None
    assert manifest.decoding
    if manifest.decoding.needs_prompt:
        raise InputError("--truth scores the bundle's own prompt, and it has none. Export it with --prompt.")
    if limits.min_accuracy is not None and manifest.task in ("depth", "matte", "image"):
        raise InputError(f"The task {manifest.task} has no mIoU or AP. Remove --min-accuracy.")
    if missing := inputs_to_give(manifest):
        raise InputError(
            f"--truth cannot score this model, as it needs {', '.join(missing)} for each image. "
            "If one value holds for every image, export with --fixed-inputs."
        )
    images = images_of(feed, ResultOptions(tile=options.tile), reading)
    check_options(manifest, images.options)
    truth = read_truth(task_of(bundle, tokenizer), images, options.truth, options.reduce_labels)
    return Answers(printable(options.truth.resolve().name), images, truth)


def images_of(feed: Feed, options: ResultOptions, reading: Reading) -> Images:
    assert feed.root
    return Images([item for item in feed.items if isinstance(item, Path)], feed.root, options, reading)


def inputs_to_give(manifest: Manifest) -> list[str]:
    return [name for name in manifest.signature.inputs if name not in manifest.fixed_inputs]
