"""`verify --truth`: scoring both the reference and the bundle against the right answers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from swin_deploy.bundle.limits import Limits
from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.parity_report import StageResult
from swin_deploy.bundle.store import Bundle, read_tokenizer
from swin_deploy.errors import InputError
from swin_deploy.images.feed import Feed
from swin_deploy.images.preprocess import normalise
from swin_deploy.making.parity.task_check import task_of
from swin_deploy.making.parity.truth.boxes import TrueBoxes
from swin_deploy.making.parity.truth.maps import TrueMaps
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.runners.checks.candidates import Candidate
from swin_deploy.serving.runners.finishing import Finisher
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.support.names import printable
from swin_deploy.support.progress import counted
from swin_deploy.tasks.figures import amount, figures_text
from swin_deploy.tasks.options import ResultOptions
from swin_deploy.tasks.setting_up import check_options, no_task

# The measures that `--min-accuracy` limits. The first that a task has is the one.
_ACCURACIES = ("miou", "mask_ap", "box_ap")
# Average precision looks at weak detections too.
_AP_THRESHOLD = 0.001
# An accuracy is near chance if it has come less than this share of the way from chance to 100.
_LEAST_SKILL = {"miou": 0.1, "mask_ap": 0.01, "box_ap": 0.01}
_CAUSES = "the order of the classes, the preprocessing, or untrained weights"


class Truth(Protocol):
    """The right answers for some images, which are known by their positions."""

    notes: list[str]

    def compare(self, position: int, result: Any) -> Any:
        """What one image's result adds to the figures."""

    def measures(self, compared: Sequence[Any]) -> dict[str, float]: ...

    def chance(self, compared: Sequence[Any]) -> float:
        """The mIoU or the AP of answers that do not depend on the image."""


class _EagerRunner(Runner):
    """The reference as a runner, so that its results go the very way that the bundle's do."""

    def __init__(self, manifest: Manifest, reference: Callable[[Array], Arrays], examples: Arrays) -> None:
        super().__init__(manifest, "eager PyTorch", examples)
        self._reference = reference

    def _run(self, /, pixel_values: Array, **inputs: Array) -> Arrays:
        if self.manifest.signature.input_type == "uint8":
            pixel_values = normalise(pixel_values, self.manifest.preprocessing)
        return self._reference(pixel_values)

    def close(self) -> None:
        """The caller owns the reference."""


@dataclass(frozen=True)
class Answers:
    """The images of a feed, and their right answers."""

    name: str
    feed: Feed
    truth: Truth
    options: ResultOptions
    tokenizer: str | None

    @property
    def notes(self) -> list[str]:
        return self.truth.notes

    def score(self, reference: Callable[[Array], Arrays], path: Candidate, min_accuracy: float | None) -> StageResult:
        runner = path.runner
        assert isinstance(runner, Runner)
        compared = self._compared(runner)
        ours = self.truth.measures(compared)
        theirs = self.truth.measures(self._compared(_EagerRunner(runner.manifest, reference, runner.examples)))
        detail = f"{figures_text(ours)}; the reference has {figures_text(theirs)}"
        accuracy = next((name for name in _ACCURACIES if name in ours), "")
        has_failed = min_accuracy is not None and not ours.get(accuracy, 0) >= min_accuracy
        if has_failed:
            detail += f"; the limit is {amount(accuracy, min_accuracy or 0)}"
        if min_accuracy is None and accuracy:
            chance = self.truth.chance(compared)
            if ours[accuracy] < chance + _LEAST_SKILL[accuracy] * (100 - chance):
                has_failed = True
                detail += f"; that is near chance ({chance:.1f}%). Likely causes: {self._causes(accuracy)}"
        path = path.named(f"against {self.name}", check="truth")
        if not ours:
            return path.stage("failed", "it labels nothing in these images")
        return path.stage("failed" if has_failed else "passed", detail, measures=ours, reference_measures=theirs)

    def _causes(self, accuracy: str) -> str:
        masks = "true masks whose classes count from 1 (--reduce-labels), " if accuracy == "miou" else ""
        return f"{masks}{_CAUSES}. If it is expected, state a --min-accuracy"

    def _compared(self, runner: Runner) -> list[Any]:
        runner.tokenizer = self.tokenizer
        paths = [item for item in self.feed.items if isinstance(item, Path)]
        compared = []
        finisher = Finisher(runner, self.feed.preprocessing, self.options)
        for finished in counted(finisher.run(zip(paths, paths, strict=True)), len(paths), "Scoring", "images"):
            if finished.error:
                raise finished.error
            compared.append(self.truth.compare(finished.position, finished.result))
            finished.release()
        return compared


def read_answers(
    bundle: Bundle, feed: Feed, place: Path | None, tile: bool, reduce_labels: bool, limits: Limits
) -> Answers | None:
    """Pair each image with its answer now, before any model is loaded."""
    if reduce_labels and (place is None or bundle.manifest.task != "segmentation"):
        raise InputError("--reduce-labels is for a segmenter's true masks. Give those with --truth, or remove it.")
    if place is None:
        return None
    manifest = bundle.manifest
    if not manifest.decoding:
        raise no_task("--truth")
    if not feed.root:
        raise InputError("--truth holds the right answers for some images. Give those with --data.")
    if manifest.decoding.needs_prompt:
        raise InputError("--truth scores the bundle's own prompt, and it has none. Export it with --prompt.")
    if limits.min_accuracy is not None and manifest.task not in ("segmentation", "regions", "detection", "instances"):
        raise InputError(f"The task {manifest.task} has no mIoU or AP. Remove --min-accuracy.")
    if missing := [name for name in manifest.signature.inputs if name not in manifest.fixed_inputs]:
        raise InputError(
            f"--truth cannot score this model, as it needs {', '.join(missing)} for each image. "
            "If one value holds for every image, export with --fixed-inputs."
        )
    tokenizer = read_tokenizer(bundle)
    task = task_of(bundle, tokenizer)
    if reduce_labels:
        task = replace(task, decoding=replace(task.decoding, reduce_labels=True))
    options = ResultOptions(tile=tile, threshold=None if task.is_dense else _AP_THRESHOLD)
    check_options(manifest, options)
    paths = [item for item in feed.items if isinstance(item, Path)]
    truth: Truth = TrueMaps(task, paths, feed.root, place) if task.is_dense else TrueBoxes(task, paths, place)
    return Answers(printable(place.resolve().name), feed, truth, options, tokenizer)
