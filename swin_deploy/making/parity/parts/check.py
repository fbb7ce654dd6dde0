"""The check of the parts: each of them, on each CPU route, against the same part in PyTorch.

PyTorch is given the graph's own inputs to the part, so no error of an earlier part counts against it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import onnx
import torch
from torch import Tensor

from swin_deploy.bundle.parity_report import StageResult
from swin_deploy.bundle.precision_plan import PlannedPart, layer_plan
from swin_deploy.bundle.recipes import Recipe
from swin_deploy.bundle.signature import Batch, Signature
from swin_deploy.bundle.sizes import size_text
from swin_deploy.bundle.store import MODEL, Bundle
from swin_deploy.calibration.rounding import BundleRounding
from swin_deploy.calibration.scales import LayerScales
from swin_deploy.exporters.probes import probe_name
from swin_deploy.images.feed import Feed, ImageBatch
from swin_deploy.kernels import DOMAIN
from swin_deploy.making.model.model import Model
from swin_deploy.making.parity.cut_feeds import in_place_of
from swin_deploy.making.parity.parts.found_parts import FoundParts
from swin_deploy.making.parity.parts.probing import run_probed
from swin_deploy.making.parity.parts.scores import Score, Scorer, block_stages, output_limit
from swin_deploy.making.parity.parts.stored_plan import plan_of
from swin_deploy.making.parity.synthetic import is_unsuited
from swin_deploy.making.parts.from_module.submodule import Submodule
from swin_deploy.serving.runners.routes import Route
from swin_deploy.support.arrays import Array, Size
from swin_deploy.support.spool import SpooledArrays
from swin_deploy.support.sqnr import comparable, decibels, energies

_USUAL_SIZE_TRIALS = 16
_NO_SCALES = "this bundle does not store its scales; export it again"


def check_parts(
    bundle: Bundle, model: Model, scales: dict[str, LayerScales] | None, real: Feed | None = None
) -> list[StageResult]:
    """`scales` are those of the calibrated layers, or None if the bundle stores none.

    If the synthetic image fails, `real` ones decide. As their borders may be blank, they can clear a part only if
    the model has no finite result for synthetic images, or magnifies their rounding.
    """
    if not (real and real.root):
        return _check_parts(bundle, model, scales, None)
    signature = bundle.manifest.signature
    synthetic = Feed.of(None, signature.at(signature.smallest_size), real.preprocessing).spread(2)
    try:
        stages = _check_parts(bundle, model, scales, None)
    except Exception:  # The model's own code runs here, and may raise anything.
        if not is_unsuited(model.reference, synthetic):
            raise
        return _check_parts(bundle, model, scales, real)
    if any(stage.status == "failed" for stage in stages):
        parts = {part.name for part in bundle.manifest.plan or model.submodules}
        if all(parts.isdisjoint(stage.faulty) for stage in stages) or is_unsuited(model.reference, synthetic):
            return _check_parts(bundle, model, scales, real)
    return stages


def _check_parts(
    bundle: Bundle, model: Model, scales: dict[str, LayerScales] | None, real: Feed | None
) -> list[StageResult]:
    recipe = bundle.manifest.recipe
    obstacle = None
    if recipe.calibrated and scales is None:
        obstacle = _NO_SCALES
    elif not (model.submodules or bundle.manifest.plan):
        obstacle = "no block was replaced, so all the nodes are traced"
    if obstacle:
        return block_stages(recipe, obstacle, lambda routes: {})
    graph = onnx.load(bundle.path / MODEL)
    found = FoundParts(bundle.manifest, model.surroundings.frame) if bundle.manifest.found_parts else None
    reason = None
    if found and not found.fits(_tensor_names(graph)):
        reason = "the model's trace is not the one of the export, as with another version of PyTorch"
    elif scales is not None and any(part.name not in scales for part in bundle.manifest.found_parts):
        reason = _NO_SCALES
    unchecked = []
    if reason:
        found = None
        unchecked.append(StageResult("The parts outside the Swin", "not run", reason, check="blocks"))
    return [*block_stages(recipe, None, partial(_score, bundle, graph, model, found, scales or {}, real)), *unchecked]


def _tensor_names(model: onnx.ModelProto) -> set[str]:
    graph = model.graph
    computed = {name for node in graph.node for name in node.output}
    return computed | {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}


def block_sizes(signature: Signature) -> list[Size]:
    """The corners of a range that are larger than OPT cost most, and are left to the check of the outputs."""
    corners = signature.sizes.corners if signature.sizes else ()
    large = [size for size in corners if math.prod(size) > math.prod(signature.size)]
    return [size for size in signature.trials or [signature.size] if size not in large]


def _score(
    bundle: Bundle,
    graph: onnx.ModelProto,
    model: Model,
    found: FoundParts | None,
    scales: dict[str, LayerScales],
    real: Feed | None,
    routes: Sequence[Route],
) -> dict[Route, list[Score]]:
    manifest = bundle.manifest
    plan = {part.name: part for part in plan_of(manifest, model, graph, scales)}
    if unmatched := plan.keys() - {part.name for part in model.submodules}:
        wrong = [
            Score(name, "", "the whole map, as your module computes something else", -200, 0) for name in unmatched
        ]
        return dict.fromkeys(routes, wrong)
    fused = {node.output[0] for node in graph.graph.node if node.domain == DOMAIN}
    names = [name for part in plan.values() for name in (part.input, *part.results) if name]
    if found:
        names += found.names
    rounding = BundleRounding(layer_plan([*plan.values(), *manifest.found_parts]), manifest.recipe.half, scales)

    # The image is synthetic even where there are real ones, since a blank border would hide a dropped mask.
    # It comes last in its batch, which is where a wrong stride between images would show.
    rows = max(min(manifest.signature.batch.max, 2), manifest.signature.least_rows)
    signature = replace(manifest.signature, batch=Batch(rows, rows, rows))
    # Rounding adds up in a deep trace, so its outputs are then no check of its nodes.
    rounds_the_rest = manifest.recipe.half or any(part.arithmetic != "fp32" for part in manifest.found_parts)
    batches = {}
    feeds = []
    for size in block_sizes(signature):
        feed = Feed.of(None, signature.at(size), manifest.preprocessing)
        batches[size] = next((in_place_of(feed, real) if real else feed).batches("Blocks"))
        pixel_values = signature.filled(batches[size].graph_input)
        feeds.append(signature.feeds(pixel_values, signature.repeated(model.examples, len(pixel_values))))
    scores: dict[Route, list[Score]] = {}
    for route in routes:
        recorded, kernels = run_probed(bundle.taking(signature), graph, route, names, feeds)
        if route.fused and not kernels:
            continue
        scorer = Scorer(manifest.recipe, rounding, fused, kernels)
        for (size, images), inputs, tensors in zip(batches.items(), feeds, recorded, strict=True):
            own = _Follower(model, plan, manifest.recipe, tensors, rounds_the_rest).scores(images, scorer)
            if found:
                own += found.scores(scorer, inputs, tensors)
            at = f" at {size_text(size)}" if signature.sizes else ""
            scores.setdefault(route, []).extend(replace(score, place=score.place + at) for score in own)
        del recorded, tensors  # The next route needs their room on the disk.
    return scores


def graph_input(planned: PlannedPart, submodule: Submodule, tensors: Mapping[str, Array], eager: Tensor) -> Tensor:
    """The map that a graph gave a submodule. Where the graph does not name that, it equals PyTorch's `eager`."""
    if not planned.input:
        return eager
    x = torch.from_numpy(tensors[probe_name(planned.input)])
    return x.permute(0, 2, 3, 1) if submodule.graph_input == "planes" else x.reshape(eager.shape)


class _Follower:
    """Runs the model in PyTorch, and hands on the graph's result in place of each submodule's."""

    def __init__(
        self, model: Model, plan: dict[str, PlannedPart], recipe: Recipe, tensors: SpooledArrays, rounds_the_rest: bool
    ) -> None:
        self._model = model
        self._plan = plan
        self._recipe = recipe
        self._tensors = tensors
        self._checks_outputs = not (model.surroundings.traced and rounds_the_rest)

    @torch.no_grad()
    def scores(self, images: ImageBatch, scorer: Scorer) -> list[Score]:
        scores = []

        def compute(submodule: Submodule, x: Tensor) -> Tensor:
            planned = self._plan[submodule.name]
            x = graph_input(planned, submodule, self._tensors, x)
            grid = submodule.grid_after(x.shape[1:3])
            for part, name in zip(submodule.parts, planned.results, strict=True):
                given = x[-1:]
                x = torch.from_numpy(self._tensors[probe_name(name)]).reshape(len(x), *grid, -1)
                scores.append(scorer.score(part, {"x": given}, name, x[-1:]))
            return x

        if not (self._plan or self._checks_outputs):
            return []
        image = torch.from_numpy(self._model.signature.with_least_rows(images.eager_input))
        if not self._checks_outputs:
            self._model.surroundings.run_submodules(image, compute)
            return scores
        outputs = self._model.surroundings.run(image, compute)
        return scores + self._output_scores(image, outputs)

    def _output_scores(self, image: Tensor, outputs: dict[str, Tensor]) -> list[Score]:
        """The nodes around the parts, given the parts' results. The parts' rounding cannot hide a fault in them."""
        limit = output_limit(self._recipe)
        scores = []
        for name, output in outputs.items():
            if self._model.signature.port(name).after_choice:
                continue
            pair = comparable(output.numpy()[None], self._tensors[name][None])
            signal, error = energies(*pair)[0]
            if decibels(signal, error) < limit and output.numel() <= 4 * len(image):
                signal = max(signal, self._usual_energy(image, name))
            scores.append(Score(name, "output", "all", decibels(signal, error), limit))
        return scores

    def _usual_energy(self, image: Tensor, name: str) -> float:
        """An output of a few values may be near zero by chance, so take its size when the parts give random tokens."""
        generator = torch.Generator().manual_seed(0)

        def anything(submodule: Submodule, x: Tensor) -> Tensor:
            token = torch.randn(len(x), 1, 1, submodule.widths[1], generator=generator)
            return token.expand(-1, *submodule.grid_after(x.shape[1:3]), -1)

        trials = (self._model.surroundings.run(image, anything)[name] for _ in range(_USUAL_SIZE_TRIALS))
        return sum(float(output.double().square().sum()) for output in trials) / _USUAL_SIZE_TRIALS
