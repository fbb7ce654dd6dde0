"""Widening a whole model's INT8 plan until it keeps its limits, the task's own included.

Each trial is a real graph, judged as the gate judges it, but on other images and with room to spare.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import onnx_ir as ir

from swin_deploy.bundle.store import Bundle
from swin_deploy.calibration.search import cheap_layers
from swin_deploy.images.feed import Feed
from swin_deploy.kernels import instruction_set
from swin_deploy.making.model.model import Model
from swin_deploy.making.parity.compare import run_batch, showing_scores
from swin_deploy.making.parity.headroom import MARGIN_DB, Headroom
from swin_deploy.making.parity.routes import cpu_runner
from swin_deploy.making.pipeline.graphs import Graphs, with_int8_but_for
from swin_deploy.making.pipeline.request import Request
from swin_deploy.support.progress import log, step

_MOST_IMAGES = 8
_MOST_SYNTHETIC_IMAGES = 2
# The shares of the trace's work that are tried in 16 bits, and then the shares of the Swin's steps.
_TRACED_SHARES = (0.1, 0.3, 0.6, 1.0)
_SWIN_SHARES = (0.25, 0.5, 0.75, 1.0)


def within_limits(
    graphs: Graphs, model: Model, request: Request, images: Feed, bundle_of: Callable[[Graphs], Bundle]
) -> Graphs:
    """The narrowest plan that passes. If not even the widest does, the gate says so of the plan as it came."""
    if request.recipe.int8 != "dynamic" or not (model.traced_parts or model.decoding):
        return graphs
    images = images.spread(_MOST_IMAGES if images.root else _MOST_SYNTHETIC_IMAGES)
    plans = _ever_wider(graphs, model)

    @functools.cache
    def passes(index: int) -> bool:
        trial = with_int8_but_for(plans[index], graphs, model) if index else graphs
        passed = _passes(trial, bundle_of(trial), headroom)
        narrow = list(trial.layers.values()).count("int8")
        log.info("  %d of %d layers in INT8: %s", narrow, len(trial.layers), "enough" if passed else "too coarse")
        return passed

    with step(f"Trying the precision plan on {len(images.items)} other images than the gate's"):
        headroom = Headroom(model, images, request.min_sqnr + MARGIN_DB, request.limits)
        if passes(0) or not passes(len(plans) - 1):
            return graphs
        index = bisect.bisect_left(range(len(plans) - 1), True, lo=1, key=passes)
        return with_int8_but_for(plans[index], graphs, model)


def _ever_wider(graphs: Graphs, model: Model) -> list[frozenset[str]]:
    """The layers in 16 bits for each plan. The Swin's earliest steps go first, as their errors travel furthest."""
    plans = [frozenset(name for name, arithmetic in graphs.layers.items() if arithmetic != "int8")]
    plans += [plans[0] | cheap_layers(model.traced_parts, share) for share in _TRACED_SHARES]
    steps = [each for part in model.parts for each in part.steps]
    for share in _SWIN_SHARES:
        plans.append(plans[-1] | {layer.name for each in steps[: round(share * len(steps))] for layer in each.layers})
    return list(dict.fromkeys(plans))


def _passes(graphs: Graphs, bundle: Bundle, headroom: Headroom) -> bool:
    graph = ir.to_proto(graphs.final).SerializeToString()
    for kernels in (False, True) if instruction_set() else (False,):
        with ExitStack() as stack:
            runner = showing_scores(bundle, stack.enter_context(cpu_runner(bundle, kernels, graph)), stack)
            if min(headroom.of(partial(run_batch, runner)).values(), default=0) < 0:
                return False
    return True
