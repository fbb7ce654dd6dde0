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
from swin_deploy.bundle.samples import write_samples
from swin_deploy.bundle.store import MODEL, Bundle, seal
from swin_deploy.eager.reference import reference_for
from swin_deploy.exporters.graph import signature_of
from swin_deploy.exporters.simplify import check_file
from swin_deploy.exporters.tensorrt import choose_target
from swin_deploy.images.feed import Feed
from swin_deploy.parity import gate
from swin_deploy.parity.source import describe_source
from swin_deploy.pipeline.graphs import Job, write_graphs
from swin_deploy.pipeline.rebuild import add_plan
from swin_deploy.pipeline.request import Request, parse_request
from swin_deploy.runners.onnxruntime import OnnxRuntimeRunner
from swin_deploy.sources import load_source
from swin_deploy.static.model import pin
from swin_deploy.support.progress import log, step
from swin_deploy.values.checkpoint import Checkpoint
from swin_deploy.values.options import DEFAULT_MODEL
from swin_deploy.values.recipes import FP32
from swin_deploy.values.results import ParityError, ParityReport
from swin_deploy.version import VERSION

# Another CPU or GPU rounds differently, so the stored samples may score this much less than at export.
_SAMPLE_ALLOWANCE_DB = 4.0


def export_bundle(model: object, output: str | os.PathLike[str], keywords: dict[str, Any]) -> Bundle:
    request, output = parse_request(keywords), Path(output)
    options = request.graph
    check_replaceable(output)
    target = choose_target(request.engine) if request.builds_plan else None

    with step("Loading the checkpoint"):
        checkpoint = load_source(DEFAULT_MODEL if model is None else model, request.overrides)
    spec = checkpoint.spec
    for line in (*(f"Assuming: {guess}" for guess in checkpoint.guesses), *checkpoint.left_out_summary):
        log.info("  %s", line)
    static = pin(spec, checkpoint.weights, options.size or spec.size)
    outputs = options.outputs or ("logits" if spec.classes else "features")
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
        tools=_tool_versions(),
        min_sqnr=min_sqnr,
        sample_min_sqnr=min_sqnr,
        kept_in_fp32=graphs.kept_in_fp32,
        calibration=graphs.calibration.summary if graphs.calibration else None,
    )
    with staged_bundle(output) as folder:
        bundle, fp32 = Bundle(folder, manifest), graphs.fp32
        onnx.save(graphs.final, folder / MODEL)
        del graphs, static
        check_file(folder / MODEL, options.opset)
        if target:
            bundle = add_plan(bundle, target, request.engine)
        return Bundle(output, seal(_gated(bundle, checkpoint, fp32, feed, request)))


def _gated(bundle: Bundle, checkpoint: Checkpoint, fp32: bytes | None, feed: Feed, request: Request) -> Bundle:
    """The bundle with its stored samples and its parity report, if it passes."""
    manifest = bundle.manifest
    reference = reference_for(checkpoint, feed.signature.size, "logits" in feed.signature.outputs)
    with (
        step(f"Comparing with {reference.name} on {feed.description}"),
        gate.bundle_paths(bundle, manifest.min_sqnr, request.limits.min_agreement) as paths,
    ):
        first = []
        if fp32:
            runner = OnnxRuntimeRunner(bundle, model=fp32, kernels=False, spin=False)
            first = [gate.Candidate("FP32 graph, ONNX Runtime CPU", runner, FP32.outputs, check="model")]
        stages, notes = gate.compare_with_eager(bundle, first + paths, reference, feed)
        if manifest.half:
            stages.append(gate.check_fp16_range(bundle, feed))
        report = ParityReport(reference.name, feed.description, tuple(stages), notes=tuple(notes))
        if not report.passed:
            raise ParityError(report, _remedy(report))
        write_samples(bundle, reference)
        scores = [stage.sqnr for stage in gate.compare_with_samples(bundle, paths) if stage.sqnr is not None]
    sample_limit = min(manifest.min_sqnr, round(min(scores) - _SAMPLE_ALLOWANCE_DB, 1))
    return Bundle(bundle.path, replace(manifest, parity=report, sample_min_sqnr=sample_limit))


def _remedy(report: ParityReport) -> str:
    if report.stages[0].status == "failed":
        return "Nothing was published. The FP32 graph is not the model: look for a wrong guess in `inspect`."
    return (
        "Nothing was published. Judge on real images with --check-data, or use a higher --precision. "
        "To find the block, export with --min-sqnr 0 and run `verify --layers`."
    )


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
