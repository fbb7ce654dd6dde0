"""`doctor --check`: export a small model, then verify and time it on every route that this machine offers."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from swin_deploy import api, kernels
from swin_deploy.bundle.builds import Flavour
from swin_deploy.bundle.parity_report import Status
from swin_deploy.bundle.recipes import RECIPES, Recipe
from swin_deploy.bundle.store import Bundle
from swin_deploy.errors import InputError, SwinDeployError, UnavailableError
from swin_deploy.exporters.tensorrt import choose_target
from swin_deploy.images.synthetic import dead_leaves
from swin_deploy.making.options import EngineOptions
from swin_deploy.serving.gpu.device import describe_gpu, find_gpu
from swin_deploy.serving.gpu.flavours import installed_flavours
from swin_deploy.serving.runners.checks.first_load import check_samples
from swin_deploy.serving.runners.onnxruntime import OnnxRuntimeRunner
from swin_deploy.serving.runners.routes import ROUTES, Route, routes_of
from swin_deploy.serving.runners.tensorrt import TensorRTRunner
from swin_deploy.support.progress import log

SIZE = 112
_ARCHITECTURE: dict[str, Any] = {"embed_dim": 64, "depths": [2, 2], "num_heads": [2, 4], "num_labels": 100}
TITLES = ("Path", "Precision", "Result", "SQNR, dB", "Latency, ms", "")
_CALIBRATION_IMAGES = 8
_WARM_UP_RUNS = 3
_TIMED_RUNS = 11


@dataclass(frozen=True)
class Trial:
    """One row of the result. `sqnr` is in dB on the stored samples, and `milliseconds` is the median for one image."""

    path: str
    precision: str | None
    status: Status
    sqnr: float | None = None
    milliseconds: float | None = None
    detail: str = ""

    @property
    def cells(self) -> tuple[str | None, ...]:
        """The row for a table with the columns `TITLES`."""
        numbers = (None, None) if self.sqnr is None else (f"{self.sqnr:.1f}", f"{self.milliseconds:.2f}")
        return (self.path, self.precision, self.status, *numbers, self.detail)


def try_every_route() -> list[Trial]:
    if not (find_spec("torch") and find_spec("transformers")):
        raise UnavailableError(
            "doctor --check exports a model, which needs torch and transformers. "
            "On a machine that only serves, run `swin-deploy verify` on your bundle instead."
        )
    model = _small_swin()
    obstacles = {route: reason for route in ROUTES if (reason := route.obstacle())}
    trials: list[Trial] = []
    with tempfile.TemporaryDirectory() as temporary:
        for recipe in RECIPES:
            # An engine's graph is like the others, so only the engine is tried.
            routes = [r for r in routes_of(recipe) if r.is_engine == recipe.has_engine and r not in obstacles]
            for trial in _try_recipe(model, recipe, routes, Path(temporary)) if routes else ():
                # If a later route crashes the process, the log still has this one.
                log.info("%s, %s: %s", trial.path, trial.precision, trial.status)
                trials.append(trial)
    return trials + [Trial(_name(route), None, "not run", detail=reason) for route, reason in obstacles.items()]


def _name(route: Route) -> str:
    if route.is_engine:
        return "TensorRT"
    return f"{route.provider.upper()} provider" if route.on_gpu else "CPU, standard operators"


def _small_swin() -> Any:
    """Two stages with seeded weights. The usual initial weights have zero biases, which would hide faults."""
    import torch
    import transformers

    config = transformers.SwinConfig(image_size=SIZE, **_ARCHITECTURE)
    model = transformers.SwinForImageClassification(config).eval()
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            parameter.data = 0.5 * noise / parameter[0].numel() ** 0.5
        else:
            parameter.data = 0.1 * noise + (1 if name.endswith("weight") else 0)
    return model


def _try_recipe(model: Any, recipe: Recipe, routes: list[Route], folder: Path) -> Iterator[Trial]:
    try:
        bundle = api.export(model, folder / f"{recipe.backend}-{recipe.precision}", **_export_options(recipe, folder))
    except SwinDeployError as error:
        yield _failure(f"Export for {recipe.backend}", recipe, error)
        return
    for route in routes:
        if route.is_engine:
            for flavour in installed_flavours():
                yield from _try_engine(bundle, route, flavour)
        elif route.fused:
            yield from _try_kernels(bundle, route)
        else:
            yield _try_route(bundle, route)


def _try_route(bundle: Bundle, route: Route) -> Trial:
    """A provider is tried even if we find no GPU, because it needs no cuda-bindings and we do."""
    trial = _try(_name(route), bundle, route)
    if route.on_gpu and trial.sqnr is None and not find_gpu():
        return replace(trial, status="not run", detail=f"it needs a GPU, and {describe_gpu()}")
    return trial


def _export_options(recipe: Recipe, folder: Path) -> dict[str, Any]:
    options: dict[str, Any] = {"backend": recipe.backend, "precision": recipe.precision, "batch": "1:1:2"}
    if recipe.has_engine:
        options["engine"] = "none"
    if recipe.calibrated:
        images = options["calibration_data"] = folder / "images"
        images.mkdir()
        for seed in range(_CALIBRATION_IMAGES):
            Image.fromarray(dead_leaves(seed, (SIZE, SIZE), 3)).save(images / f"{seed}.png")
    elif recipe.half:  # One precision also tries the indices that a range of sizes computes as it runs.
        options["size"] = (SIZE - 3, SIZE, SIZE + 3)
    return options


def _try_kernels(bundle: Bundle, route: Route) -> Iterator[Trial]:
    for name in kernels.CAPS:
        path = f"CPU, {name} kernels"
        if kernels.fails_self_check(name):
            yield Trial(path, bundle.manifest.precision, "failed", detail="they fail the library's self-check")
            continue
        with _instruction_set_capped_at(name):
            if kernels.instruction_set() != name:
                continue
            trial = _try(path, bundle, route, _why_no_kernels)
        yield trial


@contextmanager
def _instruction_set_capped_at(name: str) -> Iterator[None]:
    earlier = os.environ.get("SWIN_DEPLOY_ISA")
    os.environ["SWIN_DEPLOY_ISA"] = name
    try:
        yield
    finally:
        del os.environ["SWIN_DEPLOY_ISA"]
        if earlier is not None:
            os.environ["SWIN_DEPLOY_ISA"] = earlier


def _try_engine(bundle: Bundle, route: Route, flavour: Flavour) -> Iterator[Trial]:
    recipe = bundle.manifest.recipe
    try:
        try:
            choose_target(EngineOptions(engine=flavour), recipe)
        except InputError as error:  # A TensorRT may lack a precision on this GPU, which is no fault of the machine.
            yield Trial(flavour, recipe.precision, "not run", detail=str(error))
            return
        bundle = api.build(bundle, engine=flavour)
    except SwinDeployError as error:
        yield _failure(flavour, recipe, error)
        return
    yield _try(flavour, bundle, route, cuda_graphs=False)
    yield _try(f"{flavour}, CUDA graphs", bundle, route, _why_no_graph)


def _why_no_kernels(runner: OnnxRuntimeRunner) -> str | None:
    return None if runner.kernels else "ONNX Runtime did not take the kernels"


def _why_no_graph(runner: TensorRTRunner) -> str | None:
    return None if runner.replays_graph else "the launch could not be captured, and pycuda never can"


def _try(
    path: str,
    bundle: Bundle,
    route: Route,
    why_not_taken: Callable[[Any], str | None] = lambda runner: None,
    **settings: bool,
) -> Trial:
    """Verify and time one route. `why_not_taken` says whether the runner fell back to another."""
    manifest = bundle.manifest
    image = np.ones((1, *manifest.signature.input_shape), np.float32)
    try:
        with route.open(bundle, **settings) as runner:
            result = check_samples(bundle, route, runner)
            times = [runner.timed(image)["wall"] for _ in range(_WARM_UP_RUNS + _TIMED_RUNS)]
            fallback = why_not_taken(runner)
    except SwinDeployError as error:
        return _failure(path, manifest.recipe, error)
    trial = Trial(path, manifest.precision, "passed", result.sqnr, float(np.median(times[_WARM_UP_RUNS:])))
    if result.problems:
        return replace(trial, status="failed", detail=result.problems[0])
    return Trial(path, manifest.precision, "not run", detail=fallback) if fallback else trial


def _failure(path: str, recipe: Recipe, error: SwinDeployError) -> Trial:
    return Trial(path, recipe.precision, "failed", detail=" ".join(str(error).split()))
