"""Pointing to `accelerate` when a model is refused for something outside its Swin."""

from __future__ import annotations

import inspect
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from swin_deploy.bundle.sizes import SizeRange
from swin_deploy.errors import GateError
from swin_deploy.making.parts.finding.by_submodule import find_lookalikes
from swin_deploy.making.whole.eager.forward import Unexportable
from swin_deploy.support.arrays import Size


@contextmanager
def suggesting_accelerate(module: nn.Module, channels: int, size: Size | SizeRange) -> Iterator[None]:
    """Add a line to any refusal of the module's own code. Before the gate, a GateError is such a refusal."""
    try:
        yield
    except (Unexportable, GateError) as error:
        error.args = (f"{error}{accelerate_line(module, channels, size, _culprit(module, error))}",)
        raise


def accelerate_line(module: nn.Module, channels: int, size: Size | SizeRange, culprit: str = "") -> str:
    """A further line for a message. It is empty if the module has no Swin that lies apart from the `culprit`."""
    if not (path := _swin_path(module, channels, culprit)):
        return ""
    name = re.sub(r"\.(\d+)\b", r"[\1]", f"model.{path}")
    sides = repr(str(size)) if isinstance(size, SizeRange) else size[-2:]
    line = f"{name} = swin_deploy.accelerate({name}, size={sides})"
    return f"\nTo speed up only its Swin, and keep the rest in PyTorch: {line}"


def _culprit(module: nn.Module, error: Exception) -> str:
    """The path of the submodule that is the cause, as far as that is known."""
    if isinstance(error, Unexportable) and error.path:
        return error.path
    paths = {id(layer): path for path, layer in module.named_modules()}
    frames = traceback.walk_tb(error.__cause__.__traceback__ if error.__cause__ else None)
    running = [paths[id(owner)] for frame, _ in frames if id(owner := frame.f_locals.get("self")) in paths]
    return running[-1] if running else ""


def _swin_path(module: nn.Module, channels: int, culprit: str) -> str | None:
    """The submodule that takes the image and holds the first block, with any wrappers that add only norms to it."""
    blocks = {path for path, kind in find_lookalikes(module).items() if kind.has_attention}
    steps = next((path for path, _ in module.named_modules() if path in blocks), "").split(".")
    found = None
    for count in range(len(steps) - 1, 0, -1):
        path = ".".join(steps[:count])
        if f"{culprit}.".startswith(f"{path}."):
            break
        inner = module.get_submodule(path)
        if found and (_matrices(inner) > _matrices(module.get_submodule(found)) or not _takes_one_argument(inner)):
            break
        has_stem = any(isinstance(layer, nn.Conv2d) and layer.in_channels == channels for layer in inner.modules())
        if has_stem and _takes_one_argument(inner):
            found = path
    return found


def _matrices(module: nn.Module) -> int:
    return sum(parameter.ndim > 1 for parameter in module.parameters())


def _takes_one_argument(module: nn.Module) -> bool:
    if type(module).forward is nn.Module.forward:  # A ModuleList cannot be called.
        return False
    try:
        inspect.signature(module.forward).bind(None)
    except (TypeError, ValueError):
        return False
    return True
