"""Building a bundle's TensorRT engine on the target, without torch or the checkpoint."""

from __future__ import annotations

import os
import shutil
from dataclasses import replace
from typing import Any

from swin_deploy.bundle.parity_report import ParityError
from swin_deploy.bundle.provenance import without_path
from swin_deploy.bundle.publish import staged_bundle
from swin_deploy.bundle.store import ENGINE, MODEL, Bundle, check_not_in_bundle, open_bundle, seal
from swin_deploy.errors import InputError
from swin_deploy.exporters.tensorrt import Target, build_engine, choose_target
from swin_deploy.making.options import EngineOptions
from swin_deploy.making.parity.routes import bundle_paths
from swin_deploy.serving.runners.checks.proof import unproven
from swin_deploy.serving.runners.checks.stored_samples import compare_with_samples
from swin_deploy.serving.runners.routes import route_of
from swin_deploy.serving.runners.samples import read_examples
from swin_deploy.support.options import reject_unknown
from swin_deploy.support.progress import step


def rebuild(location: str | os.PathLike[str], keywords: dict[str, Any]) -> Bundle:
    """Replace the engine, gate the new one on the stored samples, and keep the old bundle if it fails."""
    options = EngineOptions.take(keywords)
    reject_unknown(keywords)
    old = open_bundle(location)
    if not old.manifest.recipe.has_engine:
        raise InputError(f"{old.path} is for ONNX Runtime and needs no build. Export with --backend tensorrt.")
    if options.timing_cache:
        check_not_in_bundle(options.timing_cache, "--timing-cache")
    if options.engine == "none":
        raise InputError("--engine none builds nothing. Remove it.")
    target = choose_target(options, old.manifest.recipe)
    with staged_bundle(old.path) as folder:
        for name in old.manifest.files.keys() - {ENGINE}:
            shutil.copyfile(old.path / name, folder / name)
        bundle = add_engine(Bundle(folder, old.manifest), target, options)
        with bundle_paths(bundle, old.manifest.sample_min_sqnr) as paths:
            engine = compare_with_samples(bundle, [path for path in paths if path.route.is_engine])
        report = old.manifest.parity
        assert report is not None
        # What was found about the old engine says nothing about the new one.
        stages = (*(stage for stage in report.stages if not route_of(stage).is_engine), *engine)
        report = replace(report, stages=stages, unproven=unproven(old.manifest, stages))
        if not report.passed:
            raise ParityError(report, "The bundle is unchanged. Try another TensorRT version, or a higher --precision.")
        manifest = replace(bundle.manifest, parity=report, source=without_path(old.manifest.source))
        return Bundle(old.path, seal(Bundle(folder, manifest)))


def add_engine(bundle: Bundle, target: Target, options: EngineOptions) -> Bundle:
    """Build the engine beside a staged bundle's graph."""
    manifest = bundle.manifest
    blocks = None if manifest.plan is None else {part.name for part in manifest.plan if part.kind == "block"}
    with step(f"Building the {target.flavour} engine for compute capability {target.compute_capability}"):
        examples = read_examples(bundle)
        serialised, engine = build_engine(
            bundle.path / MODEL, manifest.signature, target, options, blocks, examples, manifest.enlargement
        )
    (bundle.path / ENGINE).write_bytes(serialised)
    return Bundle(bundle.path, replace(manifest, engine=engine))
