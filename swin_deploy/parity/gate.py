"""The gate: run every path of a bundle on the same images as the reference, and judge each."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.samples import kept, read_examples, read_samples
from swin_deploy.bundle.store import MODEL, Bundle
from swin_deploy.errors import InputError, UnavailableError, require
from swin_deploy.gpu.device import find_gpu
from swin_deploy.images.feed import Feed
from swin_deploy.kernels import instruction_set
from swin_deploy.parity.accuracy import Truth
from swin_deploy.runners import open_runner
from swin_deploy.runners.base import Runner
from swin_deploy.runners.onnxruntime import OnnxRuntimeRunner
from swin_deploy.values.measures import Tally, comparable
from swin_deploy.values.options import Batch
from swin_deploy.values.recipes import CPU_ROUTES, FP32, PROVIDER_ROUTES, RECIPES, Recipe, Route
from swin_deploy.values.results import Check, StageResult
from swin_deploy.values.signature import Signature
from swin_deploy.values.spec import Array, Arrays, Task

MIN_SQNR = {recipe.precision: recipe.tolerance.outputs for recipe in RECIPES}
# One image may fall this far below the limit on all of them together.
IMAGE_ALLOWANCE_DB = 15.0
# Another CPU or GPU rounds differently, so the stored samples may score this much less than at export.
SAMPLE_ALLOWANCE_DB = 4.0
ENGINE = "TensorRT engine"
STANDARD = "standard operators"
NO_KERNELS = "the kernel library is not built, or does not suit this CPU or this ONNX Runtime"
_WORST_IMAGES = 8
# The gate's batches hold no more pixels than this, or else two images.
_MOST_PIXELS = 2**20


@dataclass(frozen=True)
class Candidate:
    """A way to run the model. Where it cannot run here, `runner` is the reason. `outputs` limits what is judged."""

    name: str
    runner: Runner | str
    min_sqnr: float
    min_agreement: float | None = None
    route: Route | None = None
    check: Check = "outputs"
    min_accuracy: float | None = None
    outputs: tuple[str, ...] | None = None


@contextmanager
def bundle_paths(
    bundle: Bundle, min_sqnr: float, min_agreement: float | None = None, provider: str | None = None
) -> Iterator[list[Candidate]]:
    """Every way that users can run a bundle. A provider that is named must work."""
    manifest = bundle.manifest
    if min_agreement is not None and (not manifest.scores or manifest.task == "regression"):
        raise InputError(
            "A bundle of features or of a regression has no top-1 class to agree on. Drop --min-agreement."
        )
    recipe = manifest.recipe
    paths: dict[Route, Runner | str] = {}
    with ExitStack() as stack:
        if provider not in (None, "cpu"):
            runner = stack.enter_context(open_runner(bundle, provider=provider))
            paths[PROVIDER_ROUTES[provider]] = runner
        else:
            paths["graph"] = stack.enter_context(cpu_runner(bundle, kernels=False))
        if recipe.fused:
            fused = stack.enter_context(cpu_runner(bundle, kernels=True)) if instruction_set() else None
            paths["kernels"] = fused if fused and fused.kernels else NO_KERNELS
        if recipe.has_engine and "engine" not in paths:
            try:
                paths["engine"] = (
                    f"the provider is {provider}" if provider else stack.enter_context(open_runner(bundle))
                )
            except UnavailableError as error:
                if manifest.engine and (gpu := find_gpu()) and gpu[1] == manifest.engine.compute_capability:
                    raise  # This is the plan's own GPU, so an engine that does not load is no reason to skip.
                paths["engine"] = f"the engine itself was not run, only its graph. {error}"
        # An FP32 graph on the CPU is the proof that the graph is the model, which no flag may weaken.
        limits = {
            route: max(min_sqnr, FP32.outputs) if recipe.exact and route in CPU_ROUTES else min_sqnr for route in paths
        }
        yield [Candidate(title(recipe, route), paths[route], limits[route], min_agreement, route) for route in paths]


def affordable(signature: Signature) -> Signature:
    """The signature with its batches cut down to those that the gate runs, so that memory follows the image alone."""
    if signature.whole:  # Traced nodes hold the batch.
        return signature
    most, batch = max(_MOST_PIXELS // math.prod(signature.size), 2), signature.batch
    least = batch.min if batch.min <= most else 1
    return replace(signature, batch=Batch(least, least, min(batch.max, most)))


def cpu_runner(bundle: Bundle, kernels: bool, model: bytes | None = None) -> OnnxRuntimeRunner:
    """The bundle's graph, or another of its signature, for the gate's batches."""
    own = bundle.manifest.signature
    signature = affordable(own)
    if own.batch.fixed and signature.batch.min < own.batch.min:
        if importlib.util.find_spec("onnx_ir") and importlib.util.find_spec("onnx"):
            import onnx

            from swin_deploy.parity.probes import with_outputs

            model = with_outputs(onnx.load_from_string(model or (bundle.path / MODEL).read_bytes()), [])
        else:  # A machine that only serves runs the batch that it will serve.
            signature = own
    return OnnxRuntimeRunner(bundle.taking(signature), model=model, kernels=kernels, spin=False)


def title(recipe: Recipe, route: Route) -> str:
    how = {
        "graph": STANDARD if recipe.layers == "fused" else "ONNX Runtime CPU",
        "kernels": "fused kernels",
        "cuda": "ONNX Runtime CUDA",
    }
    return ENGINE if route == "engine" else f"{recipe.precision.upper()} graph, {how[route]}"


def compare_with_eager(
    bundle: Bundle, candidates: Sequence[Candidate], reference: Callable[[Array], Arrays], feed: Feed
) -> tuple[list[StageResult], list[str]]:
    """The stages, and notes on how the images' classes were read."""

    def one_by_one(pixels: Array, rows: slice) -> Arrays:
        results = [reference(image[None]) for image in pixels]
        return {name: np.concatenate([result[name] for result in results]) for name in results[0]}

    truth = Truth.of(bundle.manifest, feed, required=any(c.min_accuracy is not None for c in candidates))
    tallies = _tally(candidates, feed, one_by_one, lambda name, output: output, bundle.manifest.task)
    judged = list(zip(candidates, tallies, strict=True))
    last = [tally for candidate, tally in judged if isinstance(candidate.runner, Runner)][-1]
    return [judge(candidate, tally, truth.classes) for candidate, tally in judged], [*feed.notes, *truth.notes(last)]


def batch_notes(paths: Sequence[Candidate], signature: Signature) -> list[str]:
    ran = [path.runner.manifest.signature.batch for path in paths if isinstance(path.runner, Runner)]
    if (most := min(batch.max for batch in ran)) < signature.batch.min:
        return [f"To bound memory, the graph ran on batches of up to {most}, not {signature.batch.min}."]
    return []


def compare_with_samples(bundle: Bundle, candidates: Sequence[Candidate]) -> list[StageResult]:
    """The same judgement from the outputs stored in the bundle."""
    feed, stored = read_samples(bundle)
    candidates = [replace(each, name=f"{each.name}, stored samples", check="samples") for each in candidates]
    candidates = [part for candidate in candidates for part in by_order(candidate, bundle.manifest)]
    reduce = partial(kept, feed.signature)
    tallies = _tally(candidates, feed, lambda pixels, rows: {name: all_[rows] for name, all_ in stored.items()}, reduce)
    return [judge(candidate, tally, None) for candidate, tally in zip(candidates, tallies, strict=True)]


def by_order(candidate: Candidate, manifest: Manifest) -> list[Candidate]:
    """For a reference that made its own choices. What follows from those is judged apart, by its sorted values."""
    ports = manifest.signature.ports
    loose = tuple(name for name, port in ports.items() if port.after_choice)
    if not (loose and manifest.whole and isinstance(candidate.runner, Runner)):
        return [candidate]
    firm, limit = tuple(name for name in ports if name not in loose), manifest.whole.unordered_min_sqnr
    unordered = Candidate(
        f"{candidate.name}, in any order", candidate.runner, limit, None, candidate.route, "unordered"
    )
    return [replace(candidate, outputs=firm)] * bool(firm) + [replace(unordered, outputs=loose)]


def add_batch(tally: Tally, names: list[str], wanted: Arrays, outputs: Arrays, only: Sequence[str] | None) -> None:
    """A whole model's outputs, each with a row for each image."""
    pairs = {name: comparable(y, outputs[name]) for name, y in wanted.items() if only is None or name in only}
    tally.add(names, *({name: pair[side] for name, pair in pairs.items()} for side in (0, 1)))


def check_fp16_range(bundle: Bundle, feed: Feed) -> StageResult:
    """A CPU computes FP16 nodes in float32, so look at each FP16 tensor for the overflow that a GPU would have."""
    name = "FP16 range"
    try:
        onnx = require("onnx", "This check")
        require("onnx_ir", "This check")
    except UnavailableError as error:
        return StageResult(name, "not run", str(error), check="range")
    from swin_deploy.parity.probes import measure_peaks

    model = onnx.shape_inference.infer_shapes(onnx.load(bundle.path / MODEL))
    peaks = measure_peaks(model, onnx.TensorProto.FLOAT16, [feed], read_examples(bundle))
    for tensor, peak in peaks.items():
        if not peak <= np.finfo(np.float16).max.item():
            detail = f"{tensor} overflows. Export again with these images as --calibration-data"
            return StageResult(name, "failed", detail, check="range")
    return StageResult(
        name, "passed", f"the largest FP16 value is {max(peaks.values(), default=0):.5g} of 65504", check="range"
    )


def _tally(
    candidates: Sequence[Candidate],
    feed: Feed,
    expected: Callable[[Array, slice], Arrays],
    reduce: Callable[[str, Array], Array],
    task: Task = "single-label",
) -> list[Tally]:
    # Synthetic images have no clear class, so their top-1 flips on rounding and says nothing.
    tallies, done = [Tally(classify=feed.root is not None, task=task) for _ in candidates], 0
    for batch in replace(feed, signature=affordable(feed.signature)).batches("Comparing"):
        wanted = expected(batch.eager_input, slice(done, done := done + len(batch.names)))
        for candidate, tally in zip(candidates, tallies, strict=True):
            if isinstance(candidate.runner, Runner):
                outputs = candidate.runner.run_some(batch.graph_input)
                outputs = {name: reduce(name, output) for name, output in outputs.items()}
                if feed.signature.whole:
                    add_batch(tally, batch.names, wanted, outputs, candidate.outputs)
                else:
                    tally.add(batch.names, wanted, outputs)
    return tallies


def judge(candidate: Candidate, tally: Tally, truth: list[int] | None) -> StageResult:
    if isinstance(candidate.runner, str):
        return StageResult(candidate.name, "not run", candidate.runner, check=candidate.check, path=candidate.route)
    limit, outputs, agreement = candidate.min_sqnr, tally.outputs, tally.agreement
    worst = tally.worst_first()[:_WORST_IMAGES]
    problems = [f"{name} has {value:.1f} dB, below {limit:g}" for name, value in outputs.items() if value < limit]
    if not problems and worst[0].sqnr < limit - IMAGE_ALLOWANCE_DB:
        problems.append(
            f"{worst[0].name} has {worst[0].sqnr:.1f} dB, below {limit - IMAGE_ALLOWANCE_DB:g} for one image"
        )
    if agreement is not None and agreement < (candidate.min_agreement or 0):
        problems.append(f"agreement is {agreement:.2f}%, below {candidate.min_agreement:g}%")
    accuracy = tally.accuracy(truth) if truth else ()
    if accuracy and accuracy[0].bundle < (candidate.min_accuracy or 0):
        problems.append(
            f"accuracy ({accuracy[0].title}) is {accuracy[0].bundle:.2f}%, below {candidate.min_accuracy:g}%"
        )
    return StageResult(
        candidate.name,
        "failed" if problems else "passed",
        "; ".join(problems) or f"{tally.sqnr:.1f} dB, limit {limit:g}",
        sqnr=tally.sqnr,
        min_sqnr=limit,
        agreement=agreement,
        outputs=outputs,
        worst_images=tuple(worst),
        accuracy=accuracy,
        check=candidate.check,
        path=candidate.route,
    )
