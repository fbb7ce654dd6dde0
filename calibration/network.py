"""Calibrating the replaced parts of a whole model. They are judged by the maps that they hand to the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from swin_deploy.calibration.cache import Calibration
from swin_deploy.calibration.calibrate import calibrated
from swin_deploy.calibration.simulate import QuantisedLinear, Simulator
from swin_deploy.cuts.cut import Cut, PlainCut, as_map, first_tensor, grid_of
from swin_deploy.eager.network import call, inputs_for, intercepted
from swin_deploy.errors import InputError
from swin_deploy.values.measures import relative_error
from swin_deploy.values.network import Network
from swin_deploy.values.options import CalibrationOptions
from swin_deploy.values.signature import Signature
from swin_deploy.values.spec import INPUT_NAME, Array


def calibrate_network(
    network: Network, cuts: dict[str, Cut], signature: Signature, options: CalibrationOptions
) -> Calibration:
    if not any(cut.kind == "block" for cut in cuts.values()):
        raise InputError("No block was replaced, so there is nothing to calibrate. Use --precision fp16.")
    settings = network.preprocessing
    subject = {
        "model": network.sha256,
        "size": list(signature.size),
        "outputs": list(cuts),
        "normalisation": [list(settings.mean), list(settings.std)],
    }
    return calibrated(_NetworkSimulator(network, cuts, signature), subject, signature, settings, options)


class _Finished(Exception):
    """What comes after the last part need not run."""


class _Parts:
    """The model with its parts in plain code. It gives the last map of each shape that the blocks make."""

    def __init__(self, network: Network, cuts: dict[str, Cut], signature: Signature) -> None:
        self._network, self._signature, self._cuts = network, signature, cuts
        self._plain = {name: PlainCut(cut) for name, cut in cuts.items()}
        self._weights = {name: tensor for plain in self._plain.values() for name, tensor in plain.weights.items()}
        self._module = intercepted(network.module, {cut.path for cut in cuts.values()}, self._step)
        self._maps: dict[str, Tensor] = {}
        self.linear: Callable[[Tensor, str], Tensor] = self.float_linear

    def float_linear(self, x: Tensor, name: str) -> Tensor:
        return torch.nn.functional.linear(x, self._weights[f"{name}.weight"], self._weights.get(f"{name}.bias"))

    def __call__(self, x: Tensor) -> dict[str, Tensor]:
        self._maps = {}
        with suppress(_Finished):
            inputs = inputs_for(self._network, self._signature, x.detach().numpy()) | {INPUT_NAME: x}
            call(self._module, inputs, self._network.constants)
        return self._maps

    def _step(self, name: str, module: nn.Module, own: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not (cut := self._cuts.get(name)) or (x := first_tensor(args, kwargs)) is None:
            return own(*args, **kwargs)
        grid, self._plain[name].linear = grid_of(x, cut.takes, module, [*args, *kwargs.values()]), self.linear
        y = self._plain[name].through(as_map(x, cut.takes, grid))
        if cut.kind == "block":
            self._maps[str(y.shape)] = y
        if name == next(reversed(self._cuts)):
            raise _Finished
        return cut.result(y.flatten(1, 2), cut.grid_after(grid))


class _NetworkSimulator(Simulator):
    def __init__(self, network: Network, cuts: dict[str, Cut], signature: Signature) -> None:
        self.weights = {name: array for cut in cuts.values() for name, array in cut.weights.items()}
        self._model = _Parts(network, cuts, signature)  # type: ignore[assignment]

    def solo_errors(self, image: Array, layers: dict[str, QuantisedLinear]) -> Iterator[tuple[str, float]]:
        exact = self.run(image, {})
        for name, layer in layers.items():
            yield name, relative_error(exact, exact, self.run(image, {name: layer}))
