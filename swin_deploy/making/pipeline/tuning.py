"""Widening a whole model's INT8 plan until it keeps its limits, the task's own included.

Each trial is a real graph, judged as the gate judges it, but on other images and with room to spare. For CPUs a trial
is a graph of its own. For TensorRT, one graph has a switch for each layer.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from swin_deploy.bundle.store import Bundle
from swin_deploy.calibration.cache import Calibration
from swin_deploy.calibration.node_fit import fit_node_scales
from swin_deploy.calibration.qdq import QdqLinears, switch_name
from swin_deploy.calibration.search import cheap_layers, fewest
from swin_deploy.calibration.session import TrialSession
from swin_deploy.exporters.graph_file import GraphFile
from swin_deploy.images.feed import Feed
from swin_deploy.kernels import instruction_set
from swin_deploy.making.model.assembly import write_graph
from swin_deploy.making.model.model import Model
from swin_deploy.making.parity.compare import run_batch
from swin_deploy.making.parity.headroom import MARGIN_DB, Headroom
from swin_deploy.making.parity.routes import probed_runner
from swin_deploy.making.parts.writing import Style
from swin_deploy.making.pipeline.request import Request
from swin_deploy.serving.runners.routes import Route, cpu_routes
from swin_deploy.support.heap import return_freed_memory
from swin_deploy.support.progress import log, step, track

# Each trial runs the whole model, and a map has many values to measure on.
_MOST_IMAGES = 8
_MOST_SYNTHETIC_IMAGES = 2
# The shares of the trace's work that are tried in 16 bits, and then the shares of the Swin's parts.
_FOUND_SHARES = (0.1, 0.3, 0.6, 1.0)
_SWIN_SHARES = (0.25, 0.5, 0.75, 1.0)
# A figure that the Swin's own INT8 leaves with no room may still lose this much.
_SLACK_DB = 0.5


def wide_enough(
    model: Model,
    request: Request,
    images: Feed,
    wide: frozenset[str],
    trial: Callable[[frozenset[str]], tuple[Bundle, GraphFile]],
) -> frozenset[str]:
    """For CPUs: the layers in 16 bits of the narrowest plan that passes, or else `wide`, which the gate then judges.

    `trial` gives the bundle and the graph of a plan.
    """
    images = images.spread(_MOST_IMAGES if images.root else _MOST_SYNTHETIC_IMAGES)
    plans = _ever_wider(wide, model)

    def passes(index: int) -> bool:
        bundle, graph = trial(plans[index])
        routes = [route for route in cpu_routes(bundle.manifest.recipe) if instruction_set() or not route.fused]
        passed = all(_has_room(headroom, bundle, graph, route) for route in routes)
        log.info("  %d layers in 16 bits: %s", len(plans[index]), "enough" if passed else "too coarse")
        return passed

    with step(f"Trying the precision plan on {len(images.items)} other images than the gate's"):
        headroom = Headroom(model, images, request.min_sqnr + MARGIN_DB, request.limits)
        return plans[fewest(len(plans) - 1, passes) or 0]


def _ever_wider(wide: frozenset[str], model: Model) -> list[frozenset[str]]:
    """The layers in 16 bits for each plan. The Swin's earliest parts go first, as their errors travel furthest."""
    plans = [wide, *(wide | cheap_layers(model.found_parts, share) for share in _FOUND_SHARES)]
    parts = [part for submodule in model.submodules for part in submodule.parts]
    for share in _SWIN_SHARES:
        plans.append(plans[-1] | {name for part in parts[: round(share * len(parts))] for name in part.layer_names})
    return list(dict.fromkeys(plans))


def _has_room(headroom: Headroom, bundle: Bundle, graph: GraphFile, route: Route) -> bool:
    return_freed_memory()  # A session takes several times its weights while it opens.
    with probed_runner(bundle, route, graph) as runner:
        return_freed_memory()
        return min(headroom.of(functools.partial(run_batch, runner)).values()) >= 0


def with_node_scales(
    model: Model, request: Request, synthetic: Feed, calibration: Calibration, fitting: Feed, held_out: Feed
) -> Calibration:
    """For TensorRT: the calibration of the submodules, with that of the layers around them added."""
    if not model.found_parts:
        return calibration
    with step("Calibrating the convolutions and linear layers around the Swin"):
        graph = write_graph(model, Style(QdqLinears(calibration.int8_layers), lowering=request.lowering))
        scales = fit_node_scales(model, graph, fitting, calibration.method)
    if not scales:
        return calibration
    with step("Choosing those that stay in FP16"):
        linears = QdqLinears(replace(calibration, traced_scales=scales).int8_layers, switched=True)
        graph = write_graph(model, Style(linears, lowering=request.lowering))
        session = TrialSession(graph, model.signature, model.examples, model.selections)
        wide = _sensitive_layers(model, request, session, list(scales), held_out, synthetic)
    return replace(
        calibration,
        traced_scales={name: scale for name, scale in scales.items() if name not in wide},
        traced_fp16_layers=tuple(name for name in scales if name in wide),
    )


def _sensitive_layers(
    model: Model, request: Request, session: TrialSession, names: list[str], held_out: Feed, synthetic: Feed
) -> list[str]:
    """The fewest that must stay in FP16. They are ranked by what each costs alone, on one image."""
    gate_sqnr = request.min_sqnr + MARGIN_DB
    wanted_sqnr = max(request.calibration.calibration_sqnr, gate_sqnr)
    on_real = Headroom(model, held_out.spread(_MOST_IMAGES), wanted_sqnr, request.limits)
    # The gate runs synthetic images even where there are real ones.
    on_synthetic = Headroom(model, synthetic.spread(_MOST_SYNTHETIC_IMAGES), gate_sqnr, request.limits)

    def rooms(headroom: Headroom, in_int8: Collection[str], most_images: int | None = None) -> dict[str, float]:
        switches = {switch_name(name): np.array(name in in_int8) for name in names}
        return headroom.of(lambda image: session.run(image, switches), most_images)

    def all_rooms(in_int8: Collection[str]) -> dict[str, float]:
        of_synthetic = {f"{figure} on synthetic images": room for figure, room in rooms(on_synthetic, in_int8).items()}
        return rooms(on_real, in_int8) | of_synthetic

    @functools.cache
    def ranking() -> list[str]:
        alone = {name: rooms(on_real, [name], most_images=1) for name in track(names, "Layers")}
        return sorted(names, key=lambda name: -sum(10 ** (-room / 10) for room in alone[name].values()))

    def passes(count: int) -> bool:
        in_int8 = ranking()[count:] if count else names
        missed = [figure for figure, room in all_rooms(in_int8).items() if room < floors.get(figure, 0)]
        verdict = f"too little room in {missed[0]}" if missed else "within the limits"
        log.info("  %d of %d layers around the Swin in INT8: %s", len(in_int8), len(names), verdict)
        return not missed

    floors = {figure: min(0, room - _SLACK_DB) for figure, room in all_rooms(()).items()}
    count = fewest(len(names), passes)
    return [] if count == 0 else ranking()[:count]
