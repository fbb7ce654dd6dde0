"""What a parity check found. SQNR is in dB; agreement and accuracy are in percent."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from swin_deploy.errors import GateError

Status = Literal["passed", "failed", "not run"]
# What a stage looks at. The table in docs/parity.md explains each.
Check = Literal[
    "files",
    "model",
    "samples",
    "blocks",
    "outputs",
    "range",
    "pixels",
    "whole",
    "sizes",
    "batch",
    "extremes",
    "unordered",
    "task",
    "truth",
]


@dataclass(frozen=True)
class ImageResult:
    """One image's SQNR in its worst output and, for a classifier, its top class on each side.

    In a check of a task, `measures` has the image's own figures.
    """

    name: str
    sqnr: float
    reference_class: int | None = None
    bundle_class: int | None = None
    measures: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Accuracy:
    """The accuracy of both sides on labelled images. It is top-k, unless `measure` names another kind.

    `interval` is the 95% confidence interval of bundle minus reference.
    """

    k: int
    reference: float
    bundle: float
    interval: tuple[float, float]
    measure: Literal["top-k", "yes or no", "own label on"] = "top-k"

    @property
    def title(self) -> str:
        return f"top-{self.k}" if self.measure == "top-k" else self.measure


@dataclass(frozen=True)
class StageResult:
    """One comparison. `sqnr` is that of the worst output, and `detail` gives the verdict's reason.

    `name` and `detail` are for people. Programs tell stages apart by `check`, and by `path`, the route's name.
    A block check has each block's worst window in `outputs`, and those that failed in `faulty`.
    `variation_sqnr` is the least SQNR of what varies between images in any output.
    `measures` has the bundle's figures in its task's units: against the reference in a `task` check, and against the
    truth in a `truth` check. There, `reference_measures` has the reference's own.
    """

    name: str
    status: Status
    detail: str
    sqnr: float | None = None
    min_sqnr: float | None = None
    agreement: float | None = None
    outputs: dict[str, float] = field(default_factory=dict)
    worst_images: tuple[ImageResult, ...] = ()
    accuracy: tuple[Accuracy, ...] = ()
    check: Check = "outputs"
    path: str | None = None
    faulty: tuple[str, ...] = ()
    variation_sqnr: float | None = None
    measures: dict[str, float] = field(default_factory=dict)
    reference_measures: dict[str, float] = field(default_factory=dict)


def pixels_passed(stages: Iterable[StageResult]) -> bool:
    """Whether our preprocessing was shown to equal the user's own, or their processor's."""
    return any(stage.check == "pixels" and stage.status == "passed" for stage in stages)


@dataclass(frozen=True)
class BlockResult:
    """One row of `verify --layers`.

    sqnr: of the block's result, with the errors of all the blocks before it.
    own_sqnr: of what it adds, against the eager block given the bundle's input, so with no earlier error.
    cost: its share of the error at the outputs, in percent.
    """

    name: str
    sqnr: float
    own_sqnr: float
    cost: float
    diverges: bool


@dataclass(frozen=True)
class Basis:
    """What a verdict rests on: the user's own module and transform, or a reference that shares our guesses."""

    own_module: bool
    own_transform: bool
    guesses: int

    def __str__(self) -> str:
        if self.own_module and self.own_transform:
            return "your own module and transform"
        if self.own_module:
            return "your own module, fed by our preprocessing"
        shared = "1 guess" if self.guesses == 1 else f"{self.guesses or 'no'} guesses"
        reference = f"a reference that shares {shared} with the export"
        return f"your own transform, and {reference}" if self.own_transform else reference


@dataclass(frozen=True)
class ParityReport:
    """Every stage of one parity check. `reference` and `data` say what it compared with, and on which images.

    unproven: what users take from the bundle, and no stage was able to check.
    """

    reference: str
    data: str
    stages: tuple[StageResult, ...]
    blocks: tuple[BlockResult, ...] = ()
    notes: tuple[str, ...] = ()
    basis: Basis | None = None
    unproven: tuple[str, ...] = ()

    @property
    def failures(self) -> list[StageResult]:
        return [stage for stage in self.stages if stage.status == "failed"]

    @property
    def passed(self) -> bool:
        """No stage failed. One that was not run counts neither way."""
        return not self.failures

    @property
    def verdict(self) -> str:
        if self.failures:
            return f"Parity failed. {self.failures[0].name}: {self.failures[0].detail}."
        sentences = ["Parity passed."]
        if self.unproven:
            sentences = [f"No check failed, but parity is not proven for {', '.join(self.unproven)}."]
        if skipped := [stage.name for stage in self.stages if stage.status == "not run"]:
            sentences.append(f"Not run: {'; '.join(skipped)}.")
        if self.basis:
            sentences.append(f"It rests on {self.basis}.")
        return " ".join(sentences)

    @property
    def first_divergence(self) -> str | None:
        faulty = (name for stage in self.stages for name in stage.faulty)
        return next((block.name for block in self.blocks if block.diverges), None) or next(faulty, None)

    @property
    def costliest(self) -> list[BlockResult]:
        return sorted(self.blocks, key=lambda block: -block.cost)[:3]

    def to_document(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "verdict": self.verdict,
            **asdict(self),
            "first_divergence": self.first_divergence,
            "costliest": [block.name for block in self.costliest],
        }


class ParityError(GateError):
    """A failed gate, with its full `report`."""

    def __init__(self, report: ParityReport, remedy: str) -> None:
        super().__init__(f"{report.verdict}\n{remedy}")
        self.report = report
        self.remedy = remedy

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.report, self.remedy), vars(self)
