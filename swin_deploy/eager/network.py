"""Running a whole model's own forward pass, with its outputs named and its inputs filled in."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from swin_deploy.eager.watcher import DATA, Watcher
from swin_deploy.errors import InputError, SwinDeployError, first_line
from swin_deploy.values.network import Network
from swin_deploy.values.signature import Signature
from swin_deploy.values.spec import INPUT_NAME, Array, Arrays

# Gets the call's name, the submodule, its own forward pass and the arguments.
Handler = Callable[[str, nn.Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


def fresh(module: nn.Module) -> nn.Module:
    """A copy that shares the parameters. Some blocks keep the window of the last size that they saw."""
    return copy.deepcopy(module, {id(parameter): parameter for parameter in module.parameters()})


def intercepted(module: nn.Module, paths: Iterable[str], handler: Handler) -> nn.Module:
    """A copy in which the handler runs these submodules. The second call of `a.b` in one pass is named `a.b#2`."""
    module, counts = fresh(module), Counter[str]()

    def forward(path: str, part: nn.Module, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        counts[path] += 1
        return handler(f"{path or 'model'}{f'#{counts[path]}' * (counts[path] > 1)}", part, own, args, kwargs)

    for path in paths:
        part = module.get_submodule(path)
        part.forward = functools.partial(forward, path, part, part.forward)
    module.register_forward_pre_hook(lambda *_: counts.clear())
    return module


def inputs_for(network: Network, signature: Signature, pixel_values: Array) -> dict[str, Tensor]:
    """The image, and the examples with as many rows."""
    arrays = {INPUT_NAME: pixel_values, **signature.repeated(network.examples, len(pixel_values))}
    return {name: torch.tensor(array) for name, array in arrays.items()}


def call(module: nn.Module, inputs: dict[str, Tensor], constants: dict[str, Any]) -> dict[str, Tensor]:
    """The image is the argument named `pixel_values`, or else the first."""
    others = inputs | constants
    image = () if INPUT_NAME in inspect.signature(module.forward).parameters else (others.pop(INPUT_NAME),)
    named = list(_flattened(module(*image, **others), ""))
    if not named:
        raise InputError("The model returns no tensor. Return tensors: alone, or in tuples, dicts or dataclasses.")
    if twice := [name for name, count in Counter(name for name, _ in named).items() if count > 1]:
        raise InputError(f"Two of the model's outputs would be named {twice[0]}. Rename one.")
    return dict(named)


def run(
    network: Network, module: nn.Module, inputs: dict[str, Tensor], watcher: Watcher | None = None
) -> dict[str, Tensor]:
    """As `call`, where a failure is the user's to mend."""
    try:
        with torch.no_grad():
            if not watcher:
                return call(module, inputs, network.constants)
            for tensor in inputs.values():
                watcher.mark(tensor, DATA)
            with watcher:
                return call(module, inputs, network.constants)
    except SwinDeployError:
        raise
    except Exception as error:
        rows, _, height, width = inputs[INPUT_NAME].shape
        where = f" in {watcher.stack[-1]}" if watcher and watcher.stack[-1] else ""
        raise InputError(
            f"The model itself fails{where} on a batch of {rows} at {height}x{width} ({type(error).__name__}: "
            f"{first_line(error)}). Choose a --size and --batch that it runs, and give any other inputs with "
            "--example-inputs."
        ) from error


def _flattened(result: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(result, Tensor):
        yield name or "output", result
        return
    items: Iterable[tuple[Any, Any]]
    if isinstance(result, Mapping):
        items = result.items()
    elif dataclasses.is_dataclass(result):
        items = ((field.name, getattr(result, field.name)) for field in dataclasses.fields(result))
    elif hasattr(result, "_fields"):
        items = zip(result._fields, result, strict=True)
    elif isinstance(result, (tuple, list)):
        items, name = zip(itertools.count(), result, strict=False), name or "output"
    elif result is None:
        return
    else:
        raise InputError(
            f"The model's {name or 'output'} is a {type(result).__name__}, and a graph gives only tensors. "
            "Export a module that returns tensors."
        )
    for key, value in items:
        yield from _flattened(value, f"{name}_{key}" if name else str(key))


class NetworkReference:
    """The model as the user runs it, adapters and all, with the bundle's example inputs."""

    own = True

    def __init__(self, network: Network, signature: Signature, device: str = "cpu") -> None:
        self.name = f"{'the live ' * (network.kind in ('live', 'function'))}{type(network.original).__name__}"
        self._network, self._signature, self._device = network, signature, device
        module = network.original if device == "cpu" else copy.deepcopy(network.original).to(device)
        self._for_shape = functools.lru_cache(1)(lambda shape: fresh(module))

    def __call__(self, pixel_values: Array) -> Arrays:
        inputs = inputs_for(self._network, self._signature, pixel_values)
        inputs = {name: tensor.to(self._device) for name, tensor in inputs.items()}
        return self._arrays(run(self._network, self._for_shape(pixel_values.shape), inputs))

    def following(self, pixel_values: Array, scores: Arrays) -> tuple[Arrays, Arrays]:
        """The outputs when every choice is made from these scores, and the scores that the model had itself."""
        module = fresh(self._network.module)
        watcher = Watcher(module, scores)
        outputs = run(self._network, module, inputs_for(self._network, self._signature, pixel_values), watcher)
        return self._arrays(outputs), {key: tensor.float().numpy() for key, tensor in watcher.scores.items()}

    def _arrays(self, outputs: dict[str, Tensor]) -> Arrays:
        if missing := [name for name in self._signature.outputs if name not in outputs]:
            raise InputError(f"For some inputs the model has no output {missing[0]}. Export one batch and one size.")
        return {name: np.array(outputs[name].cpu().numpy()) for name in self._signature.outputs}
