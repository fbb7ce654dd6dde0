"""Holding one copy of the weights, where a trace or a part that was found in it has the very values of a parameter."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import fields, replace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import nn

from swin_deploy.making.model.model import Frame
from swin_deploy.making.parts.base import Part
from swin_deploy.making.parts.from_module.modules import as_array
from swin_deploy.support.arrays import Array

_LEAST_VALUES = 10_000


def sharing_weights(frame: Frame, module: nn.Module) -> Frame:
    """The same frame, with such arrays in the memory of this lent module. This edits its graph."""
    by_shape: dict[tuple[int, ...], list[nn.Parameter]] = defaultdict(list)
    for parameter in module.parameters():
        if type(parameter) is nn.Parameter and parameter.dtype == torch.float32 and parameter.is_contiguous():
            by_shape[tuple(parameter.shape)].append(parameter)

    def in_module(array: object) -> Array | None:
        if not (isinstance(array, np.ndarray) and array.dtype == np.float32 and array.size >= _LEAST_VALUES):
            return None
        tensor = torch.tensor(array)
        return next((as_array(each) for each in by_shape[array.shape] if torch.equal(each, tensor)), None)

    def shared(part: Part) -> Part:
        found: dict[str, Any] = {field.name: in_module(getattr(part, field.name)) for field in fields(part)}
        return replace(part, **{name: array for name, array in found.items() if array is not None})

    for name, value in frame.model.graph.initializers.items():
        if value.const_value is not None and (array := in_module(value.const_value.numpy())) is not None:
            value.const_value = ir.Tensor(array, name=name)
    return replace(frame, parts={name: shared(part) for name, part in frame.parts.items()})
