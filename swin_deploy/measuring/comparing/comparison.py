"""The checks of `compare`, and its verdict."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from swin_deploy.bundle.parity_report import StageResult, Status
from swin_deploy.bundle.store import Bundle
from swin_deploy.errors import GateError, InputError, UnavailableError
from swin_deploy.images.files import list_names
from swin_deploy.images.trimaps import without_trimaps
from swin_deploy.measuring.comparing.changes import ChangedAnswers, Changes
from swin_deploy.measuring.comparing.interface import Change, interface_changes
from swin_deploy.measuring.comparing.pair import Pair
from swin_deploy.measuring.timing.bench import synthetic_batch
from swin_deploy.measuring.timing.interleave import NOISY_SPREAD, interleave
from swin_deploy.scoring.answers import Answers, read_truth
from swin_deploy.scoring.classes import TrueClasses
from swin_deploy.scoring.images import Images
from swin_deploy.scoring.options import CompareOptions, TruthOptions
from swin_deploy.scoring.truth import Difference, lost_most
from swin_deploy.serving.runners import open_runner
from swin_deploy.serving.runners.base import Runner
from swin_deploy.support.progress import counted, step
from swin_deploy.tasks.figures import figures_text, is_of_one_class, overall
from swin_deploy.tasks.options import Reading, ResultOptions


@dataclass(frozen=True)
class Speed:
    """Median milliseconds for each image. `ratio` is how many times as fast NEW is."""

    new_ms: float
    old_ms: float
    ratio: float
    new_batch: int
    old_batch: int
    noisy: bool

    def __str__(self) -> str:
        text = (
            f"{self.new_ms:.2f} ms an image at batch {self.new_batch}, against {self.old_ms:.2f} ms at batch "
            f"{self.old_batch}: {self.ratio:.2f} times as fast"
        )
        return f"{text}, on a noisy machine" if self.noisy else text


@dataclass
class Comparison:
    """All that `compare` found. `differences` has every measure of accuracy, with the one that is judged first.

    no_answers, no_accuracy: why each was not compared. `failure` is a fault of NEW's answers that no figure shows.
    """

    new: str
    old: str
    max_drop: float
    interface: list[Change]
    answers: ChangedAnswers | None = None
    differences: list[Difference] = field(default_factory=list)
    speed: Speed | None = None
    notes: list[str] = field(default_factory=list)
    no_answers: str = "no images were given with --data"
    no_accuracy: str = "that needs --data with class folders, or with --truth"
    failure: str | None = None

    @property
    def accuracy(self) -> list[Difference]:
        return [each for each in self.differences if not is_of_one_class(each.measure)]

    @property
    def lost_most(self) -> list[Difference]:
        return lost_most(self.differences)

    @property
    def stages(self) -> list[StageResult]:
        checks = {"Interface": self._of_interface(), "Answers": self._of_answers(), "Accuracy": self._of_accuracy()}
        if self.speed:
            checks["Speed"] = ("passed", str(self.speed))
        return [StageResult(name, status, detail) for name, (status, detail) in checks.items()]

    @property
    def passed(self) -> bool:
        return all(stage.status != "failed" for stage in self.stages)

    @property
    def verdict(self) -> str:
        stages = self.stages
        failed = [stage for stage in stages if stage.status == "failed"]
        if failed:
            start = f"{self.new} must not replace {self.old}."
        elif self.differences:
            start = f"{self.new} may replace {self.old}."
        else:
            start = f"{self.new} breaks no client of {self.old}, but accuracy was not compared."
        shown = failed or [stage for stage in stages if stage.status == "passed" and stage.name != "Interface"]
        return " ".join([start, *(f"{stage.name}: {stage.detail}." for stage in shown)])

    def to_document(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "verdict": self.verdict,
            "new": self.new,
            "old": self.old,
            "checks": [{"name": each.name, "status": each.status, "detail": each.detail} for each in self.stages],
            "interface": list(map(asdict, self.interface)),
            "answers": asdict(self.answers) if self.answers else None,
            "max_drop": self.max_drop,
            "accuracy": list(map(asdict, self.accuracy)),
            "lost_most": list(map(asdict, self.lost_most)),
            "classes": [asdict(each) for each in self.differences if is_of_one_class(each.measure)],
            "speed": asdict(self.speed) if self.speed else None,
            "notes": self.notes,
        }

    def _of_interface(self) -> tuple[Status, str]:
        if breaking := [str(change) for change in self.interface if change.breaks]:
            return "failed", f"a client would break on {'; '.join(breaking)}"
        return "passed", "no change breaks a client" if self.interface else "unchanged"

    def _of_answers(self) -> tuple[Status, str]:
        if self.failure:
            return "failed", self.failure
        if not self.answers:
            return "not run", f"not compared: {self.no_answers}"
        figures = figures_text(overall(self.answers.measures)) or "neither bundle found anything"
        return "passed", f"{self.answers.changed} of {self.answers.images} changed; {figures}"

    def _of_accuracy(self) -> tuple[Status, str]:
        if not self.differences:
            return "not run", f"accuracy was not compared: {self.no_accuracy}"
        main = self.differences[0]
        if main.exceeds(self.max_drop):
            return "failed", f"{main}, and --max-drop allows a drop of {self.max_drop:g}"
        return "passed", str(main)


def compare_bundles(
    new: Bundle, old: Bundle, *, provider: str | None, threads: int | None, seconds: float, **keywords: Any
) -> Comparison:
    asked = CompareOptions.take(keywords)
    options = TruthOptions.take(keywords)
    options.check_images(asked.data is not None, "--data")
    options.check_task(old.manifest)
    images = None
    skipped: tuple[str, ...] = ()
    if asked.data:
        names, skipped = list_names(asked.data)
        if old.manifest.preprocessing.trimap:
            names = without_trimaps(names)
        running = ResultOptions(tile=options.tile, prompt=asked.prompt)
        images = Images(list(map(Path, names)), asked.data, running, Reading.take(keywords), asked.inputs)
    elif asked.prompt or asked.inputs:
        raise InputError("--prompt and --inputs are for your images. Give those with --data.")
    with _opened(new, threads, provider) as ours, _opened(old, threads, provider) as theirs:
        comparison = compare_runners(ours, theirs, (new.path, old.path), images, options, asked.max_drop)
        comparison.speed = _time_both(ours, theirs, seconds)
    comparison.notes += skipped
    return comparison


def compare_runners(
    new: Runner, old: Runner, names: Sequence[object], images: Images | None, options: TruthOptions, max_drop: float
) -> Comparison:
    """All but the speed. `names` are those of NEW and OLD."""
    comparison = Comparison(str(names[0]), str(names[1]), max_drop, interface_changes(new.manifest, old.manifest))
    if not images:
        return comparison
    try:
        pair = Pair(new, old, images)
        with step(f"Running both on {len(images.paths)} images"):
            _compare_on_images(comparison, pair, options)
    except GateError as error:
        comparison.failure = comparison.no_accuracy = str(error)
    except InputError as error:
        if comparison.passed:
            raise
        # The verdict stands, and the change that breaks a client is the likely cause.
        comparison.no_answers = comparison.no_accuracy = str(error).rstrip(".")
    return comparison


def _opened(bundle: Bundle, threads: int | None, provider: str | None) -> Runner:
    try:
        return open_runner(bundle, threads, provider)
    except UnavailableError as error:
        raise UnavailableError(f"{bundle.path}: {error} To compare the graphs, give --provider cpu.") from error


def _time_both(new: Runner, old: Runner, seconds: float) -> Speed:
    """At the smallest batch that both take, or else each at its own."""
    runners = {"new": new, "old": old}
    ranges = {side: runner.manifest.signature.batch for side, runner in runners.items()}
    shared = max(own.min for own in ranges.values())
    batches = {side: min(shared, own.max) for side, own in ranges.items()}
    contenders = {
        side: partial(runner.timed, synthetic_batch(runner.manifest, batches[side]).graph_input)
        for side, runner in runners.items()
    }
    with step("Timing both"):
        timings = interleave(contenders, seconds)
    new_ms, old_ms = (timings[side].median / batches[side] for side in runners)
    noisy = max(own.spread for own in timings.values()) > NOISY_SPREAD
    return Speed(new_ms, old_ms, old_ms / new_ms, batches["new"], batches["old"], noisy)


def _compare_on_images(comparison: Comparison, pair: Pair, options: TruthOptions) -> None:
    changes = Changes.of(pair)
    answers = _answers(comparison, pair, options)
    images = pair.images
    ours = []
    theirs = []
    left_out = []
    results = pair.results(images, answers.threshold if answers else None)
    for position, (new, old) in enumerate(counted(results, len(images.paths), "Comparing", "images")):
        if isinstance(new, InputError):
            if isinstance(old, InputError):
                raise new
            raise GateError(f"only {comparison.old} has a result for {images.name(position)}. {new}".rstrip("."))
        if isinstance(old, InputError):
            left_out.append(old)
            continue
        changes.add(position, new, old)
        if answers:
            ours.append(answers.truth.compare(position, new))
            theirs.append(answers.truth.compare(position, old))
    if len(left_out) == len(images.paths):
        raise left_out[0]
    if left_out:
        comparison.notes.append(f"{len(left_out)} images were left out, as only NEW has results: {left_out[0]}")
    comparison.answers = changes.result()
    if "embedding" in pair.old.manifest.signature.outputs and _weights_differ(pair):
        comparison.notes.append("The weights differ, so compute any stored embeddings again before you mix the two.")
    if answers:
        comparison.differences = answers.truth.differences(ours, theirs)
        if not comparison.differences:
            raise InputError(f"--truth {options.truth} labels nothing in these images. Give their right answers.")
        comparison.notes += answers.truth.notes
        if answers.truth.near_chance(theirs) is not None:
            comparison.notes.append(f"Warning: {comparison.old} is near chance, so check that the labels are right.")
        elif comparison.passed and answers.truth.near_chance(ours) is not None:
            near_chance = f"{comparison.new} is near chance, as its answers hardly follow the image"
            if comparison.differences[0].drop > 0:  # --max-drop has allowed that.
                comparison.notes.append(f"Warning: {near_chance}.")
            else:  # A model that turns every label on never misses an image's own.
                comparison.failure = near_chance


def _weights_differ(pair: Pair) -> bool:
    return pair.new.manifest.source.sha256 != pair.old.manifest.source.sha256


def _answers(comparison: Comparison, pair: Pair, options: TruthOptions) -> Answers | None:
    manifest = pair.old.manifest
    images = pair.images
    if pair.task and options.truth:
        decoding = pair.new.manifest.decoding
        reduce_labels = options.reduce_labels or bool(decoding and decoding.reduce_labels)
        return Answers("--truth", images, read_truth(pair.task, images, options.truth, reduce_labels))
    if pair.task:
        comparison.no_accuracy = "give the right answers with --truth"
    elif not manifest.scores or manifest.task == "regression":
        comparison.no_accuracy = "these bundles give no classes"
    else:
        for labels in (pair.labels, pair.new_labels):
            truth = TrueClasses(manifest.task, pair.count, labels, images.paths, images.root)
            if truth.classes:
                return Answers("the class folders", images, truth)
        comparison.no_accuracy = truth.notes[0].removeprefix("No accuracy: ").rstrip(".")
    return None
