"""Running the user's very module, and leaving it as it was.

A copy would not do. A hook that is a closure still writes to the original, so the copy would read a stale tensor.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from swin_deploy.eager.snapshot import Snapshot


class Borrowed:
    """A module that we may run, hook and patch inside `lent`. Each use starts from the state that it came in."""

    def __init__(self, module: nn.Module) -> None:
        self.snapshot = Snapshot(module)
        self._module = module
        self._in_training = [part for part in module.modules() if part.training]
        self._conversions = []
        for tensor in (*module.parameters(), *module.buffers()):
            dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
            if tensor.dtype != dtype or tensor.device.type != "cpu":
                self._conversions.append((tensor, tensor.data, tensor.data.to("cpu", dtype)))

    @contextmanager
    def lent(self) -> Iterator[nn.Module]:
        """The module in evaluation mode, in float32 and on the CPU."""
        try:
            for tensor, _, converted in self._conversions:
                tensor.data = converted if isinstance(tensor, nn.Parameter) else converted.clone()
            for part in self._module.modules():
                part.training = False  # An override of `train` may do what cannot be undone, such as merging weights.
                vars(part).pop("_compiled_call_impl", None)
            yield self._module
        finally:
            for tensor, original, _ in self._conversions:
                tensor.data = original
            self.snapshot.restore()
            for part in self._in_training:  # A scripted module's flag is not among its attributes.
                part.training = True
