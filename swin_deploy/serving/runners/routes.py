"""Every way to run a bundle, as one row of a table. Other code asks the route, and never tests its name."""

from __future__ import annotations

import platform
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, get_args

from swin_deploy.bundle.builds import Flavour
from swin_deploy.bundle.parity_report import StageResult
from swin_deploy.bundle.recipes import Recipe
from swin_deploy.bundle.store import MODEL, Bundle
from swin_deploy.errors import InputError
from swin_deploy.kernels import ROUNDING_REVISION, instruction_set
from swin_deploy.serving.gpu.device import describe_gpu, find_gpu
from swin_deploy.serving.gpu.flavours import installed_flavours
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.runners.tensorrt import TensorRTRunner
from swin_deploy.support.heap import return_freed_memory

# Writing and loading a graph of this size leaves enough copies behind to be worth a search for them.
_LARGE_GRAPH_BYTES = 5e7


@dataclass(frozen=True)
class Route:
    """One way to run a bundle.

    name: what reports and samples store, under the key `path`.
    provider: the value of `--provider` that asks for it.
    title: what a report calls it.
    open: makes its runner from a bundle. It takes the keywords `threads` and `spin`, which only a CPU needs.
    takes_graph: whether `open` also takes the keywords of `open_for_check`. A route on the CPU must.
    runs: whether it can run a bundle of this recipe. `refusal` is the message where it cannot.
    obstacle: what this machine lacks for it, if anything.
    rounding: identifies a runner's arithmetic on this machine, or is empty where that cannot be told.
    fused: whether it runs our CPU kernels.
    is_engine: whether it runs an engine that was built from the graph, and not the graph itself.
    only_on_request: whether `load` and the gate pass over it, unless its provider is named.
    """

    name: str
    provider: str
    title: Callable[[Recipe], str]
    open: Callable[..., Runner]
    takes_graph: bool = True
    runs: Callable[[Recipe], bool] = lambda recipe: True
    refusal: str = ""
    obstacle: Callable[[], str | None] = lambda: None
    rounding: Callable[[Runner], str] = lambda runner: ""
    on_gpu: bool = False
    fused: bool = False
    is_engine: bool = False
    only_on_request: bool = False

    def open_for_check(self, bundle: Bundle, model: Path | bytes | None = None) -> Runner:
        """A runner that takes turns with others, and so leaves them the cores and the memory between its runs.

        `model` replaces the bundle's graph, as with a copy that shows its inner tensors.
        """
        runner = self.open(bundle, spin=False, keeps_memory=False, model=model)
        if (bundle.path / MODEL).is_file() and (bundle.path / MODEL).stat().st_size > _LARGE_GRAPH_BYTES:
            return_freed_memory()
        return runner


def _open_in_onnxruntime(bundle: Bundle, **settings: Any) -> Runner:
    from swin_deploy.serving.runners.onnxruntime import OnnxRuntimeRunner  # The CLI starts without ONNX Runtime.

    return OnnxRuntimeRunner(bundle, **settings)


def _open_engine(bundle: Bundle, threads: int | None = None, spin: bool = True, cuda_graphs: bool = True) -> Runner:
    return TensorRTRunner(bundle, cuda_graphs)


def _cpu_rounding(runner: Runner, *revisions: str) -> str:
    import onnxruntime

    if runner.manifest.recipe.exact:  # Float32 differs too little between CPUs to tip more than a few ties.
        return "float32"
    if not instruction_set():
        return ""
    return "; ".join([runner.path, f"{platform.machine()} {instruction_set()}", onnxruntime.__version__, *revisions])


def _why_no_cuda_provider() -> str | None:
    import onnxruntime

    return None if "CUDAExecutionProvider" in onnxruntime.get_available_providers() else "it needs onnxruntime-gpu"


def _why_no_engine() -> str | None:
    if not find_gpu():
        return f"it needs a GPU, and {describe_gpu()}"
    return None if installed_flavours() else f"it needs {' or '.join(get_args(Flavour))}"


def _graph_title(recipe: Recipe, how: str) -> str:
    return f"{recipe.precision.upper()} graph, {how}"


def _standard_title(recipe: Recipe) -> str:
    return _graph_title(recipe, "standard operators" if recipe.int8 == "dynamic" else "ONNX Runtime CPU")


# The graph's standard operators on the CPU, which can run every bundle.
STANDARD = Route("graph", "cpu", _standard_title, partial(_open_in_onnxruntime, kernels=False), rounding=_cpu_rounding)

# Where several rows would do, `load` takes the last.
ROUTES = (
    STANDARD,
    Route(
        "kernels",
        "cpu",
        partial(_graph_title, how="fused kernels"),
        partial(_open_in_onnxruntime, kernels=True),
        runs=lambda recipe: recipe.fused,
        rounding=lambda runner: _cpu_rounding(runner, f"kernels {ROUNDING_REVISION}"),
        fused=True,
    ),
    Route(
        "cuda",
        "cuda",
        partial(_graph_title, how="ONNX Runtime CUDA"),
        partial(_open_in_onnxruntime, kernels=False, cuda=True),
        runs=lambda recipe: recipe.int8 != "dynamic",
        refusal="This INT8 graph is for CPUs, and the CUDA provider would run most of it on the CPU. "
        "Export with --precision fp16, or with --backend tensorrt.",
        obstacle=_why_no_cuda_provider,
        on_gpu=True,
        only_on_request=True,
    ),
    Route(
        "engine",
        "tensorrt",
        lambda recipe: "TensorRT engine",
        _open_engine,
        takes_graph=False,
        runs=lambda recipe: recipe.has_engine,
        refusal="This bundle is for ONNX Runtime. Export it with --backend tensorrt.",
        obstacle=_why_no_engine,
        on_gpu=True,
        is_engine=True,
    ),
)


def providers() -> list[str]:
    return list(dict.fromkeys(route.provider for route in ROUTES))


def routes_of(recipe: Recipe) -> list[Route]:
    return [route for route in ROUTES if route.runs(recipe)]


def cpu_routes(recipe: Recipe) -> list[Route]:
    return [route for route in routes_of(recipe) if not route.on_gpu]


def choose_route(recipe: Recipe, provider: str | None = None, kernels: bool = True) -> Route:
    """The route that the keywords of `load` ask for. With no provider, it is the one that the bundle was built for."""
    asked = [route for route in ROUTES if route.provider == provider or not (provider or route.only_on_request)]
    if not asked:
        raise InputError(f"There is no provider {provider!r}. Choose one of {', '.join(providers())}.")
    usable = [route for route in asked if route.runs(recipe) and (kernels or not route.fused)]
    if not usable:
        raise InputError(asked[0].refusal)
    return usable[-1]


def route_of(stage: StageResult) -> Route:
    """A stage that names no route ran the standard operators, if it ran anything."""
    return next((route for route in ROUTES if route.name == stage.path), STANDARD)
