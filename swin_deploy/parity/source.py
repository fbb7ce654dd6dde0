"""Recording a bundle's source, and finding it again.

A bundle travels, so it holds only the name of a checkpoint's file. The whole path stays in this user's cache.
"""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from swin_deploy.bundle.manifest import Manifest, Source
from swin_deploy.errors import InputError, require
from swin_deploy.images.feed import printable
from swin_deploy.support.textfiles import write_file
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
    name = printable(Path(checkpoint.name).name) if checkpoint.kind == "path" else checkpoint.name
    facts = (checkpoint.guesses, checkpoint.left_out, checkpoint.kind, checkpoint.revision)
    return Source(name, checkpoint.sha256, spec.version, overrides, *facts)


def remember_source(checkpoint: Checkpoint, source: Source) -> None:
    """Note where a checkpoint lies. Where that cannot be written, `verify` needs --model."""
    if checkpoint.kind == "path":
        with suppress(InputError):
            write_file(_note(source), os.fsencode(checkpoint.name))


def reopen_source(manifest: Manifest, model: object = None) -> Checkpoint:
    """Load the checkpoint that a bundle was exported from, or `model` if it has moved."""
    require("torch", "Comparing with the eager model")
    from swin_deploy.sources import load_source

    source = manifest.source
    remedy = "Pass --model with the checkpoint that the bundle was exported from."
    if model is None and source.kind == "live":
        raise InputError(f"The bundle was exported from a live module. {remedy}")
    pinned = {"revision": source.revision} if model is None or model == source.name else {}
    problem = InputError(f"{source.title}, which the bundle was exported from, is not to be found here.")
    for place in _places(source) if model is None else [model]:
        try:
            checkpoint = load_source(place, Overrides.take(source.overrides | pinned))
        except InputError as error:
            problem = error
            continue
        if checkpoint.sha256 == source.sha256:
            return checkpoint
        problem = InputError(f"{Path(checkpoint.name).name} holds other weights than the bundle.")
    raise InputError(f"{problem}\n{remedy}") from problem


def _places(source: Source) -> list[object]:
    if source.kind == "hub":
        return [source.name]
    paths = [Path(source.name)]
    with suppress(OSError):
        paths.insert(0, Path(os.fsdecode(_note(source).read_bytes())))
    return [path for path in paths if os.path.exists(path)]


def _note(source: Source) -> Path:
    key = hashlib.sha256(f"{source.sha256} {source.name}".encode()).hexdigest()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "swin-deploy", "sources", key)
