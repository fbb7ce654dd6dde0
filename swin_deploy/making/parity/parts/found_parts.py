"""Giving each part that was found in a trace its inputs from the bundle's graph, and checking the nodes between them.

The parts come from a fresh trace of the model, which names its tensors as the export's did.
"""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np
import torch

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.exporters.graph_file import GraphFile
from swin_deploy.exporters.probes import probe_name
from swin_deploy.making.model.model import Frame
from swin_deploy.making.parity.parts.probing import in_groups
from swin_deploy.making.parity.parts.scores import Score, Scorer, output_limit
from swin_deploy.making.parts.from_graph.recording import Recorder
from swin_deploy.support.arrays import Arrays
from swin_deploy.support.spool import SpooledArrays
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
        self._recorders: dict[tuple[str, ...], Recorder] = {}

    def fits(self, shipped: set[str]) -> bool:
        """Whether a graph with these tensors came from the same trace. Another version of PyTorch may give another."""
        wanted = {part.name for part in self._manifest.found_parts}
        found = self._frame.parts if self._manifest.fused else self._inputs
        return wanted == found.keys() and shipped.issuperset(self.names)

    @torch.no_grad()
    def scores(self, scorer: Scorer, feeds: Arrays, tensors: SpooledArrays) -> list[Score]:
        """`tensors` are the graph's outputs and probes for the inputs `feeds`."""
        scores = []
        for name, names in self._inputs.items():
            inputs = {role: torch.from_numpy(tensors[probe_name(value)]) for role, value in names.items()}
            actual = torch.from_numpy(tensors[probe_name(self._planned[name])])
            scores.append(scorer.score(self._frame.parts[name], inputs, self._planned[name], actual))
        # Float32 is checked against the module itself, and FP16 rounds every node.
        if self._manifest.recipe.exact or self._manifest.half:
            return scores
        return scores + self._scores_between(feeds, tensors)

    def _scores_between(self, feeds: Arrays, tensors: SpooledArrays) -> list[Score]:
        """The traced nodes, given the results of all the parts. Those cannot hide a fault in them."""
        shown = {name: probe_name(name) for name in self.names[len(self._results) :]}
        shown |= {name: name for name in self._manifest.signature.outputs}
        limit = output_limit(self._manifest.recipe)
        scores = []
        for names in in_groups(shown, lambda name: 4 * math.prod(tensors.shapes[shown[name]])):
            recorder = self._recorder(tuple(names))
            results = {name: tensors[probe_name(self._results[name])] for name in recorder.inputs - feeds.keys()}
            for name, wanted in zip(names, recorder.run(feeds | results), strict=True):
                pair = (np.asarray(side, np.float32)[None] for side in (wanted, tensors[shown[name]]))
                scores.append(Score(name, "output", "all", sqnr(*comparable(*pair)), limit))
        return scores

    def _recorder(self, names: tuple[str, ...]) -> Recorder:
        if names not in self._recorders:
            self._recorders[names] = Recorder(self._file, names)
        return self._recorders[names]

    @cached_property
    def _file(self) -> GraphFile:
        return GraphFile(self._frame.model)
