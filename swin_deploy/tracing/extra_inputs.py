"""Deciding which of a model's other inputs have a row for each image, and which the whole batch shares."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from dataclasses import replace

from swin_deploy.eager.module import ForwardPass
from swin_deploy.errors import InputError
from swin_deploy.tracing.trial_images import TrialImages
from swin_deploy.values.guesses import Guess
from swin_deploy.values.signature import Port

_MOST_TRIALS = 16


def with_input_ports(
    forward: ForwardPass, images: TrialImages, stated: Collection[str] | None
) -> tuple[ForwardPass, list[Guess]]:
    """The forward pass with its other inputs in its signature, and what was guessed where nothing was `stated`."""
    examples = forward.examples
    if stated is not None:
        if unknown := [name for name in stated if name not in examples or not examples[name].ndim]:
            raise InputError(
                f"--per-image-inputs names {unknown[0]}, which is not an example input with a first axis. "
                f"The example inputs are: {', '.join(examples) or 'none'}."
            )
        return _with_ports(forward, stated), []
    single_rows = {name for name, array in examples.items() if array.shape[:1] == (1,)}
    batch = forward.signature.batch
    if batch.max == 1 or not any(array.ndim for array in examples.values()):
        return _with_ports(forward, single_rows), []  # With one image, both readings give the same graph.

    per_image = _first_that_runs(forward, images, single_rows)
    readings = [
        f"{name} has a row for each image" if name in per_image else f"{name} is shared by the whole batch"
        for name, array in examples.items()
        if array.ndim
    ]
    return _with_ports(forward, per_image), [Guess(f"{', '.join(readings)} (--per-image-inputs)")]


def _first_that_runs(forward: ForwardPass, images: TrialImages, likely: set[str]) -> set[str]:
    """The reading nearest to `likely` with which the model runs a batch that is as long as none of the examples."""
    lengths = {name: len(array) for name, array in forward.examples.items() if array.ndim}
    rows = next(count for count in itertools.count(2) if count not in lengths.values())
    pixel_values = images.batch(forward.signature.smallest_size, range(rows))
    doubtful = [name for name, length in lengths.items() if length == 1 or length in forward.signature.batch]
    changes = (set(names) for count in range(len(doubtful) + 1) for names in itertools.combinations(doubtful, count))
    for changed in itertools.islice(changes, _MOST_TRIALS):
        try:
            outputs = _with_ports(forward, likely ^ changed).run(pixel_values)
        except InputError:
            continue
        if all(output.shape[:1] == (rows,) for output in outputs.values()):
            return likely ^ changed
    return likely  # The survey will say why the model does not run.


def _with_ports(forward: ForwardPass, per_image: Collection[str]) -> ForwardPass:
    ports = {}
    for name, array in forward.examples.items():
        batched = name in per_image
        ports[name] = Port(array.dtype.name, array.shape[1:] if batched else array.shape, batched)
    return replace(forward, signature=replace(forward.signature, inputs=ports))
