"""Fitting the scale of each traced layer's input, in two passes over the images."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from swin_deploy.bundle.builds import RangeMethod
from swin_deploy.calibration.clipping import choose_range
from swin_deploy.calibration.statistics import Extremes, Histogram
from swin_deploy.calibration.traced_layers import TracedLayer
from swin_deploy.calibration.traced_session import TracedSession
from swin_deploy.exporters.probes import probe_name
from swin_deploy.images.feed import Feed
from swin_deploy.making.model.model import Model
from swin_deploy.support.arrays import Array, Arrays

# Quantising its input is one more kernel, which a layer with less of the model's multiplies than this cannot repay.
_LEAST_SHARE = 0.001


def fit_traced_scales(
    model: Model, graph: ir.Model, layers: Sequence[TracedLayer], feed: Feed, method: RangeMethod
) -> dict[str, float]:
    """The scale of each layer's input. Tiny layers get none, and neither do those whose input is not finite."""
    session = TracedSession(model, graph, (name for layer in layers for name in (layer.input, layer.result)))
    layers = _large_enough(model, layers, session.run(next(feed.singles("Layer sizes"))))
    if not layers:
        return {}

    extremes: dict[str, Extremes] = defaultdict(Extremes)
    for image in feed.singles("Ranges"):
        tensors = session.run(image)
        for name in {layer.input for layer in layers}:
            extremes[name].add(_column(tensors[probe_name(name)]))
    no_smoothing = np.ones(1, np.float32)
    histograms = {name: Histogram(seen, no_smoothing) for name, seen in extremes.items() if _is_finite(seen)}
    for image in feed.singles("Histograms"):
        tensors = session.run(image)
        for name, histogram in histograms.items():
            histogram.add(_column(tensors[probe_name(name)]))
    # A convolution pads with zeros, so a one-sided input cannot be shifted as those of the Swin's layers are.
    scales = {name: choose_range(histogram, method, one_sided=False)[0] for name, histogram in histograms.items()}
    return {layer.name: scales[layer.input] for layer in layers if layer.input in scales}


def _large_enough(model: Model, layers: Sequence[TracedLayer], tensors: Arrays) -> list[TracedLayer]:
    rows = model.signature.least_rows
    multiplies = [tensors[probe_name(layer.result)].size * layer.weight.size / layer.outputs / rows for layer in layers]
    in_parts = sum(
        math.prod(part.grid_after(part.grid)) * layer.weight.size for part in model.parts for layer in part.layers
    )
    least = _LEAST_SHARE * (in_parts + sum(multiplies))
    return [layer for layer, own in zip(layers, multiplies, strict=True) if own >= least]


def _column(x: Array) -> Tensor:
    """One scale serves the whole tensor, so all its values count as one channel."""
    return torch.from_numpy(x).reshape(-1, 1)


def _is_finite(seen: Extremes) -> bool:
    return bool(np.isfinite(seen.magnitude).all())
