"""Fitting every linear layer's scales, in four passes over the images."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from swin_deploy.bundle.builds import RangeMethod
from swin_deploy.calibration.clipping import choose_range, smoothing_for
from swin_deploy.calibration.scales import LayerScales
from swin_deploy.calibration.simulate import Simulation
from swin_deploy.calibration.statistics import Extremes, Histogram
from swin_deploy.errors import InputError
from swin_deploy.images.feed import Feed
from swin_deploy.making.parts.base import EXACT

# Means and rankings settle on far fewer images than ranges do.
_CORRECTION_IMAGES = 32
_SENSITIVITY_IMAGES = 10


def fit_scales(model: Simulation, feed: Feed, method: RangeMethod) -> dict[str, LayerScales]:
    layers = _ranges(model, feed, method)
    layers = _with_correction(model, feed.spread(_CORRECTION_IMAGES), layers)
    return _with_sensitivity(model, feed.spread(_SENSITIVITY_IMAGES), layers)


def _ranges(model: Simulation, feed: Feed, method: RangeMethod) -> dict[str, LayerScales]:
    extremes: dict[str, Extremes] = defaultdict(Extremes)
    for image in feed.singles("Channel ranges"):
        model.watch(image.eager_input, lambda name, x: extremes[name].add(x))
    if not all(seen.high.isfinite().all() for seen in extremes.values()):
        raise InputError("The model gives NaN or infinity on the calibration images. Check --mean and --std.")
    # Most activations fire on few images, so their ranges on the calibration set say little about the next image.
    smoothing = {
        name: np.ones_like(seen.magnitude)
        if model.layers[name].one_sided
        else smoothing_for(seen.magnitude, model.layers[name].weight)
        for name, seen in extremes.items()
    }
    histograms = {name: Histogram(seen, smoothing[name]) for name, seen in extremes.items()}
    for image in feed.singles("Histograms"):
        if method == "search":
            model.watch_gradients(image.eager_input, lambda name, x, g: histograms[name].add(x, g))
        else:
            model.watch(image.eager_input, lambda name, x: histograms[name].add(x))
    layers = {}
    for name, histogram in histograms.items():
        scale, shift = choose_range(histogram, method, model.layers[name].one_sided)
        layers[name] = LayerScales(tuple(smoothing[name].tolist()), scale, shift)
    return layers


def _with_correction(model: Simulation, feed: Feed, layers: dict[str, LayerScales]) -> dict[str, LayerScales]:
    """A linear layer's mean error follows from the means of its float and its integer input.

    What clipping cuts off is left out: it belongs to a few outlier tokens, and a bias would spread it over all.
    """
    quantised = {name: model.quantised(name, scales) for name, scales in layers.items()}
    means: dict[str, Tensor] = defaultdict(lambda: torch.zeros(()))

    def add(name: str, x: Tensor) -> None:
        both = (quantised[name].clipped(x).mean(0), quantised[name].integers(x).mean(0))
        means[name] = means[name] + torch.stack(both) / len(feed.items)

    for image in feed.singles("Bias correction"):
        model.watch(image.eager_input, add)
    corrected = {}
    for name, layer in quantised.items():
        error = EXACT.linear(means[name][0], model.layers[name]) - (layer.weight @ means[name][1] + layer.bias)
        corrected[name] = replace(layers[name], correction=tuple(error.tolist()))
    return corrected


def _with_sensitivity(model: Simulation, feed: Feed, layers: dict[str, LayerScales]) -> dict[str, LayerScales]:
    """Quantise one layer at a time and measure. A gradient would miss what a clipped outlier does."""
    quantised = {name: model.quantised(name, scales) for name, scales in layers.items()}
    errors = dict.fromkeys(layers, 0.0)
    for image in feed.singles("Sensitivity"):
        for name, error in model.solo_errors(image.eager_input, quantised):
            errors[name] += error
    total = sum(errors.values()) or 1
    return {name: replace(scales, sensitivity=errors[name] / total) for name, scales in layers.items()}
