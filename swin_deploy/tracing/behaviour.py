"""Refusing a module whose result for an image depends on more than that image: earlier calls, chance or its batch."""

from __future__ import annotations

import itertools
import random
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swin_deploy.eager.module import ForwardPass, Tensors
from swin_deploy.eager.watcher import Depends, Watcher
from swin_deploy.errors import GateError, InputError
from swin_deploy.tracing.trial_images import TrialImages
from swin_deploy.values.measures import comparable, sqnr
from swin_deploy.values.spec import Array

# Another batch size changes only the order of sums, which leaves far more than this.
_SAME_DB = 60.0
# The share of values that a tipped near tie may change, in an output that follows a selection.
_TIPPED = 0.05
# A counter is tried around a number that is past any threshold, and that every small period divides.
_LATE_COUNT = 720720 * 17 * 19 * 1000
_STATE_REMEDY = "A graph has no memory, so pass that state in with --example-inputs, or remove it."


def check_repeatable(forward: ForwardPass, images: TrialImages) -> None:
    """Run one batch, then another and the first again, without putting the module's state back in between."""
    signature = forward.signature
    first, second = (images.batch(signature.smallest_size, [seed] * signature.batch.min) for seed in (0, 1))
    generators = _generator_states()
    with forward.observed(first) as module:
        watcher = Watcher(module)

        def run(pixel_values: Array) -> Tensors:
            inputs = forward.inputs(pixel_values)
            with watcher.watching(inputs):
                outputs = forward.call(module, inputs)
            for name, output in outputs.items():
                if Depends.EARLIER_CALL in watcher.marks(output):
                    where = f", which {watcher.stale_line} reads" if watcher.stale_line else ""
                    raise GateError(
                        f"The model keeps state: its {name} depends on a tensor from an earlier call{where}. "
                        f"{_STATE_REMEDY}"
                    )
            return {name: output.clone() for name, output in outputs.items()}

        expected = run(first)
        run(second)
        numbers = [(holder, key, holder[key]) for holder, key in forward.borrowed.snapshot.changed_numbers()]
        changed = first_difference(expected, run(first))
        # Other numbers were set only once, as a window is for a small map.
        counters = [(holder, key) for holder, key, value in numbers if holder.get(key, value) != value]
        for (holder, key), count in itertools.product(counters, (_LATE_COUNT - 1, _LATE_COUNT)):
            holder[key] = type(holder[key])(count)
            if not changed and (name := first_difference(expected, run(first))):
                raise GateError(
                    f"The model keeps state: its {name} depends on `{key}`, which changes with every call. "
                    f"{_STATE_REMEDY}"
                )
    if not changed:
        return
    if not first_difference(expected, forward.run(first)):
        raise GateError(f"The model keeps state: its {changed} depends on earlier calls. {_STATE_REMEDY}")
    cause = "randomness, or state that is kept outside the module"
    if _generator_states() != generators:
        cause = "randomness, such as dropout that stays on"
    raise GateError(f"The model's {changed} differs between two calls on the same image. Remove the cause: {cause}.")


def check_images_are_independent(forward: ForwardPass, images: TrialImages) -> None:
    """Compare images by themselves with the same images among others."""
    signature = forward.signature
    size = signature.smallest_size
    rows = max(signature.batch.min, 2)
    # With one row of examples, an image gets the same inputs wherever it stands in the batch.
    first_rows = {name: array[:1] for name, array in forward.examples.items() if signature.inputs[name].batched}
    forward = replace(forward, examples=forward.examples | first_rows)
    one, other = (images.batch(size, [seed]) for seed in (0, 1))
    one_alone, other_alone = (forward.run(image.repeat(signature.batch.min, 0)) for image in (one, other))
    together = forward.run(np.concatenate([other] * (rows - 1) + [one]))
    pairs = [(one_alone, together, -1), (other_alone, together, 0)]
    with suppress(InputError):  # The model may assert that its images are ordinary.
        among_extremes = forward.run(np.concatenate([one] + [images.black_and_white(size)] * (rows - 1)))
        pairs.append((one_alone, among_extremes, 0))

    for alone, among_others, row in pairs:
        for name, port in signature.ports.items():
            if not _same(alone[name][0], among_others[name][row], _TIPPED if port.after_choice else 0):
                flags = "--batch 1, or add --mixes-images if that is meant"
                if signature.inputs:
                    flags += ", or correct --per-image-inputs"
                raise InputError(
                    f"The model mixes the images of a batch: an image's {name} changes with the others. "
                    f"Export with {flags}."
                )


def first_difference(expected: Tensors, outputs: Tensors) -> str | None:
    """The name of an output that two runs do not share."""
    names = dict.fromkeys([*expected, *outputs])
    both = expected.keys() & outputs.keys()
    return next((name for name in names if name not in both or not _same(expected[name], outputs[name])), None)


def _same(expected: Tensor, actual: Tensor, tipped: float = 0) -> bool:
    if expected.shape != actual.shape:
        return False
    if not expected.is_floating_point():
        return bool((expected != actual).sum() <= tipped * expected.numel())
    left, right = (tensor.detach().float().nan_to_num(nan=1e30).flatten() for tensor in (expected, actual))
    worst = (left - right).abs().topk(int(tipped * len(left))).indices
    right = right.index_copy(0, worst, left[worst])
    return sqnr(*comparable(left.numpy()[None], right.numpy()[None])) >= _SAME_DB


def _generator_states() -> tuple[Any, ...]:
    return torch.get_rng_state().numpy().tobytes(), str(np.random.get_state()), random.getstate()
