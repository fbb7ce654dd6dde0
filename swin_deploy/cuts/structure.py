"""Submodules whose tensors have the shapes of a Swin block, a patch merging or a patch embedding."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, nn

from swin_deploy.values.network import PartKind
from swin_deploy.values.spec import Arrays

_LAYERS = (nn.Linear, nn.LayerNorm, nn.Conv2d, nn.Embedding)


@dataclass(frozen=True)
class Found:
    """`weights` have our names less the owner's. They are empty if the tensors do not add up to such a part."""

    kind: PartKind
    weights: Arrays = field(repr=False)


def find_parts(module: nn.Module) -> dict[str, Found]:
    """The smallest submodules that could be each part, by path."""
    found: dict[str, Found] = {}
    for path, part in reversed(list(module.named_modules())):
        inside = f"{path}." if path else ""
        if not any(other.startswith(inside) for other in found) and (result := _examine(part)):
            found[path] = result
    return dict(reversed(found.items()))


def _examine(part: nn.Module) -> Found | None:
    inner = list(part.modules())
    linears, norms, convolutions = (_of_kind(inner, kind) for kind in _LAYERS[:3])
    loose = [item for m in inner if not isinstance(m, _LAYERS) for item in m.named_parameters(recurse=False)]
    if any(_is_position(name, tensor) for name, tensor in loose):
        normed = any("Norm" in type(m).__name__ for m in inner)
        return Found("block", _block(linears, norms, [t for _, t in loose])) if normed and linears else None
    if len(norms) != 1 or len(linears) + len(convolutions) != 1:
        return None
    layer, norm = (linears or convolutions)[0], _layer("norm", norms[0])
    outputs, inputs, *patch = layer.weight.shape
    if len(norm) < 2:
        return None
    if linears:
        return Found("merge", _layer("reduction", layer) | norm) if inputs == 2 * outputs else None
    if patch == list(layer.stride) == patch[::-1] and patch[0] > 1 and layer.groups == 1:
        return Found("stem", {"proj.bias": np.zeros(outputs, np.float32)} | _layer("proj", layer) | norm)
    return None


def _of_kind(modules: list[Any], kind: type) -> list[Any]:
    return [module for module in modules if isinstance(module, kind)]


def _is_position(name: str, tensor: Tensor) -> bool:
    """V1's table has a row for each offset within a window, and V2 has a scale for each head."""
    if tensor.ndim == 2:
        side = math.isqrt(len(tensor))
        return "bias_table" in name or (side > 1 and side % 2 == 1 and side**2 == len(tensor) and "rel" in name)
    return "logit_scale" in name and tensor.ndim > 0


def _block(linears: list[nn.Linear], norms: list[nn.LayerNorm], loose: list[Tensor]) -> Arrays:
    """Layers are taken in the order of their creation, which the comparison with the block then tests."""
    if len(norms) != 2:
        return {}
    weights = _layer("norm1", norms[0]) | _layer("norm2", norms[1])
    width, linears = norms[0].normalized_shape[0], list(linears)
    tables, scales, biases = ([_array(t) for t in loose if t.ndim == rank] for rank in (2, 3, 1))
    if len(weights) < 4 or len(tables) + len(scales) != 1:
        return {}
    if tables:
        weights["table"] = tables[0]
    else:
        at = next((index for index, layer in enumerate(linears[:-1]) if layer.in_features == 2), None)
        if at is None:
            return {}
        weights |= _layer("cpb1", linears.pop(at)) | _layer("cpb2", linears.pop(at))
        weights["logit_scale"] = scales[0].ravel()
    if len(linears) not in (4, 6) or any(layer.in_features != width for layer in linears[:-1]):
        return {}
    *parts, proj, fc1, fc2 = linears
    weights |= _layer("proj", proj) | _layer("fc1", fc1) | _layer("fc2", fc2)
    weights["qkv.weight"] = np.concatenate([_array(layer.weight) for layer in parts])
    own = [np.zeros(m.out_features, np.float32) if m.bias is None else _array(m.bias) for m in parts]
    bias = weights["qkv.bias"] = np.concatenate(own)
    if len(bias) != 3 * width or any(len(part) != width for part in biases):
        return {}
    if biases:
        bias[:width], bias[-width:] = biases[0], biases[-1]
    if scales:  # V2 has no key bias. torchvision stores one and ignores it.
        bias[width:-width] = 0
    return weights


def _layer(name: str, layer: nn.Module) -> Arrays:
    parts = {leaf: getattr(layer, leaf, None) for leaf in ("weight", "bias")}
    return {f"{name}.{leaf}": _array(tensor) for leaf, tensor in parts.items() if tensor is not None}


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().numpy()
