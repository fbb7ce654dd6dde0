"""Checking a published bundle."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.samples import read_samples, read_scales
from swin_deploy.bundle.store import Bundle
from swin_deploy.errors import require
from swin_deploy.images.feed import Feed
from swin_deploy.parity import gate
from swin_deploy.parity.provenance import reopen
from swin_deploy.support.progress import step
from swin_deploy.values.checkpoint import Checkpoint
from swin_deploy.values.guesses import basis_of
from swin_deploy.values.network import Network
from swin_deploy.values.options import Depth, Limits, reject_unknown
from swin_deploy.values.recipes import CPU_ROUTES, FP32
from swin_deploy.values.results import BlockResult, ParityReport, StageResult


def verify_bundle(
    bundle: Bundle,
    data: str | os.PathLike[str] | None = None,
    *,
    model: object = None,
    provider: str | None = None,
    layers: bool = False,
    transform: object = None,
    **keywords: Any,
) -> ParityReport:
    """Only `data`, `model` and `layers` need torch and the checkpoint. Limits default to those of the export."""
    manifest = bundle.manifest
    limits, depth = Limits.take(keywords), Depth.take(keywords)
    reject_unknown(keywords)
    limits.check_images(data is not None, "--data")
    feed = Feed.of(None if data is None else Path(data), manifest.signature, depth.applied(manifest.preprocessing))
    eager = data is not None or model is not None or transform is not None
    checkpoint: Any = reopen(bundle, model) if eager or layers else None
    basis = manifest.parity.basis if manifest.parity else None

    min_sqnr = manifest.min_sqnr if limits.min_sqnr is None else limits.min_sqnr
    # A limit that is given beside images is meant for those images.
    sample_limit = min(min_sqnr, manifest.sample_min_sqnr) if eager or limits.min_sqnr is None else min_sqnr
    stages = [
        StageResult(
            "File hashes", "passed", f"the manifest and {len(manifest.files)} files are unchanged", check="files"
        )
    ]
    name, notes = manifest.parity.reference if manifest.parity else "stored outputs", list[str]()
    with gate.bundle_paths(bundle, min_sqnr, limits.min_agreement, provider) as paths:
        sampled = [replace(path, min_sqnr=_sample_limit(manifest, path, sample_limit)) for path in paths]
        stages += gate.compare_with_samples(bundle, sampled)
        compared: list[StageResult] = []
        if checkpoint and eager:
            from swin_deploy.eager.network import NetworkReference
            from swin_deploy.eager.reference import reference_of
            from swin_deploy.parity.images import compare_on_images, with_transform

            checkpoint = with_transform(checkpoint, transform)
            reference = (NetworkReference if manifest.whole else reference_of)(checkpoint, manifest.signature)
            with step(f"Comparing with {reference.name} on {feed.description}"):
                compared, notes = compare_on_images(bundle, checkpoint, reference, paths, feed, limits.min_accuracy)
            name = reference.name
            # The source was opened with the export's settings, so the guesses are the export's.
            basis = basis_of(manifest.source.topical_guesses, reference.own, bool(checkpoint.transform))
        else:
            feed = read_samples(bundle)[0]
        notes += gate.batch_notes(paths, manifest.signature)
    if checkpoint:
        stages += _each_block(bundle, checkpoint)
    stages += compared
    if manifest.half and eager:
        stages.append(gate.check_fp16_range(bundle, feed))
    blocks: list[BlockResult] = []
    if layers and manifest.whole:
        notes.append("For a whole model, the stage of blocks has each part's worst window. No cost is measured.")
    elif checkpoint and layers:
        from swin_deploy.eager.reference import PLAIN
        from swin_deploy.parity.layer_report import MOST_IMAGES, compare_blocks

        kernels = not any(stage.path == "graph" and stage.status == "failed" for stage in stages)
        with step("Comparing block by block"):
            blocks, ran = compare_blocks(bundle, checkpoint, feed, manifest.recipe.tolerance.update, kernels)
        faulty = {name for stage in stages for name in stage.faulty}
        blocks = [replace(block, diverges=block.diverges or block.name in faulty) for block in blocks]
        notes.append(f"Blocks were compared with {PLAIN} on up to {MOST_IMAGES} of the images, in {ran}.")
    return ParityReport(name, feed.description, tuple(stages), tuple(blocks), tuple(notes), basis)


def _sample_limit(manifest: Manifest, path: gate.Candidate, wanted: float) -> float:
    """An FP32 graph keeps its own limit, less the allowance that it may have needed at export."""
    if not (manifest.recipe.exact and path.route in CPU_ROUTES):
        return wanted
    sound = manifest.min_sqnr >= FP32.outputs
    return max(
        wanted, min(manifest.sample_min_sqnr, FP32.outputs) if sound else FP32.outputs - gate.SAMPLE_ALLOWANCE_DB
    )


def _each_block(bundle: Bundle, checkpoint: Checkpoint | Network) -> list[StageResult]:
    require("onnx_ir", "Comparing each block")
    from swin_deploy.calibration.cache import LAYERS_JSON
    from swin_deploy.cuts.survey import survey
    from swin_deploy.parity.parts import check_parts
    from swin_deploy.parity.windows import check_windows

    scales = LAYERS_JSON.validate_json(stored) if (stored := read_scales(bundle)) else None
    with step("Comparing each block, window by window"):
        if isinstance(checkpoint, Network):
            return check_parts(bundle, checkpoint, survey(checkpoint, bundle.manifest.signature).cuts, scales)
        return check_windows(bundle, checkpoint, scales)
