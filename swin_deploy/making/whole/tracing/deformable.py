"""Tracing torchvision's deformable convolution as one placeholder node, since PyTorch's exporter has no rule for it."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from swin_deploy.making.parts.kinds.deformable_convolution import DOMAIN, OPERATOR
from swin_deploy.making.sources.code_lines import running_line
from swin_deploy.making.whole.eager.calls import name_of
from swin_deploy.making.whole.eager.watcher import Escape, Watcher
from swin_deploy.support.arrays import Array


class DeformableConvolutions(TorchFunctionMode):
    """Stands in for each call. `results` has what they gave, by the number that each placeholder carries."""

    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self.results: list[Array] = []
        self._settings: list[dict[str, Any]] = []
        self._watcher = watcher

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if name_of(func) != "deform_conv2d":
            return func(*args, **kwargs or {})
        x, weight, offsets, shares, bias, *numbers, weighs = args
        if self._watcher.marks(weight, bias):
            raise ValueError("the weights of a deformable convolution depend on an input")
        line = running_line()
        for tensor in (weight, bias):  # The placeholder fixes them, so one that follows a size needs a guard.
            if line and not isinstance(tensor, torch.nn.Parameter):
                self._watcher.escapes.append(Escape(self._watcher.path, line, tensor.clone(), from_input=False))
        numbers = list(map(int, numbers))
        *_, weight_groups, offset_groups = numbers
        rows, columns = (
            np.arange(int(weight.shape[2 + axis])) * numbers[4 + axis] - numbers[2 + axis] for axis in (0, 1)
        )
        settings = {
            "weight": ir.tensor(_dense(weight.detach().numpy(), weight_groups)),
            "bias": ir.tensor(bias.detach().numpy().copy()),
            "taps": ir.tensor(np.array([(row, column) for row in rows for column in columns], np.float32)),
            "strides": numbers[:2],
            "groups": offset_groups,
        }
        self._settings.append(settings)

        def compute() -> Tensor:
            result = func(x, weight, offsets, shares, bias, *numbers, weighs)
            self.results.append(result.detach().numpy().copy())
            return result

        return _Placeholder.apply(len(self.results), compute, x, offsets, *([shares] if weighs else []))

    def complete(self, graph: ir.Graph) -> None:
        """Give each placeholder its settings. They are arrays, which the exporter would not pass on."""
        for number, node in numbered_placeholders(graph).items():
            for each in ir.convenience.convert_attributes(self._settings[number]):
                node.attributes[each.name] = each


def numbered_placeholders(graph: ir.Graph) -> dict[int, ir.Node]:
    return {node.attributes["number"].as_int(): node for node in graph if node.domain == DOMAIN}


class _Placeholder(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, number: int, compute: Any, *planes: Tensor) -> Tensor:
        return compute()

    @staticmethod
    def symbolic(g: Any, number: int, compute: Any, *planes: Any) -> Any:
        return g.op(f"{DOMAIN}::{OPERATOR}", *planes, number_i=number).setType(planes[0].type().with_sizes([None] * 4))


def _dense(weight: Array, groups: int) -> Array:
    """[outputs, taps, channels], with zeros where an output does not read a channel of another group."""
    outputs, members, *_ = weight.shape
    dense = np.zeros((groups, outputs // groups, weight[0, 0].size, groups, members), np.float32)
    for group, own in enumerate(np.split(weight.reshape(outputs, members, -1), groups)):
        dense[group, :, :, group] = own.swapaxes(1, 2)
    return dense.reshape(outputs, -1, groups * members)
