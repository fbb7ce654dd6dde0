"""Repeating a measurement in fresh processes.

Memory layout and thread placement are fixed when a process starts, so more rounds in one process cannot show how much
a result varies between runs.
"""

from __future__ import annotations

import multiprocessing
import statistics
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import click

T = TypeVar("T")

repeats_option = click.option(
    "--repeats", type=click.IntRange(min=1), default=5, show_default=True, help="How many fresh processes to time in."
)


@dataclass(frozen=True)
class Spread:
    """The median and the range of repeated measurements. `f"{spread:.2f}"` gives `1.44 (1.41 to 1.78)`."""

    median: float
    lowest: float
    highest: float

    @classmethod
    def of(cls, values: Iterable[float]) -> Spread:
        ordered = sorted(values)
        return cls(statistics.median(ordered), ordered[0], ordered[-1])

    def __format__(self, spec: str) -> str:
        return f"{self.median:{spec}} ({self.lowest:{spec}} to {self.highest:{spec}})"


def in_fresh_process(call: Callable[[], T]) -> T:
    """Return what `call` returns in a new interpreter, or raise what it raises. Both must be picklable."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(call).result()


def repeat(call: Callable[[], T], repeats: int) -> list[T]:
    """The results of `call` in that many fresh processes, one after another."""
    results = []
    for index in range(repeats):
        click.echo(f"Process {index + 1} of {repeats}", err=True)
        results.append(in_fresh_process(call))
    return results
