"""Building a bundle's TensorRT plan on the target, without torch or the checkpoint."""

from __future__ import annotations

import os
import shutil
from dataclasses import replace
from typing import Any

from swin_deploy.bundle.parity_report import ParityError
from swin_deploy.bundle.provenance import without_path
from swin_deploy.bundle.publish import staged_bundle
from swin_deploy.bundle.store import MODEL, PLAN, Bundle, check_not_in_bundle, open_bundle, seal
from swin_deploy.errors import InputError
from swin_deploy.exporters.tensorrt import Target, build_plan, choose_target
from swin_deploy.making.options import EngineOptions
from swin_deploy.making.parity.routes import bundle_paths
from swin_deploy.making.parity.samples import compare_with_samples
from swin_deploy.serving.runners.samples import read_examples
from swin_deploy.support.options import reject_unknown
from swin_deploy.support.progress import step


def rebuild(location: str | os.PathLike[str], keywords: dict[str, Any]) -> Bundle:
    """Replace the plan, gate the new one on the stored samples, and keep the old bundle if it fails."""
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
        for name in old.manifest.files.keys() - {PLAN}:
            shutil.copyfile(old.path / name, folder / name)
        bundle = add_plan(Bundle(folder, old.manifest), target, options)
        with bundle_paths(bundle, old.manifest.sample_min_sqnr) as paths:
            engine = compare_with_samples(bundle, [path for path in paths if path.route == "engine"])
        report = old.manifest.parity
        assert report is not None
        # What was found about the old plan says nothing about the new one.
        report = replace(report, stages=(*(s for s in report.stages if s.path != "engine"), *engine))
        if not report.passed:
            raise ParityError(report, "The bundle is unchanged. Try another TensorRT version, or a higher --precision.")
        manifest = replace(bundle.manifest, parity=report, source=without_path(old.manifest.source))
        return Bundle(old.path, seal(Bundle(folder, manifest)))


def add_plan(bundle: Bundle, target: Target, options: EngineOptions) -> Bundle:
    """Build the plan beside a staged bundle's graph."""
    parts = bundle.manifest.plan
    blocks = None if parts is None else {part.name for part in parts if part.kind == "block"}
    with step(f"Building the {target.flavour} engine for compute capability {target.compute_capability}"):
        signature = bundle.manifest.signature
        plan, engine = build_plan(bundle.path / MODEL, signature, target, options, blocks, read_examples(bundle))
    (bundle.path / PLAN).write_bytes(plan)
    return Bundle(bundle.path, replace(bundle.manifest, engine=engine))
