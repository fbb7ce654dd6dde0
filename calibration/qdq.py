"""The INT8 graph for TensorRT: symmetric Q/DQ on both inputs of each calibrated linear layer."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from swin_deploy.calibration.cache import Calibration
from swin_deploy.calibration.scales import LayerScales
from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.layers import FloatLayers
from swin_deploy.static.model import Block, StaticSwin
from swin_deploy.values.recipes import Lowering
from swin_deploy.values.spec import Array

# The norm that feeds each kind of layer in V1.
_NORM_BEFORE = {"qkv": "norm1", "fc1": "norm2", "reduction": "norm"}


class QdqLayers(FloatLayers):
    """Smoothing is folded into the norm or the value weights before a layer, or else is one multiply."""

    def __init__(self, model: StaticSwin, lowering: Lowering, calibration: Calibration) -> None:
        super().__init__(model, lowering)
        self.weights = dict(model.weights)
        self._layers = {name: own for name, own in calibration.int8_layers.items() if f"{name}.weight" in self.weights}
        self._folded: set[str] = set()
        for name, scales in self._layers.items():
            owner, _, kind = name.rpartition(".")
            norm = f"{owner}.{_NORM_BEFORE.get(kind)}"
            if self.spec.version == 1 and f"{norm}.weight" in self.weights:
                self._divide_outputs(norm, np.array(scales.smoothing, np.float32))
            elif kind == "proj":
                self._divide_outputs(f"{owner}.qkv", self._value_divisors(scales))
            else:
                continue
            self._folded.add(name)

    def linear(self, g: Graph, x: str, name: str) -> str:
        if name not in self._layers:
            return super().linear(g, x, name)
        arrays = self._layers[name].quantise(self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))
        return self._multiply(g, self._input(g, x, name), name, *arrays)

    def qkv(self, g: Graph, x: str, block: Block) -> list[str]:
        """Three products share one Q/DQ. TensorRT would silently run a single int8 QKV matrix in floats."""
        name = f"{block.name}.qkv"
        if name not in self._layers:
            return super().qkv(g, x, block)
        # Calibration saw this layer before the attention scale and proj's smoothing were folded into its rows.
        # Rows have their own scales, so the integers are the same, and only the floats need those factors.
        correction = np.array(self._layers[name].correction)
        correction[: block.stage.width] *= self.spec.query_scale(block.stage)
        scales, unsmoothed = replace(self._layers[name], correction=tuple(correction)), self.model.weights
        integers, steps, bias = scales.quantise(unsmoothed[f"{name}.weight"], unsmoothed.get(f"{name}.bias"))
        projection = self._layers.get(f"{block.name}.proj")
        divisors = self._value_divisors(projection) if projection else np.float32(1)
        arrays = (integers, steps / divisors, bias / divisors)
        x = self._input(g, x, name)
        parts = zip("qkv", *(np.split(array, 3) for array in arrays), strict=True)
        return [self._multiply(g, x, f"{name}_{part}", *pieces) for part, *pieces in parts]

    @staticmethod
    def _value_divisors(projection: LayerScales) -> Array:
        """Attention mixes tokens and never channels, so dividing the values smooths the projection's input."""
        return np.array((1.0,) * 2 * len(projection.smoothing) + projection.smoothing, np.float32)

    def _divide_outputs(self, layer: str, divisors: Array) -> None:
        for key in {f"{layer}.weight", f"{layer}.bias"} & self.weights.keys():
            self.weights[key] = (self.weights[key].T / divisors).T

    def _input(self, g: Graph, x: str, name: str) -> str:
        scales = self._layers[name]
        if name not in self._folded and set(scales.smoothing) != {1}:
            x = g.op("Mul", x, g.parameter(f"{name}.smoothing", 1 / np.array(scales.smoothing, np.float32)))
        if scales.shift:
            x = g.op("Sub", x, scales.shift * scales.scale)
        zero = np.array(0, np.int8)
        return g.op("DequantizeLinear", g.op("QuantizeLinear", x, scales.scale, zero), scales.scale, zero)

    def _multiply(self, g: Graph, x: str, name: str, integers: Array, steps: Array, bias: Array) -> str:
        steps = np.maximum(steps, np.finfo(np.float16).smallest_subnormal)  # TensorRT refuses a scale of zero.
        stored = (g.parameter(f"{name}.weight", integers.T), g.parameter(f"{name}.scale", steps))
        weight = g.op("DequantizeLinear", *stored, np.zeros(len(steps), np.int8), axis=1)
        x = g.op("MatMul", x, weight, tag=name.rpartition(".")[2])
        return g.op("Add", x, g.parameter(f"{name}.bias", bias))
