"""The reference for a whole model: the user's own module, adapters and all."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import nn

from swin_deploy.errors import InputError
from swin_deploy.making.whole.eager.forward import ForwardPass, Tensors, call
from swin_deploy.making.whole.eager.prefix import EarlyCall, Prefix, find_early_calls
from swin_deploy.making.whole.eager.watcher import Watcher
from swin_deploy.support.arrays import Array, Arrays

# Tuning returns to each of its images for every plan that it tries.
_MOST_PREFIXES = 8
_MOST_PREFIX_BYTES = 2**29


class ModuleReference:
    """Runs the user's module on the bundle's example inputs. Every call starts from the state that it came in."""

    own = True

    def __init__(self, name: str, forward: ForwardPass) -> None:
        self.name = name
        self._forward = forward
        self._selects = any(port.after_choice for port in forward.signature.ports.values())
        # If the model selects, `_learn` finds these two before the first plain pass.
        self._early_calls: list[EarlyCall] | None = None
        self._selections: list[str] = []
        # Those of the last plain passes.
        self._prefixes: deque[Prefix] = deque(maxlen=_MOST_PREFIXES)

    def __call__(self, pixel_values: Array) -> Arrays:
        if self._selects and self._early_calls is None:
            self._learn(pixel_values)
        if not self._early_calls:
            return self._arrays(self._forward.run(pixel_values, remember=False))
        while sum(prefix.nbytes for prefix in self._prefixes) > _MOST_PREFIX_BYTES:
            self._prefixes.popleft()
        prefix = Prefix(self._forward, self._early_calls, pixel_values)
        outputs = prefix.record()
        self._prefixes.append(prefix)
        return self._arrays(outputs)

    def following(self, pixel_values: Array, scores: Arrays) -> tuple[Arrays, Arrays]:
        """The outputs when each selection is made from these scores, and the scores that the model had itself."""
        if prefix := next((each for each in self._prefixes if each.stands_in_for(pixel_values)), None):
            outputs, own_scores = self._watched(pixel_values, scores, prefix.replay)
            if list(own_scores) == self._selections:
                return outputs, own_scores
        return self._watched(pixel_values, scores)

    def _learn(self, pixel_values: Array) -> None:
        found: list[EarlyCall] = []
        _, own_scores = self._watched(pixel_values, {}, partial(find_early_calls, found))
        self._early_calls = found
        self._selections = list(own_scores)

    def _watched(
        self, pixel_values: Array, scores: Arrays, prepare: Callable[[nn.Module, Watcher], None] | None = None
    ) -> tuple[Arrays, Arrays]:
        with self._forward.observed(pixel_values) as module:
            watcher = Watcher(module, scores)
            if prepare:
                prepare(module, watcher)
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
        nn.Module.to(self._module, device)  # Its own `to` may return nothing.

    def __call__(self, pixel_values: Array) -> Arrays:
        inputs = {name: tensor.to(self._device) for name, tensor in self._forward.inputs(pixel_values).items()}
        with torch.no_grad():  # `ForwardPass.call` may speed up linear layers, and a benchmark must time PyTorch's own.
            return self._arrays(call(self._module, inputs, self._forward.constants, self._forward.keep))
