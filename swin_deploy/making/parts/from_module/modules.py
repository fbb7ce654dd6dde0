"""Reading layers and settings out of a submodule, whatever it calls them."""

from __future__ import annotations

from typing import TypeVar

from torch import Tensor, nn

from swin_deploy.making.parts.from_module.sites import is_pair
from swin_deploy.support.arrays import Array, Arrays, Size

_Layer = TypeVar("_Layer", bound=nn.Module)


def layers_in(module: nn.Module, kind: type[_Layer]) -> list[_Layer]:
    """In the order of their creation."""
    return [layer for layer in module.modules() if isinstance(layer, kind)]


def layer_and_norm(module: nn.Module) -> tuple[nn.Linear | nn.Conv2d, nn.LayerNorm] | None:
    """The module's layers, if they are just one linear layer or convolution and one LayerNorm with weight and bias."""
    layers: list[nn.Linear | nn.Conv2d] = [*layers_in(module, nn.Linear), *layers_in(module, nn.Conv2d)]
    norms = layers_in(module, nn.LayerNorm)
    if len(layers) != 1 or len(norms) != 1 or not is_affine(norms[0]):
        return None
    return layers[0], norms[0]


def is_affine(norm: nn.LayerNorm) -> bool:
    return norm.weight is not None and norm.bias is not None


def weights_of(key: str, layer: nn.Module) -> Arrays:
    """The layer's weight and any bias, as `KEY.weight` and `KEY.bias`."""
    tensors = {leaf: getattr(layer, leaf, None) for leaf in ("weight", "bias")}
    return {f"{key}.{leaf}": as_array(tensor) for leaf, tensor in tensors.items() if tensor is not None}


def as_array(tensor: Tensor) -> Array:
    return tensor.detach().numpy()


def stated_pairs(module: nn.Module, attribute: str) -> list[Size]:
    """The values of an attribute such as `window_size` anywhere in the module, each as two numbers."""
    values = (getattr(inner, attribute, None) for inner in module.modules())
    pairs = (value if isinstance(value, (tuple, list)) else (value, value) for value in values)
    return [(int(pair[0]), int(pair[1])) for pair in pairs if is_pair(pair)]
