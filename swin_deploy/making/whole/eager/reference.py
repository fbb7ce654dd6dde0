"""The reference for a whole model: the user's own module, adapters and all."""

from __future__ import annotations

import copy

import numpy as np
import torch

from swin_deploy.errors import InputError
from swin_deploy.making.whole.eager.forward import ForwardPass, Tensors
from swin_deploy.making.whole.eager.prefix import EarlyCall, Prefix, find_early_calls
from swin_deploy.making.whole.eager.watcher import Watcher
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.support.sqnr import comparable, sqnr

# PyTorch takes fused shortcuts in a pass that is not watched, and those round a little differently.
_SAME_DB = 90.0


class ModuleReference:
    """Runs the user's module on the bundle's example inputs. Every call starts from the state that it came in."""

    own = True

    def __init__(self, name: str, forward: ForwardPass) -> None:
        self.name = name
        self._forward = forward
        self._early_calls: list[EarlyCall] | None = None
        # That of the last whole pass.
        self._prefix: Prefix | None = None
        # For each shape at which a replay was tried: the selections that it makes, or None if it is wrong.
        self._replayed_selections: dict[tuple[int, ...], list[str] | None] = {}

    def __call__(self, pixel_values: Array) -> Arrays:
        if not self._early_calls:
            return self._arrays(self._forward.run(pixel_values))
        with self._forward.observed(pixel_values) as module:
            self._record(module, pixel_values)
            return self._arrays(self._forward.call(module, self._forward.inputs(pixel_values)))

    def following(self, pixel_values: Array, scores: Arrays) -> tuple[Arrays, Arrays]:
        """The outputs when each selection is made from these scores, and the scores that the model had itself.

        The early calls are replayed, once a whole pass at that shape has shown that the model needs only their results.
        """
        shape = pixel_values.shape
        if selections := self._replayed_selections.get(shape):
            replayed = self._replayed(pixel_values, scores)
            if replayed and list(replayed[1]) == selections:
                return replayed
        whole = self._whole_pass(pixel_values, scores)
        if self._prefix and shape not in self._replayed_selections:
            replayed = self._replayed(pixel_values, scores)
            is_same = replayed and all(map(_same, whole, replayed))
            self._replayed_selections[shape] = list(whole[1]) if is_same else None
        return whole

    def _whole_pass(self, pixel_values: Array, scores: Arrays) -> tuple[Arrays, Arrays]:
        with self._forward.observed(pixel_values) as module:
            watcher = Watcher(module, scores)
            if self._early_calls is None:
                self._early_calls = []
                find_early_calls(module, watcher, self._early_calls)
            elif self._early_calls and not (self._prefix and self._prefix.covers(pixel_values)):
                self._record(module, pixel_values)
            return self._watched(module, watcher, pixel_values)

    def _replayed(self, pixel_values: Array, scores: Arrays) -> tuple[Arrays, Arrays] | None:
        if not (self._prefix and self._prefix.covers(pixel_values)):
            return None
        with self._forward.borrowed.lent() as module, torch.no_grad():
            watcher = Watcher(module, scores)
            self._prefix.replay(module, watcher)
            try:
                return self._watched(module, watcher, pixel_values)
            except Exception:  # The model misses something that an early call does besides. A whole pass decides.
                return None

    def _record(self, module: torch.nn.Module, pixel_values: Array) -> None:
        assert self._early_calls
        self._prefix = Prefix(self._early_calls, pixel_values)
        self._prefix.record(module)

    def _watched(self, module: torch.nn.Module, watcher: Watcher, pixel_values: Array) -> tuple[Arrays, Arrays]:
        inputs = self._forward.inputs(pixel_values)
        with watcher.watching(inputs):
            outputs = self._forward.call(module, inputs)
        return self._arrays(outputs), {key: tensor.float().numpy() for key, tensor in watcher.scores.items()}

    def _arrays(self, outputs: Tensors) -> Arrays:
        names = self._forward.signature.outputs
        if missing := [name for name in names if name not in outputs]:
            raise InputError(f"For some inputs the model has no output {missing[0]}. Export one batch and one size.")
        return {name: np.array(outputs[name].cpu().numpy()) for name in names}


class TimedModuleReference(ModuleReference):
    """A copy of the module on a device, for benchmarks. It spends no time on restoring the module's state."""

    def __init__(self, name: str, forward: ForwardPass, device: str) -> None:
        super().__init__(name, forward)
        self._device = device
        with forward.borrowed.lent() as module:
            self._module = copy.deepcopy(module)
        torch.nn.Module.to(self._module, device)  # Its own `to` may return nothing.

    def __call__(self, pixel_values: Array) -> Arrays:
        inputs = {name: tensor.to(self._device) for name, tensor in self._forward.inputs(pixel_values).items()}
        with torch.no_grad():
            return self._arrays(self._forward.call(self._module, inputs))


def _same(first: Arrays, second: Arrays) -> bool:
    if list(first) != list(second):
        return False
    return all(sqnr(*comparable(array[None], second[name][None])) >= _SAME_DB for name, array in first.items())
