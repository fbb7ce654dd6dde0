"""Opening the routes of a bundle that the gate checks."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING

from swin_deploy.bundle.recipes import FP32
from swin_deploy.bundle.signature import Signature
from swin_deploy.bundle.store import MODEL, Bundle
from swin_deploy.errors import InputError, UnavailableError
from swin_deploy.kernels import instruction_set
from swin_deploy.serving.gpu.device import find_gpu
from swin_deploy.serving.runners import open_unchecked
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.runners.checks.candidates import Candidate, affordable
from swin_deploy.serving.runners.routes import STANDARD, Route, choose_route, routes_of

if TYPE_CHECKING:
    from swin_deploy.exporters.graph_file import GraphFile

NO_KERNELS = "the kernel library is not built, or does not suit this CPU or this ONNX Runtime"


@contextmanager
def bundle_paths(
    bundle: Bundle,
    min_sqnr: float,
    min_agreement: float | None = None,
    provider: str | None = None,
    scores: bool = False,
) -> Iterator[list[Candidate]]:
    """Every way that users can run a bundle. A provider that is named must work.

    With `scores`, the routes that can also give the scores of each selection. A comparison with the model needs those.
    """
    manifest = bundle.manifest
    has_agreement = manifest.decoding or (manifest.scores and manifest.task != "regression")
    if min_agreement is not None and not has_agreement:
        raise InputError(
            "A bundle of features or of a regression has no top-1 class to agree on. Remove --min-agreement."
        )
    recipe = manifest.recipe
    first = choose_route(recipe, provider, kernels=False) if provider else STANDARD
    others = [route for route in routes_of(recipe) if route not in (first, STANDARD) and not route.only_on_request]
    graph = _graph_of(bundle) if scores and manifest.selections else None
    candidates = []
    with ExitStack() as stack:
        for route in (first, *others):
            if route.on_gpu:
                runner = _on_gpu(bundle, route, provider, graph, stack)
            else:
                runner = _on_cpu(bundle, route, graph, stack)
            # An FP32 graph on the CPU is the proof that the graph is the model, which no flag may weaken.
            limit = max(min_sqnr, FP32.outputs) if recipe.exact and not route.on_gpu else min_sqnr
            candidates.append(Candidate(route.title(recipe), runner, limit, min_agreement, route))
        yield candidates


def _on_cpu(bundle: Bundle, route: Route, graph: GraphFile | None, stack: ExitStack) -> Runner | str:
    """The route's runner, or the reason why it is not run."""
    if route.fused and not instruction_set():
        return NO_KERNELS
    runner = stack.enter_context(probed_runner(bundle, route, graph) if graph else cpu_runner(bundle, route))
    return NO_KERNELS if route.fused and not runner.kernels else runner


def _on_gpu(
    bundle: Bundle, route: Route, provider: str | None, graph: GraphFile | None, stack: ExitStack
) -> Runner | str:
    if provider not in (None, route.provider):
        return f"the provider is {provider}"
    try:
        if graph and route.takes_graph:
            return stack.enter_context(probed_runner(bundle, route, graph))
        return stack.enter_context(open_unchecked(bundle, provider=route.provider))
    except UnavailableError as error:
        engine = bundle.manifest.engine
        # On the engine's own GPU, an engine that does not load is no reason to skip.
        if provider or (engine and (gpu := find_gpu()) and gpu[1] == engine.compute_capability):
            raise
        return f"the engine itself was not run, only its graph. {error}"


def cpu_runner(bundle: Bundle, route: Route) -> AbstractContextManager[Runner]:
    """The bundle's graph, for the gate's batches."""
    own = bundle.manifest.signature
    signature = _for_the_gate(own)
    if signature != own and own.batch.fixed:
        if importlib.util.find_spec("onnx_ir") and importlib.util.find_spec("onnx"):
            return probed_runner(bundle, route, _graph_of(bundle), scores=False)
        signature = own  # A machine that only serves runs the batch that it will serve.
    return route.open_for_check(bundle.taking(signature))


@contextmanager
def probed_runner(bundle: Bundle, route: Route, graph: GraphFile, scores: bool = True) -> Iterator[Runner]:
    """Run a graph of the bundle's signature on the gate's batches. It also gives the `scores` of each selection."""
    own = bundle.manifest.signature
    model = graph.with_probes(bundle.manifest.selections if scores else (), any_batch=not own.holds_batch)
    with route.open_for_check(bundle if route.on_gpu else bundle.taking(_for_the_gate(own)), model) as runner:
        yield runner


def _graph_of(bundle: Bundle) -> GraphFile:
    from swin_deploy.exporters.graph_file import GraphFile  # A machine that only serves has no onnx.

    return GraphFile(bundle.path / MODEL)


def _for_the_gate(signature: Signature) -> Signature:
    cut_down = affordable(signature)
    return signature if cut_down.batch.min == signature.batch.min else cut_down


def batch_notes(paths: Sequence[Candidate], signature: Signature) -> list[str]:
    ran = [path.runner.manifest.signature.batch for path in paths if isinstance(path.runner, Runner)]
    if (most := min(batch.max for batch in ran)) < signature.batch.min:
        return [f"To bound memory, the graph ran on batches of up to {most}, not {signature.batch.min}."]
    return []
