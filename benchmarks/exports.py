"""What an INT8 export costs in time and memory, alone or by turns with another release."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import click
import torch

from benchmarks import common, figures
from benchmarks.figures import Figure
from benchmarks.repeat import Spread
from benchmarks.whole_models import MODELS

OURS = "swin-deploy INT8"
_SCRIPT = Path(__file__).with_name("export_once.py")


def _job(model: str, size: str, work: Path) -> tuple[object, dict[str, Any]]:
    options: dict[str, Any] = {"size": size, "precision": "int8"}
    if model not in MODELS:
        return common.source_of(model, work), options
    described = MODELS[model]
    torch.manual_seed(0)
    options |= {"outputs": "model", "example_inputs": described.inputs or None, **described.options}
    return described.build().eval(), options


def _cost(python: str, job: Path) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [python, "-P", str(_SCRIPT), str(job), str(Path(folder, "bundle"))]
        output = subprocess.check_output(command, text=True, cwd=folder)
    return [float(word) for word in output.splitlines()[-1].split()]


def measure(model: str, size: str, pythons: dict[str, str], repeats: int, work: Path) -> list[Figure]:
    """Each export has a fresh process. `pythons` has the interpreter in which each contender is installed."""
    with tempfile.TemporaryDirectory() as folder:
        job = Path(folder, "job.pt")
        torch.save(_job(model, size, work), job)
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
