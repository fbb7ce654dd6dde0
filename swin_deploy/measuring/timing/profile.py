"""Where a bundle's time goes on the CPU, by the kind of node, as ONNX Runtime's profiler measures it."""

from __future__ import annotations

import json
import statistics
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from swin_deploy.bundle.signature import INPUT_NAME
from swin_deploy.bundle.store import MODEL, Bundle
from swin_deploy.kernels import instruction_set
from swin_deploy.kernels.contract import FLOAT, HALF, OPERATORS
from swin_deploy.serving.runners.onnxruntime import explain_failure, open_session
from swin_deploy.serving.runners.samples import read_examples
from swin_deploy.support.arrays import Array

_RUNS = 5
_KINDS = {
    "Embed": "patch embedding",
    "Attention": "window attention",
    "WindowAttention": "window attention",
    "GatheredAttention": "gathered attention",
    "LayerNorm": "layer norm",
    "ChannelMeans": "channel means",
    "Mlp": "Swin MLP",
    "Merge": "patch merging",
    "Linear": "linear",
    "FeedForward": "feed-forward",
    "Convolution": "convolution",
    "JoinedConvolution": "convolution",
    "RescalingConvolution": "convolution",
    "MeasuringConvolution": "convolution",
    "ConvolutionToPlanes": "convolution",
    "EnlargedConvolution": "convolution of enlarged maps",
    "DeformableConvolution": "deformable convolution",
    "Product": "product of activations",
    "ResizeMap": "resize",
    "ResizePlanes": "resize",
    "GroupNorm": "group norm",
    "NormFactors": "group norm",
    "Rescale": "rescale",
    "LoneGelu": "GELU",
    "Transposition": "transpose",
    "ShortSoftmax": "softmax",
    "DeformableAttention": "deformable attention",
    "MaskedAttention": "plain attention",
}
_OPERATOR_OF = {variant + name: name for name, operator in OPERATORS.items() for variant in operator.variants}


@dataclass(frozen=True)
class KindTime:
    """The nodes of one kind in one run. `fused` ones are our kernels; the others are named by their ONNX operator."""

    kind: str
    fused: bool
    nodes: int
    milliseconds: float
    share: float


def profile(bundle: Bundle, pixel_values: Array, threads: int, kernels: bool = True) -> list[KindTime]:
    """The slowest kind comes first. Each node counts with its median time, and the first run is left out."""
    nodes: dict[tuple[str, bool], list[float]] = defaultdict(list)
    for operator, milliseconds in node_times(bundle, pixel_values, threads, kernels).values():
        nodes[kind_of(operator), operator in _OPERATOR_OF].append(milliseconds)
    total = sum(map(sum, nodes.values())) or 1.0
    kinds = [KindTime(kind, fused, len(own), sum(own), sum(own) / total) for (kind, fused), own in nodes.items()]
    return sorted(kinds, key=lambda each: -each.milliseconds)


def node_times(bundle: Bundle, pixel_values: Array, threads: int, kernels: bool = True) -> dict[str, tuple[str, float]]:
    """Each node's operator and milliseconds, by the node's name."""
    signature = bundle.manifest.signature
    pixel_values = signature.filled(pixel_values)
    feeds = {INPUT_NAME: pixel_values, **signature.repeated(read_examples(bundle), len(pixel_values))}
    fused = bool(bundle.manifest.fused and kernels and instruction_set())
    with tempfile.TemporaryDirectory() as folder:
        session = open_session(
            bundle.path / MODEL, threads=threads, fused=fused, spin=True, profile=Path(folder, "run")
        )
        try:
            for _ in range(1 + _RUNS):
                session.run(None, feeds)
        except Exception as error:
            raise explain_failure(error, pixel_values.shape) from error
        events = json.loads(Path(session.end_profiling()).read_text("utf-8"))
    # A node in a loop runs several times in one run.
    runs = [event["ts"] for event in events if event["name"] == "model_run"]
    times: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(runs))
    operators = {}
    for event in events:
        operator = event.get("args", {}).get("op_name")
        if operator and operator not in ("If", "Loop", "Scan"):  # Their inner nodes have events of their own.
            name = event["name"].removesuffix("_kernel_time")
            operators[name] = operator
            times[name][sum(start <= event["ts"] for start in runs) - 1] += event["dur"] / 1e3
    return {name: (operators[name], statistics.median(own[1:])) for name, own in times.items()}


def kind_of(operator: str) -> str:
    if operator not in _OPERATOR_OF:
        return operator
    name = _OPERATOR_OF[operator]
    bare = name.removeprefix(FLOAT).removeprefix(HALF)
    kind = _KINDS.get(bare, bare)
    if FLOAT + bare not in OPERATORS:
        return kind
    arithmetic = {name: "int8", FLOAT + bare: "fp32", HALF + bare: "fp16"}[name]
    return f"{kind}, {arithmetic}"
