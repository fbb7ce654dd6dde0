"""The module that `accelerate` returns: a copy of the user's, whose `forward` runs the bundle.

As a copy, it has the class, attributes, methods and `state_dict` that a parent may use.
"""

from __future__ import annotations

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from swin_deploy.errors import InputError
from swin_deploy.making.accelerating.arguments import RETURN_DICT, CallReader, check_flags
from swin_deploy.making.accelerating.changes import Unchanged
from swin_deploy.making.accelerating.digests import own_attributes
from swin_deploy.making.accelerating.record import Behaviour
from swin_deploy.making.accelerating.running import TorchRunner
from swin_deploy.making.accelerating.structure import filled

# Their hooks only serve the forward pass that they are in, as weight_norm's and those for `hidden_states` do.
_LIBRARIES_WITH_HOOKS = ("torch", "transformers", "timm")
_CONTAINERS = (dict, list, set, tuple)


def check_can_stand_in(module: nn.Module) -> None:
    if any(isinstance(layer.forward, BundleForward) for layer in module.modules()):
        raise InputError("This module, or one inside it, is accelerated already. Give accelerate the original.")
    if type(module).__call__ is not nn.Module.__call__:
        raise InputError(f"{type(module).__name__} has its own __call__. Move that code into its forward.")
    for path, layer in module.named_modules():
        _check_hooks(path, layer)


def stand_in(
    module: nn.Module, runner: TorchRunner, reader: CallReader, behaviour: Behaviour, weights: str
) -> nn.Module:
    """`weights` is their hash. Objects such as a config stay shared with the original, as its parent may share them."""
    attributes = (value for layer in module.modules() for value in vars(layer).values())
    shared = {id(value): value for value in attributes if not (callable(value) or isinstance(value, _CONTAINERS))}
    # deepcopy refuses a tensor that an earlier call has left with a gradient's history.
    held = (leaf for layer in module.modules() for leaf in tree_leaves(own_attributes(layer)))
    shared |= {id(leaf): leaf.detach() for leaf in held if isinstance(leaf, Tensor) and not leaf.is_leaf}
    with torch.inference_mode(False):
        copied = copy.deepcopy(module, shared)
    for parameter in copied.parameters():
        parameter.requires_grad = False
    for path, name in behaviour.leftovers:  # A parent that reads one must fail, and not get an earlier image's.
        vars(copied.get_submodule(path)).pop(name, None)
    copied.forward = BundleForward(copied, runner, reader, behaviour, weights)
    return copied


class BundleForward:
    """The `forward` of an accelerated module. It has the original's signature, which some parents inspect."""

    def __init__(
        self, module: nn.Module, runner: TorchRunner, reader: CallReader, behaviour: Behaviour, weights: str
    ) -> None:
        self.__signature__ = inspect.signature(module.forward)
        self._module = module
        self._runner = runner
        self._reader = reader
        self._behaviour = behaviour
        self._unchanged = Unchanged(module, weights)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # A compiled parent has to call it as it is.
            return torch.compiler.disable(self._call)(args, kwargs)
        return self._call(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._check_module()
        arguments = self._reader.read(self._module, args, kwargs)
        flags = self._reader.exported_flags
        structure = self._behaviour.result
        if self._behaviour.other_result and arguments.flags.get(RETURN_DICT) is (not flags[RETURN_DICT]):
            flags = flags | {RETURN_DICT: not flags[RETURN_DICT]}
            structure = self._behaviour.other_result
        check_flags(arguments.flags, flags)
        _check_inference(arguments.tensors)
        return filled(structure, arguments.tensors | self._runner.run(arguments.tensors))

    def _check_module(self) -> None:
        """Refuse whatever would make the module's own code give something else than the bundle does."""
        for path, layer in self._module.named_modules():
            if layer.training:
                raise InputError(
                    "The accelerated module is in training mode, and its bundle is only for inference. "
                    "Call .eval() on it or its parent, or train the original module."
                )
            if path:
                _check_hooks(path, layer)
        self._unchanged.check(self._module)


def _check_hooks(path: str, layer: nn.Module) -> None:
    for hook in (*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()):
        function = getattr(hook, "func", hook)
        if not path or (getattr(function, "__module__", None) or "").partition(".")[0] not in _LIBRARIES_WITH_HOOKS:
            raise InputError(
                f"{path or 'The module'} has a forward hook, which a bundle cannot run. Remove it. "
                "Hooks work on the accelerated module itself, and on none of its layers."
            )


def _check_inference(tensors: dict[str, Tensor]) -> None:
    if torch.jit.is_tracing():
        raise InputError("A trace would take an accelerated module's results for constants. Trace the original module.")
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors.values()):
        raise InputError(
            "The input needs gradients, and an accelerated module gives none. "
            "Call it under torch.no_grad(), or use the original module."
        )
