"""The gate's stage of blocks for a whole model: each replaced part against the eager one, on the graph's own input."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import onnx
import torch
from torch import nn

from swin_deploy.bundle.store import MODEL, Bundle
from swin_deploy.calibration.scales import LayerScales
from swin_deploy.cuts.cut import Cut, PlainCut, first_tensor, grid_of
from swin_deploy.eager.network import inputs_for, intercepted, run
from swin_deploy.errors import InputError
from swin_deploy.images.feed import Feed
from swin_deploy.kernels import DOMAIN
from swin_deploy.parity.probes import with_outputs
from swin_deploy.parity.rounding import Rounding
from swin_deploy.parity.scoring import Score, block_stages, score_step
from swin_deploy.parity.windows import block_sizes
from swin_deploy.runners.onnxruntime import OnnxRuntimeRunner
from swin_deploy.values.network import Network, Part
from swin_deploy.values.recipes import Route
from swin_deploy.values.results import StageResult
from swin_deploy.values.signature import Signature
from swin_deploy.values.sizes import size_text
from swin_deploy.values.spec import Array, Arrays, Size


def check_parts(
    bundle: Bundle, network: Network, cuts: dict[str, Cut], scales: dict[str, LayerScales] | None
) -> list[StageResult]:
    assert bundle.manifest.whole
    if not (parts := [part for part in bundle.manifest.whole.parts if part.values]):
        return []
    if missing := [part.name for part in parts if part.name not in cuts]:
        raise InputError(f"In this model, {missing[0]} is not the part that the bundle replaced. Export it again.")
    score = partial(_score, bundle, network, [(part, cuts[part.name]) for part in parts], scales or {})
    return block_stages(bundle.manifest.recipe, scales is not None, score)


def _score(
    bundle: Bundle,
    network: Network,
    parts: list[tuple[Part, Cut]],
    scales: dict[str, LayerScales],
    routes: Sequence[Route],
) -> dict[Route, list[Score]]:
    manifest, signature = bundle.manifest, bundle.manifest.signature
    model = onnx.load(bundle.path / MODEL)
    fused = {node.output[0]: node.op_type for node in model.graph.node if node.domain == DOMAIN}
    probed = with_outputs(model, [name for part, _ in parts for name in part.values], free=False)
    scores: dict[Route, list[Score]] = {}
    for route in routes:
        with OnnxRuntimeRunner(bundle, model=probed, kernels=route == "kernels", spin=False) as runner:
            for size in block_sizes(signature) if route == "graph" or runner.kernels else ():
                # The last image of a batch is where a wrong stride between images would show.
                images = next(Feed.of(None, signature.at(size), manifest.preprocessing).batches("Blocks", [2]))
                x = signature.filled(images.graph_input)
                tensors = runner.run(x, **signature.repeated(runner.examples, len(x)))
                grids = _grids(network, signature, images.eager_input[:1], parts) if signature.sizes else {}
                for part, cut in parts:
                    rounding = Rounding(cut.weights, cut.spec, manifest.recipe, scales)
                    kernels = [(runner.kernels, fused[n]) if n in fused else (None, "") for n in part.values[1:]]
                    for score in _steps(part, cut, grids.get(part.name, cut.grid), tensors, rounding, kernels):
                        at = f" at {size_text(size)}" if signature.sizes else ""
                        scores.setdefault(route, []).append(replace(score, place=score.place + at))
    return scores


@torch.inference_mode()
def _steps(
    part: Part, cut: Cut, grid: Size, tensors: Arrays, rounding: Rounding, kernels: list[tuple[str | None, str]]
) -> Iterator[Score]:
    exact, rounded = PlainCut(cut), PlainCut(cut)
    rounding.prepare(rounded)
    given, *results = (torch.from_numpy(tensors[f"probe/{name}"][-1:]) for name in part.values)
    given = given.permute(0, 2, 3, 1) if cut.kind == "stem" else given.reshape(1, *grid, -1)
    windows = cut.windows(grid) if cut.kind == "block" else replace(cut.windows(cut.grid_after(grid)), window=(7, 7))
    for (half, step), (_, rounded_step), result, own in zip(
        exact.halves(), rounded.halves(), results, kernels, strict=True
    ):
        wanted = step(given)
        if linear := rounding.linear(*own):
            rounded.linear = linear
        maps = (given, wanted, rounded_step(given) if linear else wanted, given := result.reshape(wanted.shape))
        yield score_step(part.name, half, windows, rounding.recipe, *maps)


def _grids(network: Network, signature: Signature, image: Array, parts: list[tuple[Part, Cut]]) -> dict[str, Size]:
    """The grid that the model gives each part for this image."""
    cuts, grids = {part.name: cut for part, cut in parts}, {}

    def note(name: str, module: nn.Module, own: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if name in cuts and (x := first_tensor(args, kwargs)) is not None:
            grids[name] = grid_of(x, cuts[name].takes, module, [*args, *kwargs.values()])
        return own(*args, **kwargs)

    module = intercepted(network.module, {cut.path for cut in cuts.values()}, note)
    run(network, module, inputs_for(network, signature, image))
    return grids
