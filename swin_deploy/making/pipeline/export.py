"""One export, step by step: load the model, write its graphs, build any engine, pass the gate, publish the bundle."""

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
from swin_deploy.bundle.store import MODEL, TOKENIZER, Bundle, check_not_in_bundle, seal
from swin_deploy.calibration.tuning_images import ImageSets
from swin_deploy.exporters.enlargement import find_enlargement
from swin_deploy.exporters.simplify import save
from swin_deploy.exporters.tensorrt import Target, choose_target
from swin_deploy.images.feed import Feed
from swin_deploy.making.loading import load_model
from swin_deploy.making.model.model import Model
from swin_deploy.making.options import DEFAULT_MODEL
from swin_deploy.making.parity.cut_feeds import tile_feed
from swin_deploy.making.parity.gate import pass_gate
from swin_deploy.making.parity.stages import Subject
from swin_deploy.making.parity.task_check import check_task_limits
from swin_deploy.making.parity.truth.release import labels_of, pass_on_labels
from swin_deploy.making.pipeline.graphs import Graphs, planned_parts, tunes_on_images, within_limits, write_graphs
from swin_deploy.making.pipeline.rebuild import add_engine
from swin_deploy.making.pipeline.request import Request, parse_request
from swin_deploy.making.whole.opening.modules import starts_with_a_volume
from swin_deploy.serving.runners.samples import write_examples
from swin_deploy.support.allocation import reusing_memory
from swin_deploy.support.heap import return_freed_memory
from swin_deploy.support.progress import log, timed_steps
from swin_deploy.version import VERSION


def export_bundle(model: object, output: str | os.PathLike[str], keywords: dict[str, Any]) -> Bundle:
    keywords = dict(keywords)
    transform = keywords.pop("transform", None)
    request = parse_request(keywords, starts_with_a_volume(model))
    output = Path(output)
    _check_destinations(output, request)
    target = choose_target(request.engine, request.recipe) if request.builds_engine else None

    with reusing_memory(), timed_steps() as seconds:
        return _export(DEFAULT_MODEL if model is None else model, transform, request, target, output, seconds)


def _export(
    source: object, transform: object, request: Request, target: Target | None, output: Path, seconds: dict[str, float]
) -> Bundle:
    """`seconds` fills as the steps end."""
    loaded = load_model(source, request.graph, request.overrides, request.recipe, transform, request.limits.check_data)
    check_task_limits(loaded.task, request.limits)
    return_freed_memory()
    images = _image_sets(loaded, request)
    graphs = write_graphs(loaded, request, images)
    fp32 = graphs.fp32
    scales = graphs.calibration.int8_layers if graphs.calibration else None

    with staged_bundle(output) as folder:

        def bundle_of(graphs: Graphs) -> Bundle:
            return Bundle(folder, _manifest(loaded, request, graphs))

        write_examples(bundle_of(graphs), loaded.examples)
        if loaded.tokenizer:
            (folder / TOKENIZER).write_text(loaded.tokenizer, "utf-8")
        answers = labels_of(bundle_of(graphs), loaded, images.judged, request.truth, request.limits)
        tiles = tile_feed(bundle_of(graphs).manifest, images.judged) if request.truth.tile else None
        graphs = within_limits(graphs, loaded, request, images.tuning, bundle_of)
        bundle = _with_enlargement(bundle_of(graphs), graphs, loaded)
        save(graphs.final, folder / MODEL)
        del graphs  # The gate needs the memory.
        return_freed_memory()
        if target:
            bundle = add_engine(bundle, target, request.engine)
        # With --truth, --min-accuracy is for the last check alone.
        limits = request.limits.model_copy(update={"min_accuracy": None}) if request.truth.truth else request.limits
        bundle = pass_gate(Subject(bundle, loaded, fp32, scales, images.judged, tiles), limits)
        if answers:
            bundle = pass_on_labels(bundle, loaded, answers, request.limits, output)
        return Bundle(output, seal(Bundle(folder, replace(bundle.manifest, seconds=dict(seconds)))))


def _with_enlargement(bundle: Bundle, graphs: Graphs, model: Model) -> Bundle:
    """Edits the graph that ships. A GPU enlarges scores in next to no time, so an engine's graph gets no switch."""
    if not model.full_size_scores:
        return bundle
    found = find_enlargement(graphs.final, model.full_size_scores, switched=not bundle.manifest.recipe.has_engine)
    return Bundle(bundle.path, replace(bundle.manifest, enlargement=found))


def _check_destinations(output: Path, request: Request) -> None:
    check_replaceable(output)
    if cache := request.calibration.calibration_cache:
        check_not_in_bundle(cache, "--calibration-cache", output)
    if cache := request.engine.timing_cache:
        check_not_in_bundle(cache, "--timing-cache", output)


def _image_sets(model: Model, request: Request) -> ImageSets:
    folder = request.calibration.calibration_data
    if folder and not tunes_on_images(model, request.recipe):
        log.warning("This build needs no calibration, so --calibration-data is not used.")
        folder = None
    return ImageSets.of(Feed.of(request.limits.check_data, model.signature, model.preprocessing), folder)


def _manifest(model: Model, request: Request, graphs: Graphs) -> Manifest:
    """All but what the engine's build and the gate add."""
    return Manifest(
        source=model.source,
        signature=model.signature,
        precision=request.graph.precision,
        backend=request.graph.backend,
        opset=graphs.final.opset_imports[""],
        preprocessing=model.preprocessing,
        labels=model.labels,
        tools=_tool_versions(),
        min_sqnr=request.min_sqnr,
        sample_min_sqnr=request.min_sqnr,
        kept_in_fp32=graphs.kept_in_fp32,
        calibration=graphs.calibration.summary if graphs.calibration else None,
        task=model.task,
        whole=model.whole and model.whole.with_rewrites(model.surroundings.frame.rewrites),
        decoding=model.decoding,
        task_limits=request.limits.of_task if model.decoding else {},
        fused_nodes=bool(graphs.final.functions),
        kept_in_16_bits=graphs.kept_in_16_bits,
        plan=planned_parts(model, graphs.layers),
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
