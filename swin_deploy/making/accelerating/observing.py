"""Running the module in PyTorch, to learn what its bundle does not say about a call."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from swin_deploy.bundle.store import Bundle
from swin_deploy.errors import InputError, first_line
from swin_deploy.making.accelerating.arguments import RETURN_DICT, CallReader
from swin_deploy.making.accelerating.digests import digest, own_attributes, settings_digest
from swin_deploy.making.accelerating.record import Behaviour
from swin_deploy.making.accelerating.structure import Structure, filled, structure_of
from swin_deploy.making.sources.borrowing import Borrowed
from swin_deploy.making.whole.eager.forward import ForwardPass, Tensors
from swin_deploy.making.whole.trials.behaviour import first_difference
from swin_deploy.serving.runners.samples import read_examples
from swin_deploy.support.arrays import Array


@dataclass(frozen=True)
class _Run:
    """One call: how it returned its outputs, those outputs, and the hash of the module's settings after it.

    held: for each layer's attribute that then holds tensors, their hash.
    """

    result: Structure
    outputs: Tensors
    settings: str
    held: dict[tuple[str, str], str]


class Observer:
    """Calls a module as its bundle was exported, and leaves it as it was."""

    def __init__(self, module: nn.Module, bundle: Bundle, constants: dict[str, Any], keep: tuple[str, ...]) -> None:
        manifest = bundle.manifest
        self._signature = manifest.signature
        self._forward = ForwardPass(
            Borrowed(module), self._signature, manifest.preprocessing, read_examples(bundle), constants, keep
        )
        self._image = self._forward.images(self._signature.size)
        self._first = _run(self._forward, self._image, _name_among)
        self._flags = CallReader(module, self._signature.inputs, constants).exported_flags

    @property
    def settled_settings(self) -> str:
        """Their hash after a call, in which a block may narrow its window to the map, or keep a mask."""
        return self._first.settings

    def behaviour(self) -> Behaviour:
        try:
            filled(self._first.result, self._first.outputs)
        except Exception as error:
            raise InputError(
                f"The module's result cannot be built again from its tensors ({first_line(error)}). "
                "Return them in tuples, lists, dicts or dataclasses."
            ) from error
        return Behaviour(self._first.result, self._with_other_return_dict(), self._takes_any_batch(), self._leftovers())

    def _with_other_return_dict(self) -> Structure:
        def name_of(value: Any, _: Tensors) -> str | None:
            for name, output in self._first.outputs.items():
                if isinstance(value, Tensor) and torch.equal(value, output):
                    return name
            if not self._forward.keep:
                raise InputError("It returns something that the bundle lacks.")
            return None

        if not isinstance(flag := self._flags.get(RETURN_DICT), bool):
            return None
        other = replace(self._forward, constants=self._forward.constants | {RETURN_DICT: not flag}, keep=())
        with suppress(InputError):  # Such a call is refused when it comes.
            return _run(other, self._image, name_of).result
        return None

    def _takes_any_batch(self) -> bool:
        """Whether a batch may be run in pieces. Export has tested that, unless its graph takes only one batch."""
        if self._signature.mixes_images or not self._signature.batch.fixed:
            return not self._signature.mixes_images
        pixel_values = self._forward.images(seeds=[1, 0, 2])
        pixel_values[0] += 1  # A statistic of the whole batch would hardly differ among like images.
        try:
            together = self._forward.run(pixel_values)
        except InputError:
            return False
        is_first_image = np.array_equal(self._image, pixel_values[1:2])
        alone = self._first.outputs if is_first_image else self._forward.run(pixel_values[1:2])
        if not all(output.ndim for output in together.values()):
            return False
        return not first_difference(alone, {name: output.tensor_split(3)[1] for name, output in together.items()})

    def _leftovers(self) -> list[tuple[str, str]]:
        if not self._first.held:
            return []
        other_image = self._forward.images(self._signature.size, seeds=range(1, len(self._image) + 1))
        other = _run(self._forward, other_image, _name_among).held
        return [place for place, held in self._first.held.items() if other.get(place) != held]


def _name_among(value: Any, outputs: Tensors) -> str | None:
    """None for a value that `keep` leaves out."""
    return next((name for name, output in outputs.items() if output is value), None)


def _run(forward: ForwardPass, pixel_values: Array, name_of: Callable[[Any, Tensors], str | None]) -> _Run:
    results = []
    with forward.observed(pixel_values) as module:
        module.register_forward_hook(lambda _module, _arguments, result: results.append(result))
        outputs = forward.call(module, forward.inputs(pixel_values))
        result = structure_of(results[-1], lambda value: name_of(value, outputs))
        return _Run(result, outputs, settings_digest(module), _held_tensors(module))


def _held_tensors(module: nn.Module) -> dict[tuple[str, str], str]:
    held = {}
    for path, layer in module.named_modules():
        for name, value in own_attributes(layer).items():
            if tensors := [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]:
                held[path, name] = digest(tensors)
    return held
