"""The routes of a bundle that the gate checks, and the batches that it can afford."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from swin_deploy.bundle.limits import Limits
from swin_deploy.bundle.parity_report import Check
from swin_deploy.bundle.recipes import CPU_ROUTES, FP32, PROVIDER_ROUTES, Recipe, Route
from swin_deploy.bundle.signature import Batch, Signature
from swin_deploy.bundle.store import MODEL, Bundle
from swin_deploy.errors import InputError, UnavailableError
from swin_deploy.kernels import instruction_set
from swin_deploy.serving.gpu.device import find_gpu
from swin_deploy.serving.runners import open_unchecked
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.runners.onnxruntime import CheckRunner, OnnxRuntimeRunner

ENGINE = "TensorRT engine"
STANDARD = "standard operators"
NO_KERNELS = "the kernel library is not built, or does not suit this CPU or this ONNX Runtime"
# The gate's batches hold no more pixels than this, or else two images.
_MOST_PIXELS = 2**20
# The numbers of three fields in onnx.proto.
_MODEL_GRAPH = 7
_GRAPH_OUTPUT = 12
_VALUE_NAME = 1


@dataclass(frozen=True)
class Candidate:
    """One way to run the model, with the limits that it must meet. Where it cannot run here, `runner` is the reason.

    `outputs` names the only outputs to judge, if not all. With `task_limits`, the task's results are judged too.
    """

    name: str
    runner: Runner | str
    min_sqnr: float
    min_agreement: float | None = None
    route: Route | None = None
    check: Check = "outputs"
    min_accuracy: float | None = None
    outputs: tuple[str, ...] | None = None
    task_limits: Limits | None = None


@contextmanager
def bundle_paths(
    bundle: Bundle, min_sqnr: float, min_agreement: float | None = None, provider: str | None = None
) -> Iterator[list[Candidate]]:
    """Every way that users can run a bundle. A provider that is named must work."""
    manifest = bundle.manifest
    has_agreement = manifest.decoding or (manifest.scores and manifest.task != "regression")
    if min_agreement is not None and not has_agreement:
        raise InputError(
            "A bundle of features or of a regression has no top-1 class to agree on. Remove --min-agreement."
        )
    recipe = manifest.recipe
    runners: dict[Route, Runner | str] = {}
    with ExitStack() as stack:
        if provider not in (None, "cpu"):
            runners[PROVIDER_ROUTES[provider]] = stack.enter_context(open_unchecked(bundle, provider=provider))
        else:
            runners["graph"] = stack.enter_context(cpu_runner(bundle, kernels=False))
        if recipe.fused:
            fused = stack.enter_context(cpu_runner(bundle, kernels=True)) if instruction_set() else None
            runners["kernels"] = fused if fused and fused.kernels else NO_KERNELS
        if recipe.has_engine and "engine" not in runners:
            runners["engine"] = f"the provider is {provider}" if provider else _engine(bundle, stack)
        candidates = []
        for route, runner in runners.items():
            # An FP32 graph on the CPU is the proof that the graph is the model, which no flag may weaken.
            limit = max(min_sqnr, FP32.outputs) if recipe.exact and route in CPU_ROUTES else min_sqnr
            candidates.append(Candidate(title(recipe, route), runner, limit, min_agreement, route))
        yield candidates


def _engine(bundle: Bundle, stack: ExitStack) -> Runner | str:
    try:
        return stack.enter_context(open_unchecked(bundle))
    except UnavailableError as error:
        engine = bundle.manifest.engine
        if engine and (gpu := find_gpu()) and gpu[1] == engine.compute_capability:
            raise  # This is the plan's own GPU, so an engine that does not load is no reason to skip.
        return f"the engine itself was not run, only its graph. {error}"


def affordable(signature: Signature) -> Signature:
    """The signature with its batches cut down to those that the gate runs, so that memory follows the image alone."""
    batch = signature.batch
    most = max(_MOST_PIXELS // math.prod(signature.size), 2, signature.least_rows)
    least = batch.min if batch.min <= most else 1
    return replace(signature, batch=Batch(least, least, min(batch.max, most)))


def cpu_runner(bundle: Bundle, kernels: bool, model: bytes | None = None) -> OnnxRuntimeRunner:
    """The bundle's graph, or another of its signature, for the gate's batches."""
    own = bundle.manifest.signature
    signature = affordable(own)
    if signature.batch.min == own.batch.min:
        signature = own
    elif own.batch.fixed:
        if importlib.util.find_spec("onnx_ir") and importlib.util.find_spec("onnx"):
            model = with_probes(bundle, model, [])
        else:  # A machine that only serves runs the batch that it will serve.
            signature = own
    return CheckRunner(bundle.taking(signature), model=model, kernels=kernels)


def with_probes(bundle: Bundle, model: bytes | None, names: Sequence[str]) -> bytes:
    """The bundle's graph, or another, with these tensors as further outputs and for any batch that its nodes allow."""
    import onnx

    from swin_deploy.exporters.probes import probed

    graph = onnx.load_from_string(model or (bundle.path / MODEL).read_bytes())
    return probed(graph, names, any_batch=not bundle.manifest.signature.holds_batch)


def with_outputs(model: bytes, names: Sequence[str]) -> bytes:
    """A graph with these tensors as further outputs, under their own names. A server has no onnx to edit it with.

    Protobuf merges two messages that follow each other, so this appends a model that has only those outputs.
    """

    def field(number: int, content: bytes) -> bytes:
        encoded = bytearray([number << 3 | 2])
        length = len(content)
        while length > 127:
            encoded.append(length & 127 | 128)
            length >>= 7
        return bytes([*encoded, length]) + content

    outputs = b"".join(field(_GRAPH_OUTPUT, field(_VALUE_NAME, name.encode())) for name in names)
    return model + field(_MODEL_GRAPH, outputs)


def title(recipe: Recipe, route: Route) -> str:
    if route == "engine":
        return ENGINE
    how = {
        "graph": STANDARD if recipe.int8 == "dynamic" else "ONNX Runtime CPU",
        "kernels": "fused kernels",
        "cuda": "ONNX Runtime CUDA",
    }
    return f"{recipe.precision.upper()} graph, {how[route]}"


def batch_notes(paths: Sequence[Candidate], signature: Signature) -> list[str]:
    ran = [path.runner.manifest.signature.batch for path in paths if isinstance(path.runner, Runner)]
    if (most := min(batch.max for batch in ran)) < signature.batch.min:
        return [f"To bound memory, the graph ran on batches of up to {most}, not {signature.batch.min}."]
    return []
