"""Simulates a bundle's rounding in PyTorch, to measure how much error rounding alone causes."""

from __future__ import annotations

import copy

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from swin_deploy.bundle.precision_plan import LayerPlan
from swin_deploy.calibration.scales import LayerScales
from swin_deploy.calibration.simulate import QuantisedLinear
from swin_deploy.exporters.packing import integer_weights
from swin_deploy.kernels.contract import GROUP
from swin_deploy.making.parts.base import Rounding
from swin_deploy.making.swin.weights import Linear
from swin_deploy.support.arrays import Array

# Without VNNI the kernels widen only every second step, which leaves room for fewer levels.
_STEPS = {"avx2": 185, "avx512": 185}
_ALL_STEPS = 255


class BundleRounding(Rounding):
    """The arithmetic of one precision plan, as the standard operators compute it.

    half: whether the graph's float tensors are FP16.
    scales: those of the calibrated layers. Any other INT8 layer finds its input's scale as it runs.
    """

    def __init__(self, plan: LayerPlan, half: bool = False, scales: dict[str, LayerScales] | None = None) -> None:
        self._plan = plan
        self._half = half
        self._scales = scales or {}
        self._kernels: str | None = None
        self._integer_weights: dict[str, tuple[Array, Array]] = {}

    def in_kernels(self, instruction_set: str | None) -> BundleRounding:
        """The same plan as these fused kernels compute it. Their int16 rounds about as finely as FP16."""
        rounding = copy.copy(self)
        rounding._kernels = instruction_set
        return rounding

    def is_exact(self, layers: tuple[Linear, ...]) -> bool:
        return not self._half and all(self._plan[layer.name] == "fp32" for layer in layers)

    def stored(self, tensor: Tensor) -> Tensor:
        """A norm can magnify the rounding of its input."""
        return to_half(tensor) if self._half else tensor

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        if layer.name in self._scales:
            return self._calibrated(x, layer)
        if self._plan[layer.name] == "int8":
            return F.linear(self._dynamic_input(x, layer), self._dequantised(layer), _bias(layer))
        if self.is_exact((layer,)):
            return super().linear(x, layer)
        return to_half(F.linear(to_half(x), to_half(torch.from_numpy(layer.weight)), _bias(layer)))

    def _dynamic_input(self, x: Tensor, layer: Linear) -> Tensor:
        if self._kernels:
            steps = activation_steps(self._kernels)
            return torch.cat([_rounded(group, -1, steps) for group in x.split(GROUP, -1)], -1)
        if layer.has_outliers:
            size = x.abs().amax(-1, True).clamp_(min=layer.least_token_size)
            return _rounded(x / size, None, _ALL_STEPS).mul_(size)
        return _rounded(x, None, _ALL_STEPS)

    def _calibrated(self, x: Tensor, layer: Linear) -> Tensor:
        """A shifted input makes the product and the bias large and opposite, so each is rounded by itself."""
        scales = self._scales[layer.name]
        quantised = QuantisedLinear(scales, layer.weight, layer.bias)
        x = to_half(quantised.integers(to_half(x)) * scales.scale)
        product = F.linear(x, to_half(quantised.weight / scales.scale))
        return to_half(to_half(product) + to_half(quantised.bias))

    def _dequantised(self, layer: Linear) -> Tensor:
        if layer.name not in self._integer_weights:
            self._integer_weights[layer.name] = integer_weights(layer.weight)
        integers, scale = self._integer_weights[layer.name]
        outputs, inputs = layer.weight.shape
        return torch.from_numpy(np.multiply(integers[:outputs, :inputs], scale[:outputs, None]))


def activation_steps(kernels: str | None) -> int:
    """How many steps these kernels, or else the standard operators, give an INT8 activation."""
    return _STEPS.get(kernels or "", _ALL_STEPS)


def _bias(layer: Linear) -> Tensor | None:
    return None if layer.bias is None else torch.from_numpy(layer.bias)


def _rounded(x: Tensor, axis: int | None, steps: int) -> Tensor:
    """Asymmetric rounding in which zero stays exact, with one scale along an axis or one for all."""
    low, high = (x.min(), x.max()) if axis is None else (x.amin(axis, True), x.amax(axis, True))
    scale = ((high.clamp(min=0) - low.clamp(max=0)) / steps).clamp_(min=1e-20)
    return (x / scale).round_().mul_(scale)


def to_half(x: Tensor) -> Tensor:
    """FP16's precision without its range, since the graph keeps in FP32 whatever would not fit."""
    return (x.contiguous().view(torch.int32) + 0x1000).bitwise_and_(~0x1FFF).view(torch.float32)
