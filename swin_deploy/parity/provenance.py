"""Recording a bundle's source, and finding it again.

A bundle travels, so it holds only the name of a checkpoint's file. The whole path stays in this user's cache.
"""

from __future__ import annotations

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from swin_deploy.bundle.manifest import Manifest, Source
from swin_deploy.bundle.samples import read_examples
from swin_deploy.bundle.store import Bundle
from swin_deploy.errors import InputError, require
from swin_deploy.images.feed import printable
from swin_deploy.support.textfiles import read_text, write_file
from swin_deploy.values.checkpoint import Checkpoint
from swin_deploy.values.guesses import topic_of
from swin_deploy.values.network import Network
from swin_deploy.values.options import Overrides

_REMEDY = "Pass --model with the checkpoint that the bundle was exported from."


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
    name = _bare(checkpoint.name) if checkpoint.kind == "path" else checkpoint.name
    facts = (checkpoint.guesses, checkpoint.left_out, checkpoint.kind, checkpoint.revision)
    return Source(name, checkpoint.sha256, spec.version, overrides, *facts, tuple(map(topic_of, checkpoint.guesses)))


def describe_network(network: Network, version: int) -> Source:
    name = _bare(network.name) if network.kind == "path" else network.name
    facts = (network.guesses, network.left_out, network.kind, network.revision, tuple(map(topic_of, network.guesses)))
    return Source(name, network.sha256, version, {"dialect": "its own code"}, *facts)


def remember_source(source: Source, place: str, base: str | None = None) -> None:
    """Note where a checkpoint lies, and an adapter's base. Where that cannot be written, `verify` needs --model."""
    with suppress(InputError):
        write_file(_note(source), json.dumps({"place": place, "base": base}).encode())


def without_path(source: Source) -> Source:
    """For a manifest from a release that stored the whole path."""
    if source.kind != "path" or (bare := replace(source, name=_bare(source.name))) == source:
        return source
    remember_source(bare, source.name)
    return bare


def reopen_network(bundle: Bundle, model: object = None) -> Network:
    """As `reopen_source`, for a whole model. It gets the bundle's example inputs and preprocessing."""
    manifest = bundle.manifest
    source, (places, _) = manifest.source, _places(manifest.source, model)
    from swin_deploy.sources.network import load_network

    assert manifest.whole
    problem = InputError(f"{source.title}, which the bundle was exported from, is not to be found here.")
    for place in places:
        own = {"revision": source.revision} if place == source.name and not os.path.exists(source.name) else {}
        try:
            network = load_network(place, Overrides.take({"mean": 0.5, "std": 0.5} | own), run_code=model is not None)
        except InputError as error:
            problem = error
            continue
        if network.sha256 == source.sha256:
            inputs: dict[str, Any] = {"examples": read_examples(bundle), "constants": manifest.whole.constants}
            return replace(
                network, preprocessing=manifest.preprocessing, channels=manifest.signature.channels, **inputs
            )
        problem = InputError(f"{Path(network.name).name} holds other weights than the bundle.")
    raise InputError(f"{problem}\n{_REMEDY}") from problem


def _places(source: Source, model: object) -> tuple[list[Any], str | None]:
    """Where to look for a source, and for an adapter's base."""
    require("torch", "Comparing with the eager model")
    if model is None and source.kind == "live":
        raise InputError(f"The bundle was exported from a live module. {_REMEDY}")
    if model is None and source.kind == "function":
        raise InputError(
            f"The bundle was exported from {source.name}, and a bundle never runs code. Name it with --model."
        )
    noted: dict[str, Any] = {}
    with suppress(InputError):
        noted = read_text(_note(source), json.loads)
    local = [Path(place) for place in (noted.get("place"), source.name) if place and os.path.exists(place)]
    return [model] if model is not None else [source.name] if source.kind == "hub" else local, noted.get("base")


def reopen_source(manifest: Manifest, model: object = None) -> Checkpoint:
    """Load the checkpoint that a bundle was exported from, or `model`. Only the latter can name code to run."""
    source, (places, base) = manifest.source, _places(manifest.source, model)
    from swin_deploy.sources import load_source

    # The bundle has its own preprocessing, so whatever the source's configs say of that is beside the point.
    settings = source.overrides | {"resize": "squash", "mean": 0.5, "std": 0.5}
    problem = InputError(f"{source.title}, which the bundle was exported from, is not to be found here.")
    for place in places:
        stored = isinstance(place, (str, os.PathLike))
        own = {"revision": source.revision} if place == source.name and not os.path.exists(source.name) else {}
        if stored and (model is None or Path(str(place), "adapter_config.json").exists()):
            own["base"] = base
        try:
            checkpoint = load_source(place, Overrides.take(settings | own), run_code=model is not None)
        except InputError as error:
            problem = error
            continue
        if checkpoint.head_problem and "logits" in manifest.signature.outputs:
            raise InputError(f"This bundle's logits are in doubt, so export it again. {checkpoint.head_problem}")
        if checkpoint.sha256 == source.sha256 or _same_but_for_head(checkpoint, source):
            return checkpoint
        problem = InputError(f"{Path(checkpoint.name).name} holds other weights than the bundle.")
    raise InputError(f"{problem}\n{_REMEDY}") from problem


def reopen(bundle: Bundle, model: object = None) -> Checkpoint | Network:
    return reopen_network(bundle, model) if bundle.manifest.whole else reopen_source(bundle.manifest, model)


def _same_but_for_head(checkpoint: Checkpoint, source: Source) -> bool:
    """Earlier releases left out a neck, and at times the head too. The outputs will show if that mattered."""
    for parts in (("neck.",), ("neck.", "head.")) if source.left_out else ():
        weights = {name: array for name, array in checkpoint.weights.items() if not name.startswith(parts)}
        if replace(checkpoint, weights=weights).sha256 == source.sha256:
            return True
    return False


def _bare(path: str) -> str:
    """The dot keeps any release from taking a file's name for a hub's."""
    return f"./{printable(PureWindowsPath(path).name)}"


def _note(source: Source) -> Path:
    key = hashlib.sha256(f"{source.sha256} {source.name}".encode()).hexdigest()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "swin-deploy", "sources", key)
