"""Export, step by step: source, static Swin, FP32 graph, precision, backend, gate, bundle."""

from __future__ import annotations

import os
import platform
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.publish import check_replaceable, staged_bundle
from swin_deploy.bundle.store import MODEL, Bundle, check_not_in_bundle, seal
from swin_deploy.errors import InputError
from swin_deploy.exporters.graph import signature_of
from swin_deploy.exporters.simplify import check_file
from swin_deploy.exporters.tensorrt import choose_target
from swin_deploy.images.feed import Feed
from swin_deploy.parity.admission import gated
from swin_deploy.parity.images import with_transform
from swin_deploy.parity.source import describe_source, remember_source
from swin_deploy.pipeline.graphs import Job, write_graphs
from swin_deploy.pipeline.memory import check_memory
from swin_deploy.pipeline.rebuild import add_plan
from swin_deploy.pipeline.request import parse_request
from swin_deploy.sources import load_source
from swin_deploy.static.model import pin
from swin_deploy.static.ranges import check_range, pin_range
from swin_deploy.support.progress import log, step
from swin_deploy.values.options import DEFAULT_MODEL
from swin_deploy.values.sizes import SizeRange
from swin_deploy.version import VERSION


def export_bundle(model: object, output: str | os.PathLike[str], keywords: dict[str, Any]) -> Bundle:
    keywords = dict(keywords)
    transform = keywords.pop("transform", None)
    request, output = parse_request(keywords), Path(output)
    options = request.graph
    check_replaceable(output)
    for keyword, path in (
        ("--calibration-cache", request.calibration.calibration_cache),
        ("--timing-cache", request.engine.timing_cache),
    ):
        if path:
            check_not_in_bundle(path, keyword, output)
    target = choose_target(request.engine, request.recipe) if request.builds_plan else None

    with step("Loading the checkpoint"):
        checkpoint = load_source(
            DEFAULT_MODEL if model is None else model, request.overrides, run_code=True, ranged=bool(request.sizes)
        )
    checkpoint = with_transform(checkpoint, transform)
    spec = checkpoint.spec
    for line in (*(f"Assuming: {guess}" for guess in checkpoint.guesses), *checkpoint.left_out_summary):
        log.info("  %s", line)
    # A head that was left out whole leaves a backbone. One that is only in doubt must not vanish unasked.
    if (problem := checkpoint.head_problem) and (options.outputs == "logits" or not (options.outputs or problem.deep)):
        raise InputError(str(problem))
    if isinstance(size := options.size or spec.size, SizeRange):
        check_range(spec, checkpoint.weights, size)
        check_memory(checkpoint, size.max)
        static = pin_range(spec, checkpoint.weights, size)
    else:
        check_memory(checkpoint, size)
        static = pin(spec, checkpoint.weights, size)
    outputs = options.outputs or ("logits" if spec.classes else "features")
    if outputs == "features" and checkpoint.native.wrapped:
        guess = f"your module hands the image to {checkpoint.native.prefix.rstrip('.')} as it is (--mean, --std)"
        checkpoint = replace(checkpoint, guesses=(*checkpoint.guesses, guess))
    signature = signature_of(static, options.batch, outputs, options.input_type)
    feed = Feed.of(request.limits.check_data, signature, spec.preprocessing)

    graphs = write_graphs(Job(checkpoint, static, feed, request))
    min_sqnr = request.recipe.tolerance.outputs if request.limits.min_sqnr is None else request.limits.min_sqnr
    manifest = Manifest(
        source=describe_source(checkpoint, request.overrides),
        signature=signature,
        precision=options.precision,
        backend=options.backend,
        opset=options.opset,
        preprocessing=spec.preprocessing,
        labels=spec.labels,
        task=spec.task,
        tools=_tool_versions(),
        min_sqnr=min_sqnr,
        sample_min_sqnr=min_sqnr,
        kept_in_fp32=graphs.kept_in_fp32,
        calibration=graphs.calibration.summary if graphs.calibration else None,
    )
    with staged_bundle(output) as folder:
        bundle, fp32 = Bundle(folder, manifest), graphs.fp32
        scales = graphs.calibration.int8_layers if graphs.calibration else None
        onnx.save(graphs.final, folder / MODEL)
        del graphs, static
        check_file(folder / MODEL, options.opset)
        if target:
            bundle = add_plan(bundle, target, request.engine)
        manifest = seal(gated(bundle, checkpoint, fp32, scales, feed, request.limits))
    if checkpoint.kind == "path" or checkpoint.base:
        remember_source(manifest.source, checkpoint.name, checkpoint.base)
    return Bundle(output, manifest)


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
