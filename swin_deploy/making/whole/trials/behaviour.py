"""Refusing a module whose result for an image depends on more than that image: earlier calls, chance or its batch."""

from __future__ import annotations

import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swin_deploy.errors import GateError, InputError
from swin_deploy.images.preprocess import normalise
from swin_deploy.images.synthetic import extreme_images
from swin_deploy.making.sources.snapshot import Snapshot
from swin_deploy.making.whole.eager.forward import ForwardPass, Tensors, Unexportable
from swin_deploy.making.whole.eager.watcher import Depends, Watcher
from swin_deploy.support.arrays import Array
from swin_deploy.support.sqnr import comparable, sqnr

# Another batch size changes only the order of sums, which leaves far more than this.
_SAME_DB = 60.0
# As a share of its size, the most that rounding changes an output which hardly depends on the image.
_ROUNDING = 1e-5
# The share of values that a tipped near tie may change, in an output that follows a selection.
_TIPPED = 0.05
# A counter is tried around a number that is past any threshold, and that every small period divides.
_LATE_COUNT = 720720 * 1000
_STATE_REMEDY = "A graph has no memory, so pass that state in with --example-inputs, or remove it."


def check_repeatable(forward: ForwardPass) -> None:
    """Run one batch, then another and the first again, without putting the module's state back in between."""
    first, second = (forward.images(seeds=[seed] * forward.signature.batch.min) for seed in (0, 1))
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
        # Some attributes are set once, as a block's window is for a small map. Those have settled by now.
        settled = Snapshot(module, parameters=False)
        changed = first_difference(expected, run(first))
        if not changed:
            _check_later_calls(settled, lambda: first_difference(expected, run(first)))
            return
    if not first_difference(expected, forward.run(first)):
        raise GateError(f"The model keeps state: its {changed} depends on earlier calls. {_STATE_REMEDY}")
    cause = "randomness, or state that is kept outside the module"
    if _generator_states() != generators:
        cause = "randomness, such as dropout that stays on"
    raise GateError(f"The model's {changed} differs between two calls on the same image. Remove the cause: {cause}.")


def _check_later_calls(settled: Snapshot, changed_output: Callable[[], str | None]) -> None:
    """Advance whatever changes with every call, such as a counter, and see whether an output then differs."""
    for count in (_LATE_COUNT - 1, _LATE_COUNT):
        aged = settled.age(count)
        if aged and (name := changed_output()):
            variables = "` or `".join(dict.fromkeys(aged))
            raise GateError(
                f"The model keeps state: its {name} depends on `{variables}`, which changes with every call. "
                f"{_STATE_REMEDY}"
            )


def check_images_are_independent(forward: ForwardPass) -> None:
    """Compare ordinary and extreme images by themselves with the same images among each other."""
    signature = forward.signature
    # With one row of examples, an image gets the same inputs wherever it stands in the batch.
    first_rows = {name: array[:1] for name, array in forward.examples.items() if signature.inputs[name].batched}
    forward = replace(forward, examples=forward.examples | first_rows)
    tried = list(forward.images(seeds=[0, 1]))
    ordinary_count = len(tried)
    alone = [forward.run(np.stack([image] * signature.batch.min)) for image in tried]
    extremes = np.stack(extreme_images(signature.smallest_size, signature.channels))
    for image in normalise(extremes, forward.preprocessing):
        with suppress(InputError):  # The model may assert that its images are ordinary.
            alone.append(forward.run(np.stack([image] * signature.batch.min)))
            tried.append(image)

    rows = min(max(signature.batch.min, len(tried)), signature.batch.max)
    for start in range(0, len(tried) - 1, rows - 1):
        chosen = [(start + row) % len(tried) for row in range(rows)]
        together = forward.run(np.stack([tried[index] for index in chosen]))
        for row, index in enumerate(chosen):
            for name, port in signature.ports.items():
                own = alone[index][name][0]
                if _unchanged(own, together[name][row], alone[index - 1][name][0]):
                    continue
                is_extreme = index >= ordinary_count  # Nearly flat images are full of near ties.
                if port.after_choice and (is_extreme or _same(own, together[name][row], _TIPPED)):
                    # Another batch size may tip a near tie. Among copies of itself, an image is rounded as here.
                    among_copies = forward.run(np.stack([tried[index]] * rows))
                    if _unchanged(among_copies[name][row], together[name][row], alone[index - 1][name][0]):
                        continue
                raise _mixing(name, bool(signature.inputs))


def _mixing(output: str, has_other_inputs: bool) -> InputError:
    flags = "--batch 1, or add --mixes-images if that is meant"
    if has_other_inputs:
        flags += ", or correct --per-image-inputs"
    return Unexportable(
        f"The model mixes the images of a batch: an image's {output} changes with the others. Export with {flags}."
    )


def _unchanged(expected: Tensor, actual: Tensor, of_another_image: Tensor) -> bool:
    """As `_same`, and the error must also be small beside what differs between two images."""
    if not _same(expected, actual):
        return False
    if not expected.is_floating_point() or expected.shape != of_another_image.shape:
        return True
    error, variation, size = (
        float(tensor.nan_to_num(0, 0, 0).double().norm())
        for tensor in (actual - expected, of_another_image - expected, expected)
    )
    return error <= max(variation * 10 ** (-_SAME_DB / 20), size * _ROUNDING)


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
