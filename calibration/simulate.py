"""A model in PyTorch, with its parts' linear layers watched or quantised."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from swin_deploy.calibration.scales import LayerScales
from swin_deploy.making.model.model import ComputeSubmodule, Surroundings
from swin_deploy.making.parts.base import EXACT, Rounding
from swin_deploy.making.parts.from_module.submodule import Submodule
from swin_deploy.making.swin.weights import Linear
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.support.sqnr import relative_error


class QuantisedLinear:
    """What a Q/DQ layer computes."""

    def __init__(self, scales: LayerScales, weight: Array, bias: Array | None) -> None:
        integers, steps, total_bias = scales.quantise(weight, bias)
        self.weight = torch.from_numpy(integers * (steps[:, None] * np.float32(scales.scale)))
        self.bias = torch.from_numpy(total_bias)
        self._inverse = 1 / (torch.tensor(scales.smoothing) * scales.scale)
        self._shift = scales.shift

    def clipped(self, x: Tensor) -> Tensor:
        return x.clamp((self._shift - 128) / self._inverse, (self._shift + 127) / self._inverse)

    def integers(self, x: Tensor) -> Tensor:
        return (x * self._inverse).round_().sub_(self._shift).clamp_(-128, 127)

    def __call__(self, x: Tensor) -> Tensor:
        return torch.nn.functional.linear(self.integers(x), self.weight, self.bias)


class _WithLinear(Rounding):
    """Exact arithmetic, but for the linear layers, which a function computes."""

    def __init__(self, function: Callable[[Tensor, Linear], Tensor]) -> None:
        self._function = function

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        return self._function(x, layer)


class Simulation:
    """Runs a model one image at a time, for tuning. Callbacks get tensors as [tokens, channels]."""

    def __init__(self, submodules: Sequence[Submodule], surroundings: Surroundings) -> None:
        self.submodules = submodules
        self.layers = {layer.name: layer for submodule in submodules for layer in submodule.layers}
        self._surroundings = surroundings

    def quantised(self, name: str, scales: LayerScales) -> QuantisedLinear:
        return QuantisedLinear(scales, self.layers[name].weight, self.layers[name].bias)

    def run(self, image: Array, layers: dict[str, QuantisedLinear]) -> Arrays:
        """The results with these layers in INT8."""
        return self.run_with(image, _quantising(layers))

    def run_with(self, image: Array, rounding: Rounding) -> Arrays:
        return self._run(image, lambda submodule, x: submodule.compute(x, rounding))

    def solo_errors(self, image: Array, layers: dict[str, QuantisedLinear]) -> Iterator[tuple[str, float]]:
        """The relative squared error of the results with each layer alone in INT8. Earlier submodules are not rerun."""
        exact = self.run(image, {})
        earlier: dict[str, Tensor] = {}

        def error_with(owner: Submodule, rounding: Rounding) -> float:
            def compute(submodule: Submodule, x: Tensor) -> Tensor:
                if submodule is owner:
                    return submodule.compute(x, rounding)
                if submodule.name in earlier:
                    return earlier[submodule.name]
                y = submodule.compute(x)
                if self.submodules.index(submodule) < self.submodules.index(owner):
                    earlier[submodule.name] = y
                return y

            return relative_error(exact, exact, self._run(image, compute))

        for submodule in self.submodules:
            for layer in submodule.layers:
                if layer.name in layers:
                    yield layer.name, error_with(submodule, _quantising({layer.name: layers[layer.name]}))

    def watch(self, image: Array, on_input: Callable[[str, Tensor], None]) -> None:
        """Show each linear layer's float input."""

        def linear(x: Tensor, layer: Linear) -> Tensor:
            on_input(layer.name, x.flatten(0, -2))
            return EXACT.linear(x, layer)

        self.run_with(image, _WithLinear(linear))

    def watch_gradients(self, image: Array, callback: Callable[[str, Tensor, Tensor], None]) -> None:
        """Show each layer's input, with its gradient.

        The gradient is that of a random projection of the results. Its product with an error, squared, is then an
        unbiased estimate of the relative squared error that reaches them.
        """
        # These have no path from the image, as when the model runs its Swin under `no_grad`.
        detached: list[Tensor] = []

        def linear(x: Tensor, layer: Linear) -> Tensor:
            x = x.view_as(x)
            values = x.detach().flatten(0, -2)
            x.register_hook(lambda gradient: callback(layer.name, values, gradient.flatten(0, -2)))
            return EXACT.linear(x, layer)

        @torch.enable_grad()
        def compute(submodule: Submodule, x: Tensor) -> Tensor:
            if not x.requires_grad:
                x = x.detach().requires_grad_()
                detached.append(x)
            return submodule.compute(x, _WithLinear(linear))

        generator = torch.Generator().manual_seed(zlib.crc32(image.data))
        with torch.enable_grad():
            x = torch.from_numpy(image).requires_grad_()
            outputs = self._results(x, compute).values()
            projections = [(y * torch.randn(y.shape, generator=generator)).sum() / y.detach().norm() for y in outputs]
            # `backward` would leave gradients in the user's parameters.
            torch.autograd.grad(torch.stack(projections).sum(), [x, *detached], allow_unused=True)

    def _run(self, image: Array, compute: ComputeSubmodule) -> Arrays:
        with torch.no_grad():
            return {name: y.numpy() for name, y in self._results(torch.from_numpy(image), compute).items()}

    def _results(self, image: Tensor, compute: ComputeSubmodule) -> dict[str, Tensor]:
        return self._surroundings.run_for_tuning(image, compute)


def _quantising(layers: dict[str, QuantisedLinear]) -> Rounding:
    return _WithLinear(lambda x, layer: layers[layer.name](x) if layer.name in layers else EXACT.linear(x, layer))
