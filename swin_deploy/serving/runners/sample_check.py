"""Comparing a runner with its bundle's stored samples, with nothing but what a server has."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from swin_deploy.bundle.store import Bundle
from swin_deploy.images.feed import Feed
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.runners.samples import read_samples, read_selected, sample_batches, stored_values
from swin_deploy.serving.runners.shortfalls import judged_variations, shortfalls, sorted_values_tell, without_worst
from swin_deploy.serving.runners.tally import Tally
from swin_deploy.support.arrays import Arrays


@dataclass(frozen=True)
class SampleCheck:
    """The SQNR of a runner's worst output on the stored samples, and what misses its limit.

    `unchecked` are the outputs that the samples neither confirm nor refute.
    """

    sqnr: float
    problems: list[str]
    unchecked: list[str]


def check_samples(bundle: Bundle, runner: Runner) -> SampleCheck:
    """Run the samples twice. The second time, each follows another image of its shape, as a CUDA graph needs."""
    feed, stored = read_samples(bundle)
    checks = []
    for shape_repeats in (False, True):
        comparison = _Comparison(bundle, stored)
        for names, outputs in _run(runner, feed, shape_repeats):
            comparison.add(names, outputs)
        checks.append(comparison.result())
    first, second = checks
    unchecked = [name for name in stored if name in first.unchecked + second.unchecked]
    return SampleCheck(min(first.sqnr, second.sqnr), first.problems + second.problems, unchecked)


def _run(runner: Runner, feed: Feed, shape_repeats: bool) -> Iterator[tuple[list[str], Arrays]]:
    for batch in sample_batches(feed):
        if shape_repeats:
            runner.run_some(np.flip(batch.graph_input, axis=2))
        yield batch.names, feed.signature.by_image(runner.run_some(batch.graph_input), len(batch.names))


class _Comparison:
    """One pass over the samples.

    Rounding may reorder what follows a selection, so that is compared by its sorted values. Integers and short outputs
    say little when sorted. They are compared in place, where a difference may be only a tipped tie.
    """

    def __init__(self, bundle: Bundle, stored: Arrays) -> None:
        self._manifest = bundle.manifest
        signature = bundle.manifest.signature
        selected = {name: values for name, values in stored.items() if signature.port(name).after_choice}
        recorded = read_selected(bundle, None)
        self._stored = stored
        self._plain = [name for name in stored if name not in selected]
        self._sorted = [name for name, values in selected.items() if sorted_values_tell(signature.port(name), values)]
        self._in_place = {
            name: values for name, values in (recorded.outputs if recorded else {}).items() if name not in self._sorted
        }
        self._plain_tally = Tally()
        self._sorted_tally = Tally()
        self._in_place_tally = Tally()
        self._with_nan: set[str] = set()

    def add(self, names: list[str], outputs: Arrays) -> None:
        signature = self._manifest.signature
        done = len(self._plain_tally.images)
        rows = slice(done, done + len(names))
        values = {name: stored_values(signature, name, output) for name, output in outputs.items()}
        self._plain_tally.add_comparable(names, {name: self._stored[name][rows] for name in self._plain}, values)
        self._sorted_tally.add_comparable(names, {name: self._stored[name][rows] for name in self._sorted}, values)

        wanted = {name: array[rows] for name, array in self._in_place.items()}
        tipped = self._manifest.recipe.tolerance.tipped
        forgiven = {
            name: without_worst(array, stored_values(signature, name, outputs[name], in_place=True), tipped)
            for name, array in wanted.items()
        }
        self._in_place_tally.add_comparable(names, wanted, forgiven)
        for name, array in self._stored.items():
            if np.isnan(values[name]).any() and not np.isnan(array).any():
                self._with_nan.add(name)

    def result(self) -> SampleCheck:
        manifest = self._manifest
        limit = manifest.sample_min_sqnr
        variations = judged_variations(self._plain_tally, manifest.signature, manifest.scores)
        problems = shortfalls(self._plain_tally, limit, variations)
        problems += shortfalls(self._sorted_tally, manifest.sorted_limit(limit), {})
        problems += [f"{name} has NaN" for name in sorted(self._with_nan)]

        differing = [name for name, sqnr in self._in_place_tally.outputs.items() if sqnr < limit]
        agreeing = {*self._plain, *self._sorted, *self._in_place} - set(differing)
        checked = {name for name in agreeing if self._stored[name].any()}
        if not checked:  # Nothing else shows that the GPU works, so a tipped tie cannot be assumed.
            problems += [
                f"{name} differs. It follows a top-k, an argmax or a threshold, so near ties may be the cause: "
                "make the model return its scores too"
                for name in differing
            ]
        sqnr = min(self._plain_tally.sqnr, self._sorted_tally.sqnr)
        return SampleCheck(sqnr, problems, [name for name in self._stored if name not in checked])
