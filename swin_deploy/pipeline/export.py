"""Export, step by step: source, static Swin, FP32 graph, precision, backend, gate, bundle."""

from __future__ import annotations

import os
import platform
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx.shape_inference import infer_shapes

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.publish import check_replaceable, staged_bundle
from swin_deploy.bundle.store import MODEL, Bundle, check_not_in_bundle, seal
from swin_deploy.calibration.calibrate import calibrate
from swin_deploy.calibration.network import calibrate_network
from swin_deploy.calibration.scales import LayerScales
from swin_deploy.errors import InputError
from swin_deploy.exporters.graph import emit, signature_of
from swin_deploy.exporters.simplify import check_file, simplify
from swin_deploy.exporters.splice import splice, value_names, without_outputs
from swin_deploy.exporters.tensorrt import Target, choose_target
from swin_deploy.images.feed import Feed
from swin_deploy.parity.admission import gated, gated_network
from swin_deploy.parity.images import with_transform
from swin_deploy.parity.provenance import describe_network, describe_source, remember_source
from swin_deploy.pipeline.graphs import Graphs, Job, write_graphs
from swin_deploy.pipeline.memory import check_memory
from swin_deploy.pipeline.network import survey_source, trace_for, untrue
from swin_deploy.pipeline.rebuild import add_plan
from swin_deploy.pipeline.request import Request, parse_request
from swin_deploy.sources import load_source
from swin_deploy.static.model import pin
from swin_deploy.static.size_range import check_range, pin_range
from swin_deploy.support.progress import log, step
from swin_deploy.values.network import Whole
from swin_deploy.values.options import DEFAULT_MODEL
from swin_deploy.values.sizes import SizeRange
from swin_deploy.version import VERSION

Gate = Callable[[Bundle, bytes | None, dict[str, LayerScales] | None], Bundle]


def export_bundle(model: object, output: str | os.PathLike[str], keywords: dict[str, Any]) -> Bundle:
    keywords = dict(keywords)
    transform = keywords.pop("transform", None)
    request, output = parse_request(keywords), Path(output)
    check_replaceable(output)
    for keyword, path in (
        ("--calibration-cache", request.calibration.calibration_cache),
        ("--timing-cache", request.engine.timing_cache),
    ):
        if path:
            check_not_in_bundle(path, keyword, output)
    target = choose_target(request.engine, request.recipe) if request.builds_plan else None

    export = _export_network if request.whole else _export_swin
    return export(
        DEFAULT_MODEL if model is None else model, transform, request, partial(_publish, output, request, target)
    )


def _export_swin(model: object, transform: object, request: Request, publish: Callable[..., Bundle]) -> Bundle:
    options = request.graph
    with step("Loading the checkpoint"):
        checkpoint = load_source(model, request.overrides, run_code=True, ranged=bool(request.sizes))
    checkpoint = with_transform(checkpoint, transform)
    spec = checkpoint.spec
    for line in (*(f"Assuming: {guess}" for guess in checkpoint.guesses), *checkpoint.left_out_summary):
        log.info("  %s", line)
    # A head that was left out whole leaves a backbone. One that is only in doubt must not vanish unasked.
    if (problem := checkpoint.head_problem) and ("logits" in options.outputs if options.outputs else not problem.deep):
        raise InputError(str(problem))
    if isinstance(size := options.size or spec.size, SizeRange):
        check_range(spec, checkpoint.weights, size)
        check_memory(checkpoint, size.max)
        static = pin_range(spec, checkpoint.weights, size)
    else:
        check_memory(checkpoint, size)
        static = pin(spec, checkpoint.weights, size)
    outputs = options.outputs or ("logits" if spec.classes else "features",)
    if "logits" not in outputs and checkpoint.native.wrapped:
        guess = f"your module hands the image to {checkpoint.native.prefix.rstrip('.')} as it is (--mean, --std)"
        checkpoint = replace(checkpoint, guesses=(*checkpoint.guesses, guess))
    signature = signature_of(static, options.batch, outputs, options.input_type)
    feed = Feed.of(request.limits.check_data, signature, spec.preprocessing)

    job = Job(
        lambda layers: simplify(emit(layers(static), signature, options.opset)),
        partial(calibrate, checkpoint, signature, request.calibration),
        feed,
        request,
    )
    facts = {"preprocessing": spec.preprocessing, "labels": spec.labels, "task": spec.task, "opset": options.opset}
    bundle = publish(
        lambda: write_graphs(job),
        lambda staged, fp32, scales: gated(staged, checkpoint, fp32, scales, feed, request.limits),
        source=describe_source(checkpoint, request.overrides),
        signature=signature,
        **facts,
    )
    if checkpoint.kind == "path" or checkpoint.base:
        remember_source(bundle.manifest.source, checkpoint.name, checkpoint.base)
    return bundle


def _export_network(model: object, transform: object, request: Request, publish: Callable[..., Bundle]) -> Bundle:
    network, found = survey_source(model, request.graph, request.overrides)
    network = with_transform(network, transform)
    for line in (*(f"Assuming: {guess}" for guess in network.guesses), *Whole(found.parts).summary):
        log.info("  %s", line)
    with step("Tracing the rest"):
        traced = trace_for(network, found, request)
    feed = Feed.of(request.limits.check_data, traced.signature, network.preprocessing)
    job = Job(
        lambda layers: infer_shapes(splice(traced, found.cuts, layers, network.preprocessing)),
        partial(calibrate_network, network, found.cuts, traced.signature, request.calibration),
        feed,
        request,
        network.examples,
    )
    parts = (replace(p, values=value_names(found.cuts[p.name])) if p.name in traced.placed else p for p in found.parts)
    facts = {"preprocessing": network.preprocessing, "labels": network.labels, "task": network.task}
    bundle = publish(
        lambda: write_graphs(job),
        lambda staged, fp32, scales: gated_network(
            staged, network, found.cuts, fp32, scales, feed, request.limits, untrue(traced)
        ),
        source=describe_network(
            network, next((cut.spec.version for cut in found.cuts.values() if cut.kind == "block"), 1)
        ),
        signature=traced.signature,
        opset=traced.opset,
        whole=Whole(tuple(parts), traced.choices, network.constants),
        **facts,
    )
    if network.kind == "path":
        remember_source(bundle.manifest.source, network.name)
    return bundle


def _publish(
    output: Path, request: Request, target: Target | None, write: Callable[[], Graphs], gate: Gate, **facts: Any
) -> Bundle:
    """Write the graph, build its plan, and publish the bundle if it passes the gate. `facts` are for the manifest."""
    graphs = write()
    manifest = Manifest(
        precision=request.graph.precision,
        backend=request.graph.backend,
        tools=_tool_versions(),
        min_sqnr=request.min_sqnr,
        sample_min_sqnr=request.min_sqnr,
        kept_in_16_bits=graphs.kept_in_16_bits,
        fused_nodes=bool(graphs.final.functions),
        kept_in_fp32=graphs.kept_in_fp32,
        calibration=graphs.calibration.summary if graphs.calibration else None,
        **facts,
    )
    with staged_bundle(output) as folder:
        bundle, fp32 = Bundle(folder, manifest), graphs.fp32
        scales = graphs.calibration.int8_layers if graphs.calibration else None
        onnx.save(without_outputs(graphs.final, manifest.whole.choices if manifest.whole else ()), folder / MODEL)
        del graphs
        check_file(folder / MODEL, manifest.opset)
        if target:
            bundle = add_plan(bundle, target, request.engine)
        return Bundle(output, seal(gate(bundle, fp32, scales)))


def _tool_versions() -> dict[str, str]:
    return {
        "swin-deploy": VERSION,
        "python": platform.python_version(),
        "numpy": np.__version__,
        "torch": version("torch"),
        "onnx": onnx.__version__,
        "onnxsim": version("onnxsim"),
        "onnxruntime": onnxruntime.__version__,
    }
