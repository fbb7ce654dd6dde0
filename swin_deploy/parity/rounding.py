"""Each path's rounding, in the eager model. It knows no geometry, so it shows how much error is innocent."""

from __future__ import annotations

import functools
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from swin_deploy.calibration.scales import LayerScales
from swin_deploy.calibration.simulate import QuantisedLinear
from swin_deploy.eager.plain import PlainSwin
from swin_deploy.exporters.packing import integer_weights
from swin_deploy.kernels.contract import FLOAT, GROUP, HALF
from swin_deploy.values.recipes import Recipe
from swin_deploy.values.spec import Arrays, Spec

Linear = Callable[[Tensor, str], Tensor]

# Without VNNI the kernels widen only every second step, which leaves room for fewer levels.
_STEPS = {"avx2": 185, "avx512": 185}


class Rounding:
    """The linear layers of one bundle. `scales` are those of its calibrated layers."""

    def __init__(self, weights: Arrays, spec: Spec, recipe: Recipe, scales: dict[str, LayerScales]) -> None:
        self._weights, self.recipe, self._scales = weights, recipe, scales
        self._gelu = spec.activation == "gelu"
        # Every path runs one half block before any runs the next, and that has two layers.
        self._int8_weight = functools.lru_cache(2)(self._dequantised)

    def prepare(self, model: PlainSwin) -> None:
        """Round the rest of a model as the graph does. A norm can magnify the rounding of its input."""
        if self.recipe.half:
            model.before_norm = _half
            model.weights |= {name: _half(t) for name, t in model.weights.items() if t.ndim != 2}

    def linear(self, kernels: str | None, operator: str = "") -> Linear | None:
        """A layer as these kernels or else the standard operators compute it, or None if nothing is rounded.

        `operator` names the fused node that holds it, if any. int16 rounds about as finely as FP16.
        """
        if self.recipe.layers == "fused" and not (HALF in operator or FLOAT in operator):
            return partial(self._dynamic, kernels=kernels)
        return self._static if self.recipe.half or HALF in operator else None

    def _dynamic(self, x: Tensor, name: str, kernels: str | None) -> Tensor:
        kind = name.rpartition(".")[2]
        if kernels:
            x = torch.cat([_rounded(group, -1, _STEPS.get(kernels, 255)) for group in x.split(GROUP, -1)], -1)
        elif kind in ("fc2", "reduction"):
            size = x.abs().amax(-1, True).clamp_(min=1.0 if kind == "fc2" and self._gelu else 1e-30)
            x = _rounded(x / size, None, 255).mul_(size)
        else:
            x = _rounded(x, None, 255)
        return torch.nn.functional.linear(x, self._int8_weight(name), self._bias(name))

    def _static(self, x: Tensor, name: str) -> Tensor:
        weight = self._weights[f"{name}.weight"]
        if scales := self._scales.get(name):
            # A shifted input makes the product and the bias large and opposite, so each is rounded by itself.
            layer = QuantisedLinear(scales, weight, self._weights.get(f"{name}.bias"))
            operands = (layer.integers(_half(x)) * scales.scale, layer.weight / scales.scale)
            return _half(_half(torch.nn.functional.linear(*map(_half, operands))) + _half(layer.bias))
        return _half(torch.nn.functional.linear(_half(x), _half(torch.from_numpy(weight)), self._bias(name)))

    def _dequantised(self, name: str) -> Tensor:
        weight = self._weights[f"{name}.weight"]
        integers, scale = integer_weights(weight)
        return torch.from_numpy(np.multiply(integers[: len(weight), : weight.shape[1]], scale[: len(weight), None]))

    def _bias(self, name: str) -> Tensor | None:
        return None if (bias := self._weights.get(f"{name}.bias")) is None else torch.from_numpy(bias)


def _rounded(x: Tensor, axis: int | None, steps: int) -> Tensor:
    """Asymmetric rounding in which zero stays exact, with one scale along an axis or one for all."""
    low, high = (x.min(), x.max()) if axis is None else (x.amin(axis, True), x.amax(axis, True))
    scale = ((high.clamp(min=0) - low.clamp(max=0)) / steps).clamp_(min=1e-20)
    return (x / scale).round_().mul_(scale)


def _half(x: Tensor) -> Tensor:
    """FP16's precision without its range, since the graph keeps in FP32 whatever would not fit."""
    return (x.contiguous().view(torch.int32) + 0x1000).bitwise_and_(~0x1FFF).view(torch.float32)
