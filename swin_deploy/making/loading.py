"""The two ways from a user's source to a `Model`: for a bare Swin, and for a whole model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from swin_deploy.bundle.recipes import Recipe
from swin_deploy.bundle.store import Bundle
from swin_deploy.errors import InputError
from swin_deploy.making.bare.loader import load_checkpoint, reopen_checkpoint
from swin_deploy.making.model.model import Model
from swin_deploy.making.options import GraphOptions, Overrides
from swin_deploy.making.sources.preprocessing import check_pads
from swin_deploy.making.whole.eager.forward import ForwardFailure
from swin_deploy.making.whole.loader import load_whole_model, reopen_whole_model


def load_model(
    source: object,
    options: GraphOptions,
    overrides: Overrides,
    recipe: Recipe,
    transform: object,
    data: Path | None = None,
) -> Model:
    """Load a source for an export, and refuse one that cannot fit in memory. `data` is the user's images."""
    _check_transform(transform)
    if options.outputs == ("model",):
        model = _on_images_that_it_runs(partial(load_whole_model, source, options, overrides, recipe, transform), data)
    else:
        model = load_checkpoint(source, options, overrides, transform)
    check_pads(model.preprocessing, model.signature, overrides)
    model.footprint.check(model.signature.least_rows)
    model.footprint.announce(model.signature.least_rows)
    return _with_transform(model, transform)


def reopen_model(bundle: Bundle, source: object = None, transform: object = None, data: Path | None = None) -> Model:
    """Load the model that a bundle was exported from, or else `source`, which must have the same weights."""
    _check_transform(transform)
    manifest = bundle.manifest
    if manifest.whole:
        model = _on_images_that_it_runs(partial(reopen_whole_model, bundle, source), data)
    else:
        model = reopen_checkpoint(manifest, source)
    return _with_transform(replace(model, source=manifest.source, preprocessing=manifest.preprocessing), transform)


def _on_images_that_it_runs(load: Callable[[Path | None], Model], data: Path | None) -> Model:
    """Synthetic images alone must not refuse a model."""
    try:
        return load(None)
    except ForwardFailure:
        if not data:
            raise
    return load(data)


def _check_transform(transform: object) -> None:
    if transform is not None and not callable(transform):
        raise InputError(f"transform is a {type(transform).__name__}. Give a function from a PIL image to a tensor.")


def _with_transform(model: Model, transform: object) -> Model:
    """A transform that the caller gives wins over one that their function returned."""
    return replace(model, transform=transform) if callable(transform) else model
