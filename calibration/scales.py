"""How one linear layer is quantised. The simulation and the graph both take their numbers from here."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from swin_deploy.support.arrays import Array


def half_exact(scale: float) -> float:
    """The next normal FP16 number up, so that a shift is whole steps at opset 19 too, where scales are FP16."""
    limits = np.finfo(np.float16)
    return float(np.float16(min(max(scale * (1 + 2.0**-11), float(limits.tiny)), float(limits.max))))


@dataclass(frozen=True)
class LayerScales:
    """The calibrated quantisation of one linear layer. Its input becomes round(x / smoothing / scale) - shift, as int8.

    smoothing: one divisor for each input channel; the weights are multiplied by it. A layer that is one traced node
        has none, and no shift or correction either.
    shift: whole steps, so that zero stays exact. It lets a one-sided input use the negative half too.
    correction: added to the bias, to cancel the mean error.
    sensitivity: the layer's share of the squared error at the model's outputs.
    """

    smoothing: tuple[float, ...]
    scale: float
    shift: int = 0
    correction: tuple[float, ...] = ()
    sensitivity: float = 0.0

    @property
    def plausible(self) -> bool:
        divisors = np.array([self.scale, *self.smoothing])
        return bool(
            np.isfinite([*divisors, *self.correction]).all() and (divisors > 0).all() and abs(self.shift) <= 128
        )

    def quantise(self, weight: Array, bias: Array | None) -> tuple[Array, Array, Array]:
        """The int8 weights [outputs, inputs], their scales, and the bias that goes with them."""
        smoothed = weight * np.array(self.smoothing, np.float32)
        peaks = np.abs(smoothed).max(axis=1)
        scales = np.where(peaks > 0, peaks / 127, 1).astype(np.float32)
        integers = np.rint(smoothed / scales[:, None]).clip(-127, 127).astype(np.int8)
        offset = self.shift * self.scale * integers.sum(axis=1) * scales + np.array(self.correction or 0.0)
        return integers, scales, (offset if bias is None else offset + bias).astype(np.float32)


def symmetric_weights(weight: Array, axis: int) -> tuple[Array, Array]:
    """A traced node's int8 weights, and a scale for each output channel that is shaped to multiply them.

    Each scale is an FP16 number above zero, as it has to be at opset 19.
    """
    peaks = np.abs(weight).max(axis=tuple(other for other in range(weight.ndim) if other != axis), keepdims=True)
    steps = np.nextafter((peaks / 127).astype(np.float16), np.float16(np.inf)).astype(np.float32)
    return np.rint(weight / steps).astype(np.int8), steps
