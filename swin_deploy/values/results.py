"""What a parity check found. SQNR is in dB; agreement and accuracy are in percent."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from swin_deploy.errors import GateError
from swin_deploy.values.recipes import Route

Status = Literal["passed", "failed", "not run"]
# What a stage looks at: the bundle's files, the FP32 graph that a lossy one came from, the stored samples,
# each block by itself, the outputs on images, the range of FP16 tensors, our pixels against those of the user's
# transform, the whole way from the file against the user's, a range's sizes beside the user's images, or the sorted
# values of outputs that follow a choice.
Check = Literal["files", "model", "samples", "blocks", "outputs", "range", "pixels", "whole", "sizes", "unordered"]


@dataclass(frozen=True)
class ImageResult:
    name: str
    sqnr: float
    reference_class: int | None = None
    bundle_class: int | None = None


@dataclass(frozen=True)
class Accuracy:
    """Top-k on labelled images, unless `measure` names another.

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

    `name` and `detail` are for people. Programs tell stages apart by `check` and `path`.
    A stage of blocks has each block's worst window in `outputs`, and those that failed in `faulty`.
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
    path: Route | None = None
    faulty: tuple[str, ...] = ()


@dataclass(frozen=True)
class BlockResult:
    """`own_sqnr` feeds the eager block the bundle's input, so it holds no error from earlier blocks.

    `cost` is the block's share of the error at the outputs.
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
        shared = f"{self.guesses or 'no'} guess{'es' * (self.guesses != 1)}"
        return f"{'your own transform, and ' * self.own_transform}a reference that shares {shared} with the export"


@dataclass(frozen=True)
class ParityReport:
    reference: str
    data: str
    stages: tuple[StageResult, ...]
    blocks: tuple[BlockResult, ...] = ()
    notes: tuple[str, ...] = ()
    basis: Basis | None = None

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
        skipped = [stage.name for stage in self.stages if stage.status == "not run"]
        basis = f" It rests on {self.basis}." if self.basis else ""
        return "Parity passed." + (f" Not run: {'; '.join(skipped)}." if skipped else "") + basis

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
        self.report, self.remedy = report, remedy

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.report, self.remedy), vars(self)
