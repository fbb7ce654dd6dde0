"""The block check of the parts that were found in a traced graph, and of the nodes that stayed between them.

As for a block, PyTorch is given the graph's own inputs to the part. Its weights come from a fresh trace of the model.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.calibration.rounding import activation_steps, to_half
from swin_deploy.exporters.packing import integer_weights
from swin_deploy.exporters.probes import probe_name
from swin_deploy.making.model.placeholders import placeholders
from swin_deploy.making.parity.parts.window_scores import Score, output_limit, score_step
from swin_deploy.making.parts.base import Step
from swin_deploy.making.parts.from_graph import Fusion
from swin_deploy.making.parts.from_graph.base import Rounding, TracedPart
from swin_deploy.making.parts.from_graph.editor import placeholders_of
from swin_deploy.making.parts.from_graph.recording import Recorder
from swin_deploy.making.swin.rules import WindowRules
from swin_deploy.making.swin.weights import Linear
from swin_deploy.making.swin.windows import Windows
from swin_deploy.support.arrays import Arrays
from swin_deploy.support.sqnr import comparable, sqnr

_SQUARE = WindowRules((7, 7))


class _InBytes(Rounding):
    def __init__(self, kernels: str | None) -> None:
        self._steps = activation_steps(kernels)

    def weight(self, layer: Linear) -> Tensor:
        integers, scale = integer_weights(layer.weight)
        outputs, inputs = layer.weight.shape
        return torch.from_numpy((integers * scale[:, None])[:outputs, :inputs].astype(np.float32))

    def factor(self, x: Tensor, by_token: bool) -> Tensor:
        axes = (-1,) if by_token else tuple(range(1, x.ndim))
        spread = x.amax(axes, keepdim=True).clamp(min=0) - x.amin(axes, keepdim=True).clamp(max=0)
        step = (spread / self._steps).clamp(min=1e-20)
        return (x / step).round_().mul_(step)


class _InHalves(Rounding):
    def weight(self, layer: Linear) -> Tensor:
        return to_half(torch.from_numpy(layer.weight))

    def factor(self, x: Tensor, by_token: bool) -> Tensor:
        return to_half(x)


class FusionCheck:
    """`names` are the tensors of the bundle's graph that `scores` must be shown."""

    def __init__(self, manifest: Manifest, fusion: Fusion) -> None:
        self._manifest = manifest
        self._fusion = fusion
        self._planned = {part.name: part for part in manifest.traced_parts}
        graph = fusion.model.graph
        # Each part's result, by its name in the fresh trace, has this name in the bundle.
        self._results = {str(node.outputs[0].name): f"{name}/output" for name, node, _ in placeholders_of(graph)}
        last_results = {part.name: part.results[-1] for part in manifest.plan or ()}
        for name, node in placeholders(graph).items():
            self._results[str(node.outputs[0].name)] = last_results.get(name, name)
        self._inputs = {
            name: {role: self._results.get(str(value.name), str(value.name)) for role, value in inputs.items()}
            for name, _, inputs in placeholders_of(graph)
        }
        read = (name for inputs in self._inputs.values() for name in inputs.values())
        self.names = list(dict.fromkeys([*self._results.values(), *read]))

    def fits(self, shipped: set[str]) -> bool:
        """Whether a graph with these tensors came from the same trace. Another version of PyTorch may give another."""
        return self._planned.keys() == self._fusion.parts.keys() and shipped.issuperset(self.names)

    @torch.no_grad()
    def scores(self, feeds: Arrays, tensors: Arrays, kept: Collection[str], kernels: str | None) -> list[Score]:
        """`tensors` are the graph's outputs and probes for the inputs `feeds`.

        They can take gigabytes. So the small parts go first, and each probe that is not `kept` is removed once used.
        """
        # Float32 is checked against the module itself, and FP16 rounds every node.
        checks_between = bool(self._manifest.recipe.int8)
        used = {name: [f"{name}/output", *inputs.values()] for name, inputs in self._inputs.items()}
        uses_left = Counter(itertools.chain(kept, *used.values()))
        if checks_between:
            uses_left.update([*self._between, *self._read_between.values()])
        of_part = {}
        for name in sorted(used, key=lambda name: tensors[probe_name(f"{name}/output")].size):
            of_part[name] = self._score(self._fusion.parts[name], tensors, kernels)
            for tensor in used[name]:
                uses_left[tensor] -= 1
                if not uses_left[tensor]:
                    del tensors[probe_name(tensor)]
        scores = [of_part[name] for name in self._fusion.parts]
        return scores + self._scores_between(feeds, tensors) if checks_between else scores

    def _score(self, part: TracedPart, tensors: Arrays, kernels: str | None) -> Score:
        inputs = {role: torch.from_numpy(tensors[probe_name(name)]) for role, name in self._inputs[part.name].items()}
        wanted = part.compute(inputs, Rounding())
        actual = torch.from_numpy(tensors[probe_name(f"{part.name}/output")])
        if actual.shape != wanted.shape:
            return Score(part.name, "", "its shape", -200, 0)
        rounding = {"int8": _InBytes(kernels), "fp16": _InHalves()}.get(self._planned[part.name].arithmetic)
        rounded = part.compute(inputs, rounding) if rounding else wanted
        # What the part makes of its residual alone is no proof of its own work.
        given = torch.zeros(()).expand_as(wanted)
        if "residual" in inputs and not getattr(part, "norm_after", False):
            given = inputs["residual"]
        # A mask's infinities must be in the same places, and then count for nothing.
        masked = (wanted == actual) & wanted.isinf() | wanted.isnan() & actual.isnan()
        maps = [
            _as_map(each.masked_fill(masked, 0) if masked.any() else each) for each in (given, wanted, rounded, actual)
        ]
        windows = Windows.of((maps[0].shape[1], maps[0].shape[2]), _SQUARE)
        return score_step(part.name, Step("", residual=True), windows, self._manifest.recipe, *maps)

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
        return Recorder(self._fusion.model, self._between)


def _as_map(x: Tensor) -> Tensor:
    """One map of [1, rows, columns, channels] with all of a tensor's values. A batch's maps lie one below another."""
    columns = x.shape[-2] if x.ndim in (4, 5) else 1
    return x.reshape(1, -1, columns, x.shape[-1])
