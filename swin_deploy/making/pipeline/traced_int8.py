"""Calibrated INT8 for the convolutions and linear layers around a whole model's Swin."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from swin_deploy.bundle.precision_plan import PlannedPart
from swin_deploy.calibration.cache import Calibration
from swin_deploy.calibration.qdq import QdqLinears
from swin_deploy.calibration.traced_fit import fit_traced_scales
from swin_deploy.calibration.traced_layers import find_traced_layers
from swin_deploy.calibration.traced_qdq import add_qdq, add_switched_qdq, switch_name
from swin_deploy.calibration.traced_search import affordable_layers
from swin_deploy.calibration.traced_session import TracedSession
from swin_deploy.exporters.writer import Style
from swin_deploy.images.feed import Feed
from swin_deploy.making.model.assembly import write_graph
from swin_deploy.making.model.model import Model
from swin_deploy.making.parity.headroom import MARGIN_DB, Headroom
from swin_deploy.making.pipeline.request import Request
from swin_deploy.support.progress import log, step

# Each trial runs the whole model, and a map has many values to measure on.
_HELD_OUT_IMAGES = 8
_SYNTHETIC_IMAGES = 2
_SENSITIVITY_IMAGES = 1


def calibrate_traced_layers(
    model: Model, request: Request, synthetic: Feed, calibration: Calibration, fitting: Feed, held_out: Feed
) -> Calibration:
    """The calibration of the model's parts, with that of its traced layers added."""
    if not model.surroundings.traced:
        return calibration
    graph = write_graph(model, Style(QdqLinears(calibration.int8_layers), lowering=request.lowering))
    if not (layers := find_traced_layers(graph.graph)):
        return calibration
    with step("Calibrating the convolutions and linear layers around the Swin"):
        scales = fit_traced_scales(model, graph, list(layers.values()), fitting, calibration.method)
    if not scales:
        return calibration
    with step("Choosing those that stay in FP16"):
        add_switched_qdq(graph, (layers[name] for name in scales), scales)
        session = TracedSession(model, graph, model.selections)
        chosen = _choose(model, request, session, list(scales), held_out, synthetic)
    return replace(
        calibration,
        traced_scales={name: scales[name] for name in chosen},
        traced_fp16_layers=tuple(name for name in scales if name not in chosen),
    )


def quantise_traced_layers(graph: ir.Model, calibration: Calibration) -> tuple[Calibration, tuple[PlannedPart, ...]]:
    """Add their Q/DQ in place. Returns the calibration without any layer that this graph lacks, and the plan."""
    stored = calibration.traced_scales
    layers = [layer for layer in find_traced_layers(graph.graph).values() if layer.name in stored]
    if len(layers) < len(stored):
        log.warning("%d layers of the calibration cache are not in this graph.", len(stored) - len(layers))
    add_qdq(graph, layers, stored)
    used = replace(calibration, traced_scales={layer.name: stored[layer.name] for layer in layers})
    return used, tuple(layer.planned_in_int8() for layer in layers)


def _choose(
    model: Model, request: Request, session: TracedSession, names: list[str], held_out: Feed, synthetic: Feed
) -> list[str]:
    gate_sqnr = request.min_sqnr + MARGIN_DB
    wanted_sqnr = max(request.calibration.calibration_sqnr, gate_sqnr)
    on_real = Headroom(model, held_out.spread(_HELD_OUT_IMAGES), wanted_sqnr, request.limits)
    # The gate runs synthetic images even where there are real ones.
    on_synthetic = Headroom(model, synthetic.spread(_SYNTHETIC_IMAGES), gate_sqnr, request.limits)

    def rooms(headroom: Headroom, in_int8: Collection[str], most_images: int | None = None) -> dict[str, float]:
        switches = {switch_name(name): np.array(name in in_int8) for name in names}
        return headroom.of(lambda image: session.run(image, switches), most_images)

    def trial(in_int8: Collection[str]) -> dict[str, float]:
        synthetic_rooms = {
            f"{figure} on synthetic images": room for figure, room in rooms(on_synthetic, in_int8).items()
        }
        return rooms(on_real, in_int8) | synthetic_rooms

    return affordable_layers(names, trial, lambda in_int8: rooms(on_real, in_int8, _SENSITIVITY_IMAGES))
