"""Running the user's very module, and leaving it as it was.

A copy would not do. A hook that is a closure still writes to the original, so the copy would read a stale tensor.
"""

from __future__ import annotations

import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from swin_deploy.making.sources.snapshot import Snapshot


class Borrowed:
    """A module that we may run, hook and patch inside `lent`. Each use starts from the state that it came in."""

    def __init__(self, module: nn.Module) -> None:
        self._snapshot = Snapshot(module)
        self._module = module
        self._in_training = [layer for layer in module.modules() if layer.training]
        self._attributes: list[tuple[nn.Module, dict[str, Any]]] = []
        self._conversions = []
        for tensor in (*module.parameters(), *module.buffers()):
            dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
            if tensor.dtype != dtype or tensor.device.type != "cpu":
                self._conversions.append((tensor, tensor.data, tensor.data.to("cpu", dtype)))

    @property
    def is_converted(self) -> bool:
        """Whether it came in another type than float32, or on another device."""
        return bool(self._conversions)

    def lend_with(self, layer: nn.Module, attributes: dict[str, Any]) -> None:
        """Have one of its layers start each later use with these attributes."""
        self._attributes.append((layer, attributes))

    @contextmanager
    def lent(self) -> Iterator[nn.Module]:
        """The module in evaluation mode, in float32 and on the CPU."""
        try:
            for tensor, _, converted in self._conversions:
                tensor.data = converted if isinstance(tensor, nn.Parameter) else converted.clone()
            for layer in self._module.modules():
                layer.training = False  # An override of `train` may do what cannot be undone, such as merging weights.
                _undo_compiling(layer)
            for layer, attributes in self._attributes:
                vars(layer).update(attributes)
            yield self._module
        finally:
            for tensor, original, _ in self._conversions:
                tensor.data = original
            self._snapshot.restore()
            for layer in self._in_training:  # A scripted module's flag is not among its attributes.
                layer.training = True


def _undo_compiling(layer: nn.Module) -> None:
    """Compiled code cannot be hooked or traced. The snapshot puts it back."""
    attributes = vars(layer)
    attributes.pop("_compiled_call_impl", None)
    if "_orig_mod" in layer._modules:
        attributes["forward"] = layer.get_submodule("_orig_mod").__call__
    elif original := getattr(layer.forward, "_torchdynamo_orig_callable", None):
        is_method = isinstance(layer.forward, types.MethodType)
        attributes["forward"] = types.MethodType(original, layer) if is_method else original
