"""`verify --layers`: where an error starts, and which blocks cost most."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx
import torch
from torch import Tensor

from swin_deploy.bundle.parity_report import BlockResult
from swin_deploy.bundle.precision_plan import PlannedPart
from swin_deploy.bundle.signature import Batch
from swin_deploy.bundle.store import MODEL, Bundle
from swin_deploy.exporters.probes import probe_name, probed
from swin_deploy.images.feed import Feed
from swin_deploy.making.model.model import Model
from swin_deploy.making.parity.compare import run_batch
from swin_deploy.making.parity.parts.check import graph_input
from swin_deploy.making.parity.parts.stored_plan import plan_of
from swin_deploy.making.parts.from_module.submodule import Submodule
from swin_deploy.serving.runners.routes import STANDARD, choose_route
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.support.sqnr import comparable, decibels, energies

# Each image costs about one eager run for every two blocks.
MOST_IMAGES = 4


def compare_parts(
    bundle: Bundle, model: Model, feed: Feed, limit: float, kernels: bool
) -> tuple[list[BlockResult], str]:
    """Compare each submodule, and the outputs, with plain PyTorch. Also returns what the graph ran on.

    One diverges if what it adds is below `limit`, given the same input. Its cost is how far the outputs move when
    PyTorch takes over after it instead of before it.
    """
    signature = bundle.manifest.signature
    graph = onnx.load(bundle.path / MODEL)
    plan = {part.name: part for part in plan_of(bundle.manifest, model, graph, ())}
    names = [name for part in plan.values() for name in (part.input, part.results[-1]) if name]
    with_probes = probed(graph, names, any_batch=not signature.holds_batch)
    rows = signature.least_rows
    smallest = bundle.taking(replace(signature, batch=Batch(rows, rows, rows)))
    totals = _Totals(model, plan)
    route = choose_route(bundle.manifest.recipe, STANDARD.provider, kernels)
    with route.open_for_check(smallest, with_probes) as runner, torch.no_grad():
        for image in feed.spread(MOST_IMAGES).singles("Blocks"):
            totals.add(torch.from_numpy(signature.with_least_rows(image.eager_input)), run_batch(runner, image))

    costs = np.nan_to_num(totals.costs, nan=0, posinf=0)
    shares = 100 * costs / (costs.sum() or 1)
    results = []
    for index, name in enumerate([*(submodule.name for submodule in model.submodules), "outputs"]):
        own = decibels(*totals.own[index])
        results.append(BlockResult(name, decibels(*totals.drift[index]), own, float(shares[index]), own < limit))
    return results, runner.path


class _Totals:
    """For each submodule, then the outputs: the energies of signal and error, so far and its own, and its cost."""

    def __init__(self, model: Model, plan: dict[str, PlannedPart]) -> None:
        self._model = model
        self._plan = plan
        self.drift = np.zeros((len(model.submodules) + 1, 2))
        self.own = np.zeros((len(model.submodules) + 1, 2))
        self.costs = np.zeros(len(model.submodules) + 1)

    def add(self, image: Tensor, tensors: Arrays) -> None:
        """One image, with all that the graph computed for it."""
        submodules = self._model.submodules

        def graph_result(submodule: Submodule, x: Tensor) -> Tensor:
            result = torch.from_numpy(tensors[probe_name(self._plan[submodule.name].results[-1])])
            return result.reshape(len(x), *submodule.grid_after(x.shape[1:3]), -1)

        def exactly(submodule: Submodule, x: Tensor) -> Tensor:
            y = submodule.compute(x)
            self.drift[submodules.index(submodule)] += _energies(y.numpy(), graph_result(submodule, x).numpy())
            return y

        def outputs_after(last: int) -> Arrays:
            def compute(submodule: Submodule, x: Tensor) -> Tensor:
                index = submodules.index(submodule)
                if index > last:
                    return submodule.compute(x)
                if index == last:
                    given = graph_input(self._plan[submodule.name], submodule, tensors, x)
                    updates = [
                        submodule.update(given, y) for y in (submodule.compute(given), graph_result(submodule, x))
                    ]
                    self.own[index] += _energies(updates[0].numpy(), updates[1].numpy())
                return graph_result(submodule, x)

            return self._measured(self._model.surroundings.run(image, compute))

        reference = self._measured(self._model.surroundings.run(image, exactly))
        previous = reference
        for index in range(len(submodules)):
            outputs = outputs_after(index)
            self.costs[index] += _distance(reference, previous, outputs)
            previous = outputs
        self.costs[-1] += _distance(reference, previous, tensors)
        for name in reference:
            if not self._model.signature.port(name).after_choice:
                self.drift[-1] += _energies(reference[name], tensors[name])
                self.own[-1] += _energies(previous[name], tensors[name])

    def _measured(self, outputs: dict[str, Tensor]) -> Arrays:
        """The float outputs. Those that follow a selection jump where a tie tips, and count only if all do."""
        floats = {name: output.numpy() for name, output in outputs.items() if output.is_floating_point()}
        return {name: y for name, y in floats.items() if not self._model.signature.port(name).after_choice} or floats


def _energies(reference: Array, output: Array) -> Array:
    return energies(*comparable(reference[None], output[None]))[0]


def _distance(reference: Arrays, first: Arrays, second: Arrays) -> float:
    """The squared distance between two results, with each output weighed by the reference's energy."""
    terms = (_energies(first[name], second[name])[1] / (_energies(y, y)[0] or 1) for name, y in reference.items())
    return float(np.nansum(list(terms)))
