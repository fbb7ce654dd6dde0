"""Recording a bundle's source, and finding it again."""

from __future__ import annotations

from swin_deploy.bundle.manifest import Manifest, Source
from swin_deploy.errors import InputError, require
from swin_deploy.values.checkpoint import Checkpoint
from swin_deploy.values.options import Overrides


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
    }
    return Source(
        checkpoint.name,
        checkpoint.sha256,
        spec.version,
        overrides,
        checkpoint.guesses,
        checkpoint.left_out,
        checkpoint.kind,
    )


def reopen_source(manifest: Manifest, model: object = None) -> Checkpoint:
    """Load the checkpoint that a bundle was exported from, or `model` if it has moved."""
    require("torch", "Comparing with the eager model")
    from swin_deploy.sources import load_source

    source = manifest.source
    remedy = "Pass --model with the checkpoint that the bundle was exported from."
    if model is None and source.kind == "live":
        raise InputError(f"The bundle was exported from a live module. {remedy}")
    try:
        checkpoint = load_source(source.name if model is None else model, Overrides.take(dict(source.overrides)))
    except InputError as error:
        raise InputError(f"{error}\n{remedy}") from error
    if checkpoint.sha256 != source.sha256:
        raise InputError(f"{checkpoint.name} holds other weights than the bundle. {remedy}")
    return checkpoint
