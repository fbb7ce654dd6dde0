"""Random values for a model's other inputs. A bundle travels, so it stores these in place of the user's examples."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from swin_deploy.errors import InputError
from swin_deploy.making.whole.eager.forward import ForwardPass, Tensors
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.support.progress import log

_ATTEMPTS = 3


def check_fixed(forward: ForwardPass, fixed: Collection[str]) -> None:
    for name in fixed:
        if name not in forward.examples:
            raise InputError(
                f"--fixed-inputs names {name}, and the example inputs are: {', '.join(forward.examples) or 'none'}."
            )
        example = forward.examples[name]
        if forward.signature.inputs[name].batched and (example != example[:1]).any():
            raise InputError(f"The rows of {name} differ, so it has no one value to fix. Give an example of one row.")


def made_up_inputs(forward: ForwardPass, fixed: Collection[str]) -> Arrays:
    """A value for each input of floats that is not fixed, if the model gives as much with it as with the example."""
    names = [name for name, array in forward.examples.items() if array.dtype.kind == "f" and name not in fixed]
    if not names:
        return {}
    pixel_values = forward.images()
    own = forward.run(pixel_values)
    random = np.random.default_rng(0)
    found: Arrays = {}
    for name in names:
        for _ in range(_ATTEMPTS):
            trial = found | {name: _like(forward.examples[name], random)}
            try:
                outputs = replace(forward, examples=forward.examples | trial).run(pixel_values)
            except InputError:
                continue
            if _shows_as_much(outputs, own):
                found = trial
                break
        else:
            log.warning("The model does not run on random values of %s, so the bundle stores your example.", name)
    return found


def _like(example: Array, random: np.random.Generator) -> Array:
    """Only coarse facts carry over: the power of two below the peak, any negative sign, and being whole numbers."""
    finite = example[np.isfinite(example)]
    peak = float(np.abs(finite).max(initial=0)) or 1.0
    scale = 2.0 ** math.floor(math.log2(peak))
    values = random.uniform(-scale if (finite < 0).any() else 0, scale, example.shape)
    if (finite == np.rint(finite)).all():
        values = np.rint(values)
    return np.asarray(values, example.dtype)


def _shows_as_much(outputs: Tensors, own: Tensors) -> bool:
    """Whether no output has stopped being finite, or become all zero."""
    if outputs.keys() != own.keys():
        return False
    for name, output in outputs.items():
        if own[name].isfinite().all() and not output.isfinite().all():
            return False
        if own[name].any() and not output.any():
            return False
    return True
