"""The measured figures in `benchmarks/results`: one CSV file for each benchmark, with one row for each figure."""

from __future__ import annotations

import csv
import subprocess
from collections.abc import Iterable
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path

import click

from benchmarks.repeat import Spread

FOLDER = Path(__file__).parent / "results"
# The contender that an export is timed against.
EARLIER_RELEASE = "83e18a8"

record_option = click.option(
    "--record", metavar="CPU", help="Add the figures to benchmarks/results, under this name for the CPU."
)


@dataclass(frozen=True)
class Figure:
    """One measured figure. The numbers are text, so that they keep the digits that were published.

    `lowest` and `highest` are the range over several processes, and are empty for a figure from one process.
    """

    model: str
    setting: str
    contender: str
    measure: str
    unit: str
    value: str
    lowest: str = ""
    highest: str = ""
    cpu: str = ""
    commit: str = ""
    note: str = ""

    @property
    def key(self) -> tuple[str, ...]:
        """What was measured, and where. A later figure with the same key replaces an earlier one."""
        return self.cpu, self.model, self.setting, self.contender, self.measure

    @property
    def with_range(self) -> str:
        return f"{self.value} ({self.lowest} to {self.highest})" if self.lowest else self.value


def digits(spread: Spread, places: int) -> list[str]:
    """A figure's `value`, `lowest` and `highest`."""
    return [f"{number:.{places}f}" for number in astuple(spread)]


def read(benchmark: str) -> list[Figure]:
    with (FOLDER / f"{benchmark}.csv").open(encoding="utf-8", newline="") as file:
        return [Figure(**row) for row in csv.DictReader(file)]


def write(benchmark: str, figures: Iterable[Figure]) -> None:
    with (FOLDER / f"{benchmark}.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(field.name for field in fields(Figure))
        writer.writerows(map(astuple, figures))


def record(benchmark: str, figures: Iterable[Figure], cpu: str) -> None:
    """Store figures that were just measured on `cpu`, with the commit that is checked out."""
    command = ["git", "rev-parse", "--short", "HEAD"]
    commit = subprocess.check_output(command, cwd=Path(__file__).parent, text=True).strip()
    stamped = [replace(figure, cpu=cpu, commit=commit) for figure in figures]
    latest = {figure.key: figure for figure in [*read(benchmark), *stamped]}
    write(benchmark, latest.values())
