"""Loading any Swin as a spec and weights. Nothing after this step knows the source's key layout."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from torch import nn

from swin_deploy.errors import InputError, first_line
from swin_deploy.sources import files
from swin_deploy.sources.architecture import read_architecture
from swin_deploy.sources.guesses import complete_spec
from swin_deploy.sources.hints import Hints
from swin_deploy.sources.hub_configs import folder_hints
from swin_deploy.sources.labels import read_labels
from swin_deploy.sources.layouts import translate
from swin_deploy.sources.live import module_hints
from swin_deploy.sources.microsoft_config import config_hints, yaml_hints
from swin_deploy.values.checkpoint import Checkpoint, Native, SourceKind
from swin_deploy.values.guesses import Guess
from swin_deploy.values.options import MAX_WINDOW, Overrides
from swin_deploy.values.spec import Array, Preprocessing, Spec

__all__ = ["load_source"]


def load_source(source: object, overrides: Overrides | None = None) -> Checkpoint:
    """Load a file, folder, hub name or live module."""
    overrides = overrides or Overrides.take({})
    stated = _stated_hints(overrides)
    local = isinstance(source, (str, os.PathLike)) and Path(source).expanduser().exists()
    kind: SourceKind = "live" if isinstance(source, nn.Module) else "path" if local else "hub"
    if overrides.revision and kind != "hub":
        raise InputError("--revision is for a hub name, and this model is not one. Drop it.")
    if isinstance(source, nn.Module):
        name, contents = f"<live {type(source).__name__}>", files.Contents(dict(source.state_dict()))
    elif isinstance(source, (str, os.PathLike)):
        name = os.fspath(source)
        path = files.locate(name, overrides.revision)
        name = os.path.abspath(os.path.expanduser(name)) if local else name
        contents = files.read(path, overrides.weights)
    else:
        raise InputError(f"A {type(source).__name__} is not a model. Give a path, hub name or nn.Module.")

    found = translate(contents.tensors, overrides.head)
    architecture = read_architecture(found)
    try:
        if isinstance(source, nn.Module):
            hints = module_hints(source, found)
        elif isinstance(contents.config, Mapping) and "MODEL" in contents.config:
            hints = config_hints(contents.config)
        else:
            hints = folder_hints(path.parent, found.layout)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"The config of {name} is not supported: {first_line(error)}.") from error
    if architecture.classes and hints.labels and len(hints.labels) != architecture.classes:
        hints = replace(hints, labels=None, classes=None)  # The head was replaced, and the config was not told.
    spec, guesses = complete_spec(architecture, found, hints | stated)
    if max(stage.window for stage in spec.stages) > MAX_WINDOW or min(s.window for s in spec.stages) < 1:
        raise InputError(f"Windows must have sides of 1 to {MAX_WINDOW}. Check the config or --window.")
    spec = replace(spec, preprocessing=_preprocessing(spec, overrides, guesses))

    weights = architecture.weights
    if "position" in weights:
        weights["position"] = _position_grid(weights["position"], spec)
    module = source if isinstance(source, nn.Module) else None
    return Checkpoint(
        name=name,
        spec=spec,
        weights=weights,
        native=Native(found.layout, found.native, module, found.prefix),
        guesses=(*contents.guesses, *guesses),
        left_out=found.left_out,
        kind=kind,
        revision=path.parent.name if kind == "hub" else None,
    )


def _stated_hints(overrides: Overrides) -> Hints:
    labels = overrides.labels
    return (yaml_hints(overrides.config) if overrides.config else Hints()) | Hints(
        dialect=overrides.dialect,
        built_for=overrides.built_for,
        window=overrides.window,
        pretrained_window=overrides.pretrained_window,
        qk_scale=overrides.qk_scale,
        eps=overrides.norm_eps,
        outer_eps=overrides.norm_eps,
        activation=overrides.activation,
        labels=read_labels(labels) if isinstance(labels, Path) else labels,
    )


def _preprocessing(spec: Spec, overrides: Overrides, guesses: list[str]) -> Preprocessing:
    fields = {"resize", "crop_fraction", "interpolation", "mean", "std"}
    given = overrides.model_dump(include=fields, exclude_none=True)
    if "crop_fraction" in given:
        given.setdefault("resize", "crop")
    result = replace(spec.preprocessing, **given)
    for name in ("mean", "std"):
        values = getattr(result, name)
        if not values or not all(math.isfinite(value) and (name == "mean" or value > 0) for value in values):
            raise InputError(f"Images cannot be normalised with the {name} {values}. Give another with --{name}.")
        if len(values) == spec.channels:
            continue
        if len(values) > 1 and name in given:
            raise InputError(f"--{name} has {len(values)} numbers for {spec.channels} channels.")
        if len(values) > 1:
            guesses.append(Guess(f"all {spec.channels} channels use the average RGB {name} (--{name})", "pixels"))
        given[name] = (sum(values) / len(values),) * spec.channels
    return replace(result, **given)


def _position_grid(position: Array, spec: Spec) -> Array:
    """The absolute position embedding as [channels, rows, columns]."""
    if position.ndim == 4:
        return position[0]
    tokens = position.shape[1]
    grid = (spec.size[0] // spec.patch, spec.size[1] // spec.patch)
    if math.prod(grid) != tokens:
        grid = (math.isqrt(tokens),) * 2
    if math.prod(grid) != tokens:
        raise InputError(
            f"The absolute position embedding has {tokens} rows, which fit no grid of patches. "
            "Give the model's config, or its training size with --built-for."
        )
    return position[0].T.reshape(-1, *grid)
