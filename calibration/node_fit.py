"""Fitting the scale of the input of each layer that is one traced node, in two passes over the images."""

from __future__ import annotations

import math
from collections import defaultdict

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from swin_deploy.bundle.builds import RangeMethod
from swin_deploy.calibration.clipping import choose_range
from swin_deploy.calibration.session import TrialSession
from swin_deploy.calibration.statistics import Extremes, Histogram
from swin_deploy.exporters.probes import probe_name
from swin_deploy.images.feed import Feed
from swin_deploy.making.model.model import Model
from swin_deploy.making.parts.base import Part
from swin_deploy.support.arrays import Array, Arrays

# Quantising its input is one more kernel, which a layer with less of the model's multiplies than this cannot repay.
_LEAST_SHARE = 0.001


def fit_node_scales(model: Model, graph: ir.Model, feed: Feed, method: RangeMethod) -> dict[str, float]:
    """The scale of each layer's input. Tiny layers get none, and neither do those whose input is not finite."""
    frame = model.surroundings.frame
    inputs = {name: frame.inputs(name)["x"] for name in frame.parts}
    session = TrialSession(graph, model.signature, model.examples, [*inputs.values(), *map(frame.result, frame.parts)])
    inputs = {part.name: inputs[part.name] for part in _large_enough(model, session.run(next(feed.singles("Sizes"))))}
    if not inputs:
        return {}
    extremes: dict[str, Extremes] = defaultdict(Extremes)
    for image in feed.singles("Ranges"):
        tensors = session.run(image)
        for name in set(inputs.values()):
            extremes[name].add(_column(tensors[probe_name(name)]))

    no_smoothing = np.ones(1, np.float32)
    histograms = {name: Histogram(seen, no_smoothing) for name, seen in extremes.items() if _is_finite(seen)}
    for image in feed.singles("Histograms"):
        tensors = session.run(image)
        for name, histogram in histograms.items():
            histogram.add(_column(tensors[probe_name(name)]))
    # A convolution pads with zeros, so a one-sided input cannot be shifted as those of the Swin's layers are.
    scales = {name: choose_range(histogram, method, one_sided=False)[0] for name, histogram in histograms.items()}
    return {layer: scales[name] for layer, name in inputs.items() if name in scales}


def _large_enough(model: Model, tensors: Arrays) -> list[Part]:
    frame = model.surroundings.frame
    multiplies = {
        part: tensors[probe_name(frame.result(name))].size * part.layers[0].weight.shape[1] / model.signature.least_rows
        for name, part in frame.parts.items()
    }
    in_submodules = sum(
        math.prod(each.grid_after(each.grid)) * layer.weight.size for each in model.submodules for layer in each.layers
    )
    least = _LEAST_SHARE * (in_submodules + sum(multiplies.values()))
    return [part for part, own in multiplies.items() if own >= least]


def _column(x: Array) -> Tensor:
    """One scale serves the whole tensor, so all its values count as one channel."""
    return torch.from_numpy(x).reshape(-1, 1)


def _is_finite(seen: Extremes) -> bool:
    return bool(np.isfinite(seen.magnitude).all())
