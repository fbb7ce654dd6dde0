"""Simulates a bundle's rounding in PyTorch, to measure how much error rounding alone causes."""

from __future__ import annotations

import copy
from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from swin_deploy.bundle.precision_plan import LayerPlan
from swin_deploy.calibration.scales import LayerScales, symmetric_weights
from swin_deploy.calibration.simulate import QuantisedLinear
from swin_deploy.exporters.packing import integer_weights
from swin_deploy.kernels.contract import GROUP, QUAD
from swin_deploy.making.parts.base import Part, Rounding, bias_of
from swin_deploy.making.swin.weights import Linear
from swin_deploy.support.arrays import Array

# Without VNNI the kernels widen only every second step, which leaves room for fewer levels.
_STEPS = {"avx2": 185, "avx512": 185}
_ALL_STEPS = 255
# With VNNI, an INT8 attention multiplies weights by values in bytes, if its window has at least a block of keys.
_SHARE_STEPS, _VALUE_STEPS, _BLOCK_KEYS = 254, 127, 64


class BundleRounding(Rounding):
    """The arithmetic of one precision plan, as a block's standard operators compute it.

    half: whether the graph's float tensors are FP16.
    scales: those of the calibrated layers. Any other INT8 layer finds its input's scale as it runs.
    """

    def __init__(self, plan: LayerPlan, half: bool = False, scales: dict[str, LayerScales] | None = None) -> None:
        self._plan = plan
        self._half = half
        self._scales = scales or {}
        self._kernels: str | None = None
        self._integer_operators = True
        self._integer_weights: dict[str, tuple[Array, Array]] = {}

    def of_part(self, part: Part, kernels: str | None) -> BundleRounding:
        """The same plan as this part computes it: in these kernels, or else in its standard operators.

        The kernels' int16 rounds about as finely as FP16.
        """
        rounding = copy.copy(self)
        rounding._kernels = kernels
        rounding._integer_operators = part.integer_operators
        return rounding

    def is_exact(self, layers: Iterable[str]) -> bool:
        return not self._half and all(self._plan[name] == "fp32" for name in layers)

    def clipped(self, x: Tensor, layer: str) -> Tensor:
        """A calibrated node's input, within the range that its 256 steps cover."""
        return x.clamp(-128 * self._scales[layer].scale, 127 * self._scales[layer].scale)

    def stored(self, tensor: Tensor) -> Tensor:
        """A norm can magnify the rounding of its input."""
        return _to_half(tensor) if self._half else tensor

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        if layer.name in self._scales and self._scales[layer.name].smoothing:
            return self._calibrated(x, layer)
        if self._plan[layer.name] != "int8":
            y = super().linear(x, layer)
            return y if self.is_exact([layer.name]) else _to_half(y)
        if layer.has_outliers and not self._kernels:
            size = x.abs().amax(-1, True).clamp_(min=layer.least_token_size)
            return F.linear(self.factor(x / size, layer.name).mul_(size), self.weight(layer), bias_of(layer))
        return super().linear(x, layer)

    def weight(self, layer: Linear) -> Tensor:
        if layer.name in self._scales:
            return torch.from_numpy(np.multiply(*symmetric_weights(layer.weight, 0)))
        if self._plan[layer.name] != "int8":
            return super().weight(layer) if self.is_exact([layer.name]) else _to_half(super().weight(layer))
        if layer.name not in self._integer_weights:
            self._integer_weights[layer.name] = integer_weights(layer.weight)
        integers, scale = self._integer_weights[layer.name]
        outputs, inputs = layer.weight.shape
        return torch.from_numpy(np.multiply(integers[:outputs, :inputs], scale[:outputs, None]))

    def factor(self, x: Tensor, layer: str, by_token: bool = True) -> Tensor:
        if layer in self._scales:
            scale = self._scales[layer].scale
            return (self.clipped(x, layer) / scale).round_().mul_(scale)
        if self._plan[layer] != "int8":
            return x if self.is_exact([layer]) else _to_half(x)
        if not self._kernels:
            return _rounded(x, tuple(range(x.ndim)), _ALL_STEPS) if self._integer_operators else x
        steps = _STEPS.get(self._kernels, _ALL_STEPS)
        if not by_token:
            return _rounded(x, tuple(range(1, x.ndim)), steps)
        return torch.cat([_rounded(group, (-1,), steps) for group in x.split(GROUP, -1)], -1)

    def mix(self, shares: Tensor, values: Tensor, layer: str) -> Tensor:
        has_vnni = self._kernels and self._kernels not in _STEPS
        if has_vnni and self._plan[layer] == "int8" and shares.shape[-1] >= _BLOCK_KEYS:
            return _mixed_in_bytes(shares, values)
        return shares @ values

    def _calibrated(self, x: Tensor, layer: Linear) -> Tensor:
        """A shifted input makes the product and the bias large and opposite, so each is rounded by itself."""
        scales = self._scales[layer.name]
        quantised = QuantisedLinear(scales, layer.weight, layer.bias)
        x = _to_half(quantised.integers(_to_half(x)) * scales.scale)
        product = F.linear(x, _to_half(quantised.weight / scales.scale))
        return _to_half(_to_half(product) + _to_half(quantised.bias))


def _mixed_in_bytes(shares: Tensor, values: Tensor) -> Tensor:
    """`shares @ values`, with a scale for each channel of the values, and for each query's shares of a block of keys.

    What rounding takes from a share is carried to that of the same place in the next quad of keys.
    """
    keys = shares.shape[-1]
    blocks = F.pad(shares, (0, -keys % _BLOCK_KEYS)).unflatten(-1, (-1, _BLOCK_KEYS // QUAD, QUAD))
    step = blocks.amax((-2, -1), True).clamp_(min=1e-30) / _SHARE_STEPS
    totals = (blocks / step).cumsum_(-2).round_()
    shares = totals.diff(dim=-2, prepend=torch.zeros_like(totals[..., :1, :])).mul_(step).flatten(-3)[..., :keys]
    unit = values.abs().amax(-2, True).clamp_(min=1e-15) / _VALUE_STEPS
    return shares @ (values / unit).round_() * unit / shares.sum(-1, True)


def _rounded(x: Tensor, axes: tuple[int, ...], steps: int) -> Tensor:
    """Asymmetric rounding in which zero stays exact, with one scale along these axes."""
    scale = ((x.amax(axes, True).clamp(min=0) - x.amin(axes, True).clamp(max=0)) / steps).clamp_(min=1e-20)
    return (x / scale).round_().mul_(scale)


def _to_half(x: Tensor) -> Tensor:
    """FP16's precision without its range, since the graph keeps in FP32 whatever would not fit."""
    return (x.contiguous().view(torch.int32) + 0x1000).bitwise_and_(~0x1FFF).view(torch.float32)
