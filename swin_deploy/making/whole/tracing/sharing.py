"""Holding one copy of the weights, where a part that was found in a trace has the very values of a parameter."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from swin_deploy.making.parts.base import Part
from swin_deploy.making.parts.from_module.modules import as_array

_LEAST_VALUES = 10_000


def sharing_weights(parts: dict[str, Part], module: nn.Module) -> dict[str, Part]:
    """The same parts, with such arrays in the memory of this lent module."""
    by_shape: dict[tuple[int, ...], list[nn.Parameter]] = defaultdict(list)
    for parameter in module.parameters():
        if type(parameter) is nn.Parameter and parameter.dtype == torch.float32 and parameter.is_contiguous():
            by_shape[tuple(parameter.shape)].append(parameter)

    def shared(part: Part) -> Part:
        arrays: dict[str, Any] = {}
        for field in fields(part):
            array = getattr(part, field.name)
            if isinstance(array, np.ndarray) and array.dtype == np.float32 and array.size >= _LEAST_VALUES:
                tensor = torch.tensor(array)
                if equal := [parameter for parameter in by_shape[array.shape] if torch.equal(parameter, tensor)]:
                    arrays[field.name] = as_array(equal[0])
        return replace(part, **arrays)

    return {name: shared(part) for name, part in parts.items()}
