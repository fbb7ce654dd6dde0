"""Fitting every linear layer's scales, in four passes over the images."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import torch
from torch import Tensor

from swin_deploy.calibration.ranges import choose_range, smoothing_for
from swin_deploy.calibration.scales import LayerScales
from swin_deploy.calibration.simulate import Simulator
from swin_deploy.calibration.statistics import Extremes, Histogram
from swin_deploy.errors import InputError
from swin_deploy.images.feed import Feed
from swin_deploy.options import RangeMethod

SMOOTHING_STRENGTH = 0.6
# Means and rankings settle on far fewer images than ranges do.
_SETTLING_IMAGES = 32


def fit_scales(model: Simulator, feed: Feed, method: RangeMethod) -> dict[str, LayerScales]:
    layers = _ranges(model, feed, method)
    few = feed.subset(feed.items[:: -(-len(feed.items) // _SETTLING_IMAGES)])
    return _with_sensitivity(model, few, _with_correction(model, few, layers))


def _ranges(model: Simulator, feed: Feed, method: RangeMethod) -> dict[str, LayerScales]:
    extremes: dict[str, Extremes] = defaultdict(Extremes)
    for image in feed.singles("Channel ranges"):
        model.watch(image.eager_input, lambda name, x: extremes[name].add(x))
    if not all(seen.high.isfinite().all() for seen in extremes.values()):
        raise InputError("The model gives NaN or infinity on the calibration images. Check --mean and --std.")
    smoothing = {
        name: smoothing_for(seen.magnitude, model.weights[f"{name}.weight"], SMOOTHING_STRENGTH)
        for name, seen in extremes.items()
    }
    histograms = {name: Histogram(seen, smoothing[name]) for name, seen in extremes.items()}
    for image in feed.singles("Histograms"):
        if method == "search":
            model.watch_gradients(image.eager_input, "input", lambda name, x, g: histograms[name].add(x, g))
        else:
            model.watch(image.eager_input, lambda name, x: histograms[name].add(x))
    return {
        name: LayerScales(tuple(smoothing[name].tolist()), *choose_range(histogram, method, name.endswith(".fc2")))
        for name, histogram in histograms.items()
    }


def _with_correction(model: Simulator, feed: Feed, layers: dict[str, LayerScales]) -> dict[str, LayerScales]:
    """A linear layer's mean error follows from the means of its float and its integer input."""
    quantised = {name: model.quantised(name, scales) for name, scales in layers.items()}
    means: dict[str, Tensor] = defaultdict(lambda: torch.zeros(()))

    def add(name: str, x: Tensor) -> None:
        means[name] = means[name] + torch.stack([x.mean(0), quantised[name].integers(x).mean(0)]) / len(feed.items)

    for image in feed.singles("Bias correction"):
        model.watch(image.eager_input, add)
    corrected = {}
    for name, layer in quantised.items():
        error = model.float_linear(means[name][0], name) - (layer.weight @ means[name][1] + layer.bias)
        corrected[name] = replace(layers[name], correction=tuple(error.tolist()))
    return corrected


def _with_sensitivity(model: Simulator, feed: Feed, layers: dict[str, LayerScales]) -> dict[str, LayerScales]:
    """One backward pass ranks all layers, where quantising each alone would take a forward pass apiece."""
    quantised = {name: model.quantised(name, scales) for name, scales in layers.items()}
    errors = dict.fromkeys(layers, 0.0)

    def add(name: str, x: Tensor, gradient: Tensor) -> None:
        # Tokens round independently, so summing their squares estimates the same total with less noise.
        errors[name] += float(((quantised[name](x) - model.float_linear(x, name)) * gradient).sum(1).square().sum())

    for image in feed.singles("Sensitivity"):
        model.watch_gradients(image.eager_input, "output", add)
    total = sum(errors.values()) or 1
    return {name: replace(scales, sensitivity=errors[name] / total) for name, scales in layers.items()}
