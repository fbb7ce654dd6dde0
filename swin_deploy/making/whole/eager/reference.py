"""The reference for a whole model: the user's own module, adapters and all."""

from __future__ import annotations

import copy

import numpy as np
import torch

from swin_deploy.errors import InputError
from swin_deploy.making.whole.eager.forward import ForwardPass, Tensors
from swin_deploy.making.whole.eager.watcher import Watcher
from swin_deploy.support.arrays import Array, Arrays


class ModuleReference:
    """Runs the user's module on the bundle's example inputs. Every call starts from the state that it came in."""

    own = True

    def __init__(self, name: str, forward: ForwardPass) -> None:
        self.name = name
        self._forward = forward

    def __call__(self, pixel_values: Array) -> Arrays:
        return self._arrays(self._forward.run(pixel_values))

    def following(self, pixel_values: Array, scores: Arrays) -> tuple[Arrays, Arrays]:
        """The outputs when each selection is made from these scores, and the scores that the model had itself."""
        with self._forward.observed(pixel_values) as module:
            watcher = Watcher(module, scores)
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
