"""Noticing a later change to an accelerated module, which its bundle would not follow. It is cheap for every call."""

from __future__ import annotations

import dataclasses
from argparse import Namespace
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from swin_deploy.errors import InputError
from swin_deploy.making.accelerating.arguments import FLAGS_OF_CONFIG
from swin_deploy.making.accelerating.digests import own_attributes, weights_digest

_FREE_TO_CHANGE = {
    *(*FLAGS_OF_CONFIG, "_output_attentions"),  # They are checked with each call's arguments.
    *("dtype", "id2label", "label2id", "problem_type", "use_cache"),  # They are for saving, a head or a decoder.
    "_attn_implementation_internal",  # All of them compute the same.
    "forward",  # The module's own is replaced by the bundle's.
}


class Unchanged:
    """The layers, settings and weights that a module has now. `weights` is the hash of those."""

    def __init__(self, module: nn.Module, weights: str) -> None:
        self._layers = _layers_of(module)
        self._weights = weights
        owners = {id(owner): (path, owner) for path, owner in reversed(list(_owners(module)))}
        self._settings = [(path, owner, _settings_of(owner)) for path, owner in owners.values()]
        self._note_weights(module)

    def check(self, module: nn.Module) -> None:
        if _layers_of(module) != self._layers:
            raise InputError(
                "A layer of the accelerated module was added, removed or replaced, and its bundle has the old ones. "
                "Make that change first, and then call accelerate."
            )
        for path, owner, settings in self._settings:
            if not _still_has(owner, settings):
                name = next(name for name, value in settings.items() if not _still_has(owner, {name: value}))
                raise InputError(
                    f"The accelerated module has other settings than its bundle, as {_joined(path, name)} has changed. "
                    "Make that change first, and then call accelerate."
                )
        if self._versions_now() != self._versions:
            if weights_digest(module) != self._weights:
                raise InputError(
                    "The accelerated module's weights have changed, and its bundle has the old ones. "
                    "Load or convert the weights first, and then call accelerate."
                )
            self._note_weights(module)

    def _note_weights(self, module: nn.Module) -> None:
        for parameter in module.parameters():
            if type(parameter) is nn.Parameter:
                parameter.__class__ = _CountingParameter
        self._versions = self._versions_now()

    def _versions_now(self) -> list[tuple[int, int]]:
        """What changes when a weight is replaced or written to."""
        held = (
            each for _, layer, _ in self._layers for each in (*layer._parameters.values(), *layer._buffers.values())
        )
        return [(each.data_ptr(), 0 if each.is_inference() else each._version) for each in held if each is not None]


class _CountingParameter(nn.Parameter):
    """Its version also counts writes through `.data`, which is how adapters are merged and averages copied in."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        vars(torch._C.TensorBase)["data"].__set__(self, values)
        torch.autograd.graph.increment_version(self)


def _layers_of(module: nn.Module) -> list[tuple[str, nn.Module, type]]:
    return [(path, layer, type(layer)) for path, layer in module.named_modules()]


def _owners(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Each layer and each config, with its path."""
    for path, layer in module.named_modules():
        yield from _with_configs(path, layer, ())


def _with_configs(path: str, owner: Any, outer: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    yield path, owner
    for name, value in own_attributes(owner).items():
        if _is_config(value) and id(value) not in outer:
            yield from _with_configs(_joined(path, name), value, (*outer, id(value)))


def _is_config(value: Any) -> bool:
    """Any other object, such as a logger or a trainer, may change by itself."""
    kind = type(value)
    is_config = kind in (Namespace, SimpleNamespace) or dataclasses.is_dataclass(kind) or "Config" in kind.__name__
    return is_config and hasattr(value, "__dict__")


def _settings_of(owner: Any) -> dict[str, Any]:
    return {name: _copied(value) for name, value in own_attributes(owner).items() if name not in _FREE_TO_CHANGE}


def _copied(value: Any) -> Any:
    """Containers are copied, and all else is shared. Comparing an object with itself takes no time."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_copied(item) for item in value]
    return value


def _still_has(owner: Any, settings: dict[str, Any]) -> bool:
    try:
        return settings.items() <= vars(owner).items()
    except (RuntimeError, ValueError):  # A tensor or an array was replaced, and the comparison gave another.
        return False


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
