"""Deciding which of a model's other inputs have a row for each image, and which of their lengths vary."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace

from swin_deploy.bundle.guesses import Guess
from swin_deploy.bundle.lengths import Length
from swin_deploy.bundle.signature import Port
from swin_deploy.errors import InputError
from swin_deploy.making.options import AskedLength, GraphOptions
from swin_deploy.making.sources.adapters import without_peft
from swin_deploy.making.sources.hub_configs import ENCODER_DECODER
from swin_deploy.making.whole.eager.forward import ForwardPass, Unexportable
from swin_deploy.making.whole.opening.hints import has_model_type, is_of_transformers
from swin_deploy.making.whole.opening.loaded_module import LoadedModule
from swin_deploy.support.arrays import Arrays

_MOST_TRIALS = 16
_TOKENS = ("decoder_input_ids", "decoder_inputs_embeds", "labels")


def check_has_tokens(loaded: LoadedModule) -> None:
    """Without any, a decoder of transformers fails with a message that says it was given too much."""
    module = without_peft(loaded.original)
    needs_tokens = is_of_transformers(module) and has_model_type(module, "vision-encoder-decoder")
    if needs_tokens and loaded.examples.keys().isdisjoint(_TOKENS):
        raise Unexportable(ENCODER_DECODER)


def lengthened(examples: Arrays, options: GraphOptions) -> Arrays:
    """An example of length 1 is repeated to 2 along the axis that is to vary, which the tracer needs."""
    result = dict(examples)
    for asked in options.input_lengths or ():
        if asked.name not in examples or asked.name in (options.fixed_inputs or ()):
            continue
        shape = examples[asked.name].shape
        axis = len(shape) - 1 if asked.axis is None and set(shape) == {1} else asked.axis
        if axis and asked.min == 1 and shape[axis : axis + 1] == (1,):
            result |= {name: array.repeat(2, axis) for name, array in examples.items() if array.shape == shape}
    return result


def with_input_ports(forward: ForwardPass, stated: Collection[str] | None) -> tuple[ForwardPass, list[Guess]]:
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

    per_image = _first_that_runs(forward, single_rows)
    readings = [
        f"{name} has a row for each image" if name in per_image else f"{name} is shared by the whole batch"
        for name, array in examples.items()
        if array.ndim
    ]
    return _with_ports(forward, per_image), [Guess(f"{', '.join(readings)} (--per-image-inputs)")]


def _first_that_runs(forward: ForwardPass, likely: set[str]) -> set[str]:
    """The reading nearest to `likely` with which the model runs a batch that is as long as none of the examples."""
    lengths = {name: len(array) for name, array in forward.examples.items() if array.ndim}
    rows = next(count for count in itertools.count(2) if count not in lengths.values())
    pixel_values = forward.images(seeds=range(rows))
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


def with_lengths(forward: ForwardPass, asked: Sequence[AskedLength]) -> ForwardPass:
    """Axes with the same example length and range share one length. So does an unnamed input of the same shape."""
    examples = forward.examples
    named = {entry.name for entry in asked}
    groups: dict[tuple[int, int, int], dict[tuple[str, int], None]] = {}
    for entry in asked:
        axis = _varying_axis(forward, entry)
        example = examples[entry.name]
        alike = [name for name, array in examples.items() if name not in named and array.shape == example.shape]
        group = groups.setdefault((entry.min, example.shape[axis], entry.max), {})
        group.update(dict.fromkeys((name, axis) for name in (entry.name, *alike)))
    ports = dict(forward.signature.inputs)
    for name, axis in itertools.chain(*groups.values()):
        shape = list(ports[name].shape)
        own_axis = axis - 1 if ports[name].batched else axis
        if own_axis < 0:
            raise InputError(f"The first axis of {name} is the batch. Give its range with --batch.")
        if shape[own_axis] is None:
            raise InputError(f"--input-lengths gives axis {axis} of {name} two ranges. Give it one.")
        shape[own_axis] = None
        ports[name] = replace(ports[name], shape=tuple(shape))
    lengths = tuple(Length(tuple(axes), *bounds) for bounds, axes in groups.items())
    return replace(forward, signature=replace(forward.signature, inputs=ports, lengths=lengths))


def _varying_axis(forward: ForwardPass, asked: AskedLength) -> int:
    if asked.name not in forward.examples:
        raise InputError(
            f"--input-lengths names {asked.name}, and the example inputs are: {', '.join(forward.examples) or 'none'}."
        )
    shape = forward.examples[asked.name].shape
    first = 1 if forward.signature.inputs[asked.name].batched else 0
    # At a length of one, the tracer could not tell the axis from one that broadcasts.
    long_axes = [axis for axis in range(first, len(shape)) if shape[axis] > 1]
    axis = next(iter(long_axes), None) if asked.axis is None else asked.axis
    if axis is None or axis not in long_axes or not asked.min <= shape[axis] <= asked.max:
        raise InputError(
            f"The example of {asked.name} has the shape {shape}. For --input-lengths, give one whose varying axis is "
            f"not the batch, and has a length from {max(asked.min, 2)} to {asked.max}."
        )
    return axis
