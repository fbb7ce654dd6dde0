"""The loader for a bare Swin: from a checkpoint's tensors to a `Model`."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from swin_deploy.bundle.guesses import topic_of
from swin_deploy.bundle.manifest import Manifest, Source
from swin_deploy.bundle.provenance import find_again, portable_name, remember_source
from swin_deploy.bundle.signature import Signature
from swin_deploy.bundle.sizes import SizeRange
from swin_deploy.errors import InputError
from swin_deploy.making.bare.reference import reference_of, reference_with
from swin_deploy.making.bare.submodules import checkpoint_submodules
from swin_deploy.making.bare.surroundings import CheckpointSurroundings, checkpoint_signature
from swin_deploy.making.model.memory import Footprint
from swin_deploy.making.model.model import Model, Reference
from swin_deploy.making.options import GraphOptions, Overrides
from swin_deploy.making.parts.from_module.submodule import Submodule
from swin_deploy.making.sources import load_source
from swin_deploy.making.sources.transform_reading import as_in_transform
from swin_deploy.making.swin.checkpoint import Checkpoint
from swin_deploy.making.swin.size_range import needed_multiple, stepped
from swin_deploy.support.arrays import Size
from swin_deploy.support.progress import log, step


def load_checkpoint(source: object, options: GraphOptions, overrides: Overrides, transform: object = None) -> Model:
    with step("Loading the checkpoint"):
        checkpoint = load_source(source, overrides, run_code=True, ranged=isinstance(options.size, SizeRange))
    spec = checkpoint.spec
    for line in checkpoint.left_out_summary:
        log.info("  %s", line)
    if problem := checkpoint.head_problem:
        # A head that was left out altogether leaves a backbone. One that is only in doubt must not vanish unasked.
        wants_logits = "logits" in options.outputs if options.outputs else not problem.deep
        if wants_logits:
            raise InputError(str(problem))
    outputs = options.outputs or ("logits" if spec.classes else "features",)
    if "logits" not in outputs and checkpoint.native.wrapped:
        guess = f"your module hands the image to {checkpoint.native.prefix.rstrip('.')} as it is (--mean, --std)"
        checkpoint = replace(checkpoint, guesses=(*checkpoint.guesses, guess))
    size = options.size or spec.size
    if isinstance(size, SizeRange):
        size = stepped(size, options.size_multiple or needed_multiple(spec))
    checkpoint_submodules(spec, checkpoint.weights, size)  # This refuses a size that the source cannot run.
    signature = checkpoint_signature(spec, size, options.batch, outputs, options.input_type)
    settings = as_in_transform(spec.preprocessing, transform or checkpoint.transform, signature, overrides)
    if settings != spec.preprocessing:
        guesses = tuple(guess for guess in checkpoint.guesses if topic_of(guess) != "pixels")
        checkpoint = replace(checkpoint, spec=replace(spec, preprocessing=settings), guesses=guesses)
    model = checkpoint_model(checkpoint, signature, options.opset, overrides)
    if checkpoint.kind == "path" or checkpoint.base:
        remember_source(model.source, checkpoint.name, checkpoint.base)
    return model


def reopen_checkpoint(manifest: Manifest, source: object) -> Model:
    checkpoint = reopen_source(manifest, source)
    # A graph that takes 8-bit pixels normalises them itself.
    spec = replace(checkpoint.spec, preprocessing=manifest.preprocessing)
    return checkpoint_model(replace(checkpoint, spec=spec), manifest.signature, manifest.opset)


def checkpoint_model(
    checkpoint: Checkpoint, signature: Signature, opset: int = 17, overrides: Overrides | None = None
) -> Model:
    spec = checkpoint.spec
    submodules = checkpoint_submodules(spec, checkpoint.weights, signature.sizes or signature.size)
    notes = checkpoint.left_out_summary
    if checkpoint.head_problem:
        notes.append(f"The outputs are features, not logits. {checkpoint.head_problem}")
    return Model(
        submodules=tuple(submodules),
        surroundings=CheckpointSurroundings(spec, checkpoint.weights, submodules, signature, opset),
        signature=signature,
        make_reference=partial(_reference, checkpoint, signature),
        source=describe_source(checkpoint, overrides or Overrides.take({})),
        preprocessing=spec.preprocessing,
        labels=spec.labels,
        task=spec.task,
        footprint=_footprint(checkpoint, submodules, signature.largest_size),
        calibration_subject=subject_of(checkpoint, signature),
        mismatch_advice=partial(_mismatch_advice, checkpoint),
        transform=checkpoint.transform,
        processor=checkpoint.processor,
        notes=tuple(notes),
    )


def describe_source(checkpoint: Checkpoint, given: Overrides) -> Source:
    """Record the resolved settings, so that finding the source again needs no config file and no guess."""
    spec = checkpoint.spec
    overrides = {
        "dialect": spec.dialect.name,
        "weights": given.weights,
        "head": given.head,
        "window": [stage.window for stage in spec.stages],
        "pretrained_window": [stage.pretrained_window for stage in spec.stages],
        "built_for": spec.built_for and list(spec.built_for),
        "qk_scale": spec.qk_scale,
        "norm_eps": spec.eps if spec.eps == spec.outer_eps else None,
        "activation": spec.activation,
        "pooling": spec.pooling,
        "unused": given.unused and list(given.unused),
    }
    return Source(
        name=portable_name(checkpoint.name, checkpoint.kind),
        sha256=checkpoint.sha256,
        version=spec.version,
        overrides=overrides,
        guesses=checkpoint.guesses,
        left_out=checkpoint.left_out,
        kind=checkpoint.kind,
        revision=checkpoint.revision,
        topics=tuple(map(topic_of, checkpoint.guesses)),
    )


def subject_of(checkpoint: Checkpoint, signature: Signature) -> dict[str, Any]:
    """All that a checkpoint's calibrated scales depend on, other than the images."""
    spec = checkpoint.spec
    return {
        "model": checkpoint.sha256,
        "size": list(signature.size),
        "outputs": list(signature.outputs),
        "dialect": spec.dialect.name,
        "windows": [[stage.window, stage.pretrained_window] for stage in spec.stages] + [list(spec.built_for or ())],
        "numerics": [spec.qk_scale, spec.eps, spec.outer_eps, spec.activation],
        "normalisation": spec.preprocessing.normalisation,
    }


def reopen_source(manifest: Manifest, model: object = None) -> Checkpoint:
    """Load the checkpoint that a bundle was exported from, or `model`. Only the latter can name code to run."""
    source = manifest.source

    def load(place: object, revision: str | None, base: str | None) -> Checkpoint | None:
        # The bundle has its own preprocessing, so whatever the source's configs say of that is beside the point.
        settings = source.overrides | {"resize": "squash", "mean": 0.5, "std": 0.5, "revision": revision}
        if isinstance(place, (str, os.PathLike)) and (model is None or Path(place, "adapter_config.json").exists()):
            settings["base"] = base
        checkpoint = load_source(place, Overrides.take(settings), run_code=model is not None)
        if checkpoint.head_problem and "logits" in manifest.signature.outputs:
            raise InputError(f"This bundle's logits are in doubt, so export it again. {checkpoint.head_problem}")
        return checkpoint if checkpoint.sha256 == source.sha256 or _same_but_for_head(checkpoint, source) else None

    return find_again(source, model, load)


def _same_but_for_head(checkpoint: Checkpoint, source: Source) -> bool:
    """Earlier releases left out a neck, and at times the head too. The outputs will show if that mattered."""
    if not source.left_out:
        return False
    for prefixes in (("neck.",), ("neck.", "head.")):
        weights = {name: array for name, array in checkpoint.weights.items() if not name.startswith(prefixes)}
        if replace(checkpoint, weights=weights).sha256 == source.sha256:
            return True
    return False


def _footprint(checkpoint: Checkpoint, submodules: list[Submodule], size: Size) -> Footprint:
    with_grids = []
    grid = size
    for submodule in submodules:
        with_grids.append((submodule, grid))
        grid = submodule.grid_after(grid)
    in_submodules = sum(array.nbytes for submodule in submodules for array in submodule.weights.values())
    return Footprint.of(with_grids, sum(array.nbytes for array in checkpoint.weights.values()) - in_submodules)


def _reference(checkpoint: Checkpoint, signature: Signature, size: Size | None, device: str) -> Reference:
    if size:
        return reference_with(checkpoint, size, signature.kinds, device)
    reference = reference_of(checkpoint, signature)
    if checkpoint.doubt and "logits" in signature.outputs and not reference.own:
        raise InputError(
            f"The logits can be checked only against your module, which does not run at this size. {checkpoint.doubt}"
        )
    return reference


def _mismatch_advice(checkpoint: Checkpoint, reference: Reference) -> str:
    # Any other reference is built from the same guesses as the graph, so they cannot be why the two differ.
    if not reference.own:
        return (
            "Either the weights amplify FP32 rounding, as a V2 logit scale near 100 can, or this is a fault in "
            "swin-deploy; please report it with the output of `inspect`."
        )
    if checkpoint.doubt:
        return f"The graph differs from your module. {checkpoint.doubt.cause}. Use --outputs model."
    if guesses := [guess for guess in checkpoint.guesses if topic_of(guess) == "model"]:
        listed = "; ".join(guesses)
        return f"The graph differs from your module. Use --outputs model, or check these guesses: {listed}."
    return (
        "Your module computes more than a Swin and its head, in hooks, wrappers or changed layers. Use --outputs model."
    )
