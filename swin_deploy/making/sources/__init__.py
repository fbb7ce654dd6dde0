"""Loads a Swin from any library as a `Checkpoint`: a spec, and weights under our own names.

`load_source` lists the steps. Nothing after it knows how the source library named its tensors.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from swin_deploy.bundle.guesses import Guess
from swin_deploy.errors import InputError, first_line
from swin_deploy.making.options import MAX_WINDOW, Overrides
from swin_deploy.making.sources.architecture import read_architecture
from swin_deploy.making.sources.buffers import screened
from swin_deploy.making.sources.guesses import complete_spec
from swin_deploy.making.sources.held_statistics import stored_statistics
from swin_deploy.making.sources.hints import Hints
from swin_deploy.making.sources.hub_configs import folder_hints
from swin_deploy.making.sources.labels import read_labels
from swin_deploy.making.sources.layouts import Translation, translate
from swin_deploy.making.sources.live import module_hints
from swin_deploy.making.sources.microsoft_config import config_hints, yaml_hints
from swin_deploy.making.sources.origins import Origin, find_place, open_source
from swin_deploy.making.sources.preprocessing import overridden
from swin_deploy.making.sources.processors import check_reproduced
from swin_deploy.making.sources.timm_config import training_hints
from swin_deploy.making.swin.checkpoint import Checkpoint, Native
from swin_deploy.making.swin.spec import Spec
from swin_deploy.support.arrays import Array

__all__ = ["load_source"]


def load_source(
    source: object, overrides: Overrides | None = None, *, run_code: bool = False, ranged: bool = False
) -> Checkpoint:
    """Load a file, folder, hub name or live module. With `run_code`, the source may also be `file.py:function`.

    `ranged` says that the bundle will take a range of sizes, so its preprocessing neither squashes nor crops.
    """
    overrides = overrides or Overrides.take({})
    stated = _hints_from_flags(overrides)
    place = find_place(source, overrides.revision, run_code)
    origin = open_source(place, overrides)
    stored = None if origin.module is not None else stored_statistics(origin.contents.tensors)
    unused = (*(overrides.unused or ()), *(stored.paths if stored else ()))
    tensors, buffer_guesses = screened(origin.contents.tensors, unused)
    found = translate(tensors, overrides.head, judged=origin.module is not None)
    architecture = read_architecture(found)
    try:
        hints = _hints_from_source(origin, found)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(
            f"The config of {place.name} is not supported: {first_line(error)}. "
            "Try --outputs model, which runs the model's own code."
        ) from error

    problem = None if found.head_key else found.head_problem
    stale_labels = architecture.classes and hints.labels and len(hints.labels) != architecture.classes
    if problem or stale_labels:
        hints = replace(hints, labels=None, classes=None)  # The head was replaced, but the config was not updated.
    if problem and stated.labels:
        raise InputError(str(problem))
    if stored:
        hints |= stored.hints
    hints |= stated
    spec, guesses = complete_spec(architecture, found, hints, ranged)
    if not all(1 <= stage.window <= MAX_WINDOW for stage in spec.stages):
        raise InputError(f"Windows must have sides of 1 to {MAX_WINDOW}. Check the config or --window.")
    guesses += _approximate_resize(spec, hints, overrides, ranged)
    spec = replace(spec, preprocessing=overridden(spec.preprocessing, spec.channels, overrides, guesses))

    weights = architecture.weights
    if "position" in weights:
        weights["position"] = _position_grid(weights["position"], spec)
    return Checkpoint(
        name=place.name,
        spec=spec,
        weights=weights,
        native=Native(found.layout, found.native, origin.module, found.prefix, place.module),
        guesses=(*origin.contents.guesses, *place.guesses, *buffer_guesses, *guesses),
        left_out=(*found.left_out, *(key for key in origin.contents.tensors if key not in tensors)),
        kind=place.kind,
        revision=place.revision,
        base=origin.base,
        transform=place.transform,
        processor=hints.processor,
        head_problem=problem,
        doubt=found.head_problem if found.head_key else None,
    )


def _approximate_resize(spec: Spec, hints: Hints, overrides: Overrides, ranged: bool) -> list[Guess]:
    """A backbone's images are fitted to one size, as a whole model's are, if its processor keeps their shapes."""
    is_fitted = hints.exact_in_range and not spec.classes and not ranged
    if not is_fitted:
        check_reproduced(hints, overrides, ranged)
    if not hints.inexact or overrides.resize or (ranged and hints.exact_in_range):
        return []
    remedy = "--shortest-edge, --longest-edge" if ranged else "--resize"
    return [Guess(f"our resize stands in for the processor, which {hints.inexact} ({remedy})", "pixels")]


def _hints_from_source(origin: Origin, found: Translation) -> Hints:
    """What the live module, the checkpoint's own config or the config files beside it state."""
    contents = origin.contents
    if origin.module is not None:
        return module_hints(origin.module, found)
    if isinstance(contents.config, Mapping) and "MODEL" in contents.config:
        return config_hints(contents.config)
    hints = folder_hints(origin.folders[0], found.layout)
    if origin.new_head:
        hints = replace(hints, labels=None, classes=None, task=None)
    for folder in origin.folders[1:]:
        hints |= folder_hints(folder, found.layout)
    return hints | training_hints(contents.arguments or {}, found.layout)


def _hints_from_flags(overrides: Overrides) -> Hints:
    """What the user states. A flag wins over the file that --config names."""
    labels = overrides.labels
    config = yaml_hints(overrides.config) if overrides.config else Hints()
    return config | Hints(
        dialect=overrides.dialect,
        built_for=overrides.built_for,
        window=overrides.window,
        pretrained_window=overrides.pretrained_window,
        qk_scale=overrides.qk_scale,
        eps=overrides.norm_eps,
        outer_eps=overrides.norm_eps,
        activation=overrides.activation,
        pooling=overrides.pooling,
        task=overrides.task,
        labels=read_labels(labels) if isinstance(labels, Path) else labels,
    )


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
