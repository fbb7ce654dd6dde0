"""What an INT8 export costs in time and memory, alone or by turns with another release."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path

import click

from benchmarks import common, figures
from benchmarks.figures import Figure
from benchmarks.repeat import Spread
from benchmarks.whole_models import MODELS

OURS = "swin-deploy INT8"
_SCRIPT = Path(__file__).with_name("export_once.py")


def _cost(python: str, job: list[str]) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [python, "-P", str(_SCRIPT), *job]
        output = subprocess.check_output(command, text=True, cwd=folder)
    return [float(word) for word in output.splitlines()[-1].split()]


def measure(model: str, size: str, pythons: dict[str, str], repeats: int, work: Path) -> list[Figure]:
    """Each export has a fresh process. `pythons` has the interpreter in which each contender is installed."""
    job = ["whole", model, size] if model in MODELS else ["checkpoint", common.source_of(model, work), size]
    rounds = [{name: _cost(python, job) for name, python in pythons.items()} for _ in range(repeats)]
    found = []
    for name in pythons:
        for column, (what, unit, places) in enumerate([("time", "s", 1), ("peak memory", "GB", 2)]):
            digits = figures.digits(Spread.of(costs[name][column] for costs in rounds), places)
            found.append(Figure(model, size, name, what, unit, *digits[: 3 if repeats > 1 else 1]))
    return found


@click.command()
@click.argument("cases", nargs=-1, required=True, metavar="MODEL:SIZE...")
@click.option(
    "--earlier", metavar="PYTHON", help=f"An interpreter that has commit {figures.EARLIER_RELEASE} installed."
)
@click.option("--repeats", type=click.IntRange(min=1), default=3, show_default=True)
@figures.record_option
@common.work_option
def main(cases: tuple[str, ...], earlier: str | None, repeats: int, record: str | None, work: Path) -> None:
    """Time exports, such as swin-t:224x224 or upernet:384x384."""
    pythons = {OURS: sys.executable} | ({figures.EARLIER_RELEASE: earlier} if earlier else {})
    for case in cases:
        model, _, size = case.partition(":")
        found = measure(model, size, pythons, repeats, work.resolve())
        common.print_figures(found)
        if record:
            figures.record("exports", found, record)


if __name__ == "__main__":
    main()
