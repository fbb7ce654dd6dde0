"""Giving each part that was found in a trace its inputs from the bundle's graph, and checking the nodes between them.

The parts come from a fresh trace of the model, which names its tensors as the export's did.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection
from functools import cached_property

import numpy as np
import torch

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.exporters.probes import probe_name
from swin_deploy.making.model.model import Frame
from swin_deploy.making.parity.parts.scores import Score, Scorer, output_limit
from swin_deploy.making.parts.from_graph.recording import Recorder
from swin_deploy.support.arrays import Arrays
from swin_deploy.support.sqnr import comparable, sqnr


class FoundParts:
    """`names` are the tensors of the bundle's graph that `scores` must be shown."""

    def __init__(self, manifest: Manifest, frame: Frame) -> None:
        self._manifest = manifest
        self._frame = frame
        planned = {part.name: part.results[-1] for part in manifest.plan or ()}
        # Each planned result, by its name in the fresh trace, has this name in the bundle.
        self._results = {frame.result(name): planned[name] for name in frame.nodes if name in planned}
        self._inputs = {
            name: {role: self._results.get(value, value) for role, value in frame.inputs(name).items()}
            for name in frame.parts
            if name in planned
        }
        read = (name for inputs in self._inputs.values() for name in inputs.values())
        self.names = list(dict.fromkeys([*self._results.values(), *read]))
        self._planned = planned

    def fits(self, shipped: set[str]) -> bool:
        """Whether a graph with these tensors came from the same trace. Another version of PyTorch may give another."""
        wanted = {part.name for part in self._manifest.found_parts}
        found = self._frame.parts if self._manifest.fused else self._inputs
        return wanted == found.keys() and shipped.issuperset(self.names)

    @torch.no_grad()
    def scores(self, scorer: Scorer, feeds: Arrays, tensors: Arrays, kept: Collection[str]) -> list[Score]:
        """`tensors` are the graph's outputs and probes for the inputs `feeds`.

        They can take gigabytes. So the small parts go first, and each probe that is not `kept` is removed once used.
        """
        # Float32 is checked against the module itself, and FP16 rounds every node.
        checks_between = not (self._manifest.recipe.exact or self._manifest.half)
        used = {name: [self._planned[name], *inputs.values()] for name, inputs in self._inputs.items()}
        uses_left = Counter(itertools.chain(kept, *used.values()))
        if checks_between:
            uses_left.update([*self._between, *self._read_between.values()])
        of_part = {}
        for name in sorted(used, key=lambda name: tensors[probe_name(self._planned[name])].size):
            inputs = {role: torch.from_numpy(tensors[probe_name(value)]) for role, value in self._inputs[name].items()}
            actual = torch.from_numpy(tensors[probe_name(self._planned[name])])
            of_part[name] = scorer.score(self._frame.parts[name], inputs, self._planned[name], actual)
            for tensor in used[name]:
                uses_left[tensor] -= 1
                if not uses_left[tensor]:
                    del tensors[probe_name(tensor)]
        scores = [of_part[name] for name in self._inputs]
        return scores + self._scores_between(feeds, tensors) if checks_between else scores

    def _scores_between(self, feeds: Arrays, tensors: Arrays) -> list[Score]:
        """The traced nodes, given the results of all the parts. Those cannot hide a fault in them."""
        results = {name: tensors[probe_name(shipped)] for name, shipped in self._read_between.items()}
        limit = output_limit(self._manifest.recipe)
        scores = []
        for name, wanted in zip(self._between, self._recorder.run(feeds | results), strict=True):
            actual = tensors[name if name in self._manifest.signature.outputs else probe_name(name)]
            level = sqnr(*comparable(np.asarray(wanted, np.float32)[None], np.asarray(actual, np.float32)[None]))
            scores.append(Score(name, "output", "all", level, limit))
        return scores

    @cached_property
    def _between(self) -> list[str]:
        return [*self.names[len(self._results) :], *self._manifest.signature.outputs]

    @cached_property
    def _read_between(self) -> dict[str, str]:
        """Those of `_results` that the traced nodes read."""
        return {name: shipped for name, shipped in self._results.items() if name in self._recorder.inputs}

    @cached_property
    def _recorder(self) -> Recorder:
        return Recorder(self._frame.model, self._between)
