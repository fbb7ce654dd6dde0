"""Reading a call of the module, and refusing one that its bundle was not made for."""

from __future__ import annotations

import inspect
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from swin_deploy.bundle.signature import INPUT_NAME
from swin_deploy.errors import InputError
from swin_deploy.making.sources.adapters import takes_argument, without_peft

RETURN_DICT = "return_dict"
# Where a call leaves one of these out or gives None, a transformers model takes it from its config.
FLAGS_OF_CONFIG = (RETURN_DICT, "output_attentions", "output_hidden_states")
_CONSTANTS = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class Arguments:
    """One call. `tensors` has the graph's inputs by name, and `flags` every other argument, with the defaults."""

    tensors: dict[str, Tensor]
    flags: dict[str, Any]


class CallReader:
    """Knows the module's parameters, and the call that was exported: its further `inputs` and its `constants`."""

    def __init__(self, module: nn.Module, inputs: Collection[str], constants: dict[str, Any]) -> None:
        self._signature = inspect.signature(without_peft(module).forward)
        keywords = dict.fromkeys(inputs) | constants
        image = object()
        if takes_argument(module, INPUT_NAME):
            named = self._named((), keywords | {INPUT_NAME: image})
        else:
            named = self._named((image,), keywords)
        self._inputs = {name: name for name in inputs}
        self._inputs[INPUT_NAME] = next(name for name, value in named.items() if value is image)
        self.exported_flags = self._flags(module, named)

    def read(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        named = self._named(args, kwargs)
        for name in self._inputs.values():
            if not isinstance(value := named.get(name), Tensor):
                given = "left out" if value is None else f"a {type(value).__name__}"
                raise InputError(f"The accelerated module takes {name} as a tensor, and it is {given}. Pass a tensor.")
        return Arguments({own: named[name] for own, name in self._inputs.items()}, self._flags(module, named))

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        named: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            kind = self._signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_KEYWORD:
                named |= value
            elif kind is inspect.Parameter.VAR_POSITIONAL:
                named |= {f"{name}[{index}]": item for index, item in enumerate(value)}
            else:
                named[name] = value
        return named

    def _flags(self, module: nn.Module, named: dict[str, Any]) -> dict[str, Any]:
        flags = {name: value for name, value in named.items() if name not in self._inputs.values()}
        config = getattr(module, "config", None)
        if not all(hasattr(config, name) for name in FLAGS_OF_CONFIG):
            return flags
        given = {name: value for name, value in flags.items() if value is not None}
        return {name: getattr(config, name) for name in FLAGS_OF_CONFIG} | given


def check_flags(flags: dict[str, Any], exported: dict[str, Any]) -> None:
    for name in flags | exported:
        if name in flags and name in exported and _are_same(flags[name], exported[name]):
            continue
        value = flags.get(name)
        remedy = "No bundle takes such a value, so leave it out or call the original module."
        if isinstance(value, (*_CONSTANTS, Tensor)):
            shown = "tensor" if isinstance(value, Tensor) else repr(value)
            remedy = f"Give accelerate example_inputs={{{name!r}: {shown}}}, or call the original module."
        raise InputError(
            f"This call has {_shown(name, flags)}, and the accelerated module was made for {_shown(name, exported)}. "
            f"{remedy}"
        )


def _are_same(value: Any, exported: Any) -> bool:
    if type(value) in (tuple, list) and type(value) is type(exported) and len(value) == len(exported):
        return all(map(_are_same, value, exported))
    return value is exported or (type(value) is type(exported) and type(value) in _CONSTANTS and value == exported)


def _shown(name: str, flags: dict[str, Any]) -> str:
    if name not in flags:
        return f"no {name}"
    value = flags[name]
    return f"{name}={value!r}" if isinstance(value, _CONSTANTS) else f"a {type(value).__name__} as {name}"
