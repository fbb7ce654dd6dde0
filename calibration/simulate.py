"""The eager model with its linear layers watched or quantised."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Collection, Iterator

import numpy as np
import torch
from torch import Tensor

from swin_deploy.calibration.scales import LayerScales
from swin_deploy.eager.plain import PlainSwin
from swin_deploy.values.checkpoint import Checkpoint
from swin_deploy.values.measures import relative_error
from swin_deploy.values.options import Output
from swin_deploy.values.spec import Array, Arrays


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


class Simulator:
    """Runs one image at a time. Callbacks get tensors as [tokens, channels]."""

    def __init__(self, checkpoint: Checkpoint, logits: bool | Collection[Output]) -> None:
        self.weights = checkpoint.weights
        self._model = PlainSwin(checkpoint.spec, checkpoint.weights, logits)

    def quantised(self, name: str, scales: LayerScales) -> QuantisedLinear:
        return QuantisedLinear(scales, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def float_linear(self, x: Tensor, name: str) -> Tensor:
        return self._model.float_linear(x, name)

    def run(self, image: Array, layers: dict[str, QuantisedLinear]) -> Arrays:
        """The outputs with these layers in INT8."""
        return self._forward(image, self._mixed(layers))

    @torch.no_grad()
    def solo_errors(self, image: Array, layers: dict[str, QuantisedLinear]) -> Iterator[tuple[str, float]]:
        """The relative squared error at the outputs with each layer alone in INT8. Earlier blocks are not rerun."""
        exact, x = self.run(image, {}), torch.from_numpy(image)
        for index, (owner, step) in enumerate(self._model.steps()):
            for name in (name for name in layers if name.startswith(f"{owner}.")):
                self._model.linear = self._mixed({name: layers[name]})
                outputs = self._model.run_from(index + 1, step(x))
                yield name, relative_error(exact, exact, exact | {key: y.numpy() for key, y in outputs.items()})
            self._model.linear = self.float_linear
            x = step(x)

    def watch(self, image: Array, on_input: Callable[[str, Tensor], None]) -> None:
        """Show each linear layer's float input."""

        def linear(x: Tensor, name: str) -> Tensor:
            on_input(name, x.flatten(0, -2))
            return self.float_linear(x, name)

        self._forward(image, linear)

    def watch_gradients(self, image: Array, callback: Callable[[str, Tensor, Tensor], None]) -> None:
        """Show each layer's input, with its gradient.

        The gradient is that of a random projection of the model's outputs. Its product with an error, squared,
        is then an unbiased estimate of the relative squared error that reaches the outputs.
        """

        def linear(x: Tensor, name: str) -> Tensor:
            x = x.view_as(x)
            values = x.detach().flatten(0, -2)
            x.register_hook(lambda gradient: callback(name, values, gradient.flatten(0, -2)))
            return self.float_linear(x, name)

        self._model.linear = linear
        generator = torch.Generator().manual_seed(zlib.crc32(image.data))
        with torch.enable_grad():
            outputs = self._model(torch.from_numpy(image).requires_grad_()).values()
            projections = [(y * torch.randn(y.shape, generator=generator)).sum() / y.detach().norm() for y in outputs]
            torch.stack(projections).sum().backward()

    def _mixed(self, layers: dict[str, QuantisedLinear]) -> Callable[[Tensor, str], Tensor]:
        return lambda x, name: layers[name](x) if name in layers else self.float_linear(x, name)

    def _forward(self, image: Array, linear: Callable[[Tensor, str], Tensor]) -> Arrays:
        self._model.linear = linear
        with torch.no_grad():
            return {name: y.numpy() for name, y in self._model(torch.from_numpy(image)).items()}
