"""Reading a PyTorch call, as a `TorchFunctionMode` is given it."""

from __future__ import annotations

from typing import Any

from torch import Tensor

_NESTED = (tuple, list, dict, slice)


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", "")
    if name == "__get__":  # A property.
        return getattr(func.__self__, "__name__", name)
    return name.removesuffix(".default")


def leaves(*values: Any) -> list[Any]:
    """What nested arguments or results hold. A slice's bounds may be tensors too."""
    found = []
    for value in values:
        if not isinstance(value, _NESTED):
            found.append(value)
        elif isinstance(value, slice):
            found += (value.start, value.stop, value.step)
        elif value:
            found += leaves(*(value.values() if isinstance(value, dict) else value))
    return found


def tensors_in(*values: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(*values) if isinstance(leaf, Tensor)]
