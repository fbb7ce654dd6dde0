"""Reading a Swin block out of a submodule: which of its tensors is which, and which rules it might follow."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
from torch import Tensor, nn

from swin_deploy.making.options import MAX_WINDOW
from swin_deploy.making.parts.from_module.modules import as_array, is_affine, layers_in, stated_pairs, weights_of
from swin_deploy.making.parts.from_module.submodule import Mismatch
from swin_deploy.making.swin.rules import BiasRules, BlockRules, ShiftStop, WindowRules
from swin_deploy.making.swin.spec import Activation
from swin_deploy.support.arrays import Arrays

_LAYERS = (nn.Linear, nn.LayerNorm, nn.Conv2d, nn.Embedding)
_NOT_A_BLOCK = "its tensors are not those of a V1 or V2 block"


@dataclass(frozen=True)
class BlockLayers:
    """A block's layers and loose parameters, by their roles.

    qkv: one layer, or three. `loose_biases` are the query's and the value's, where the layers have none of their own.
    bias_mlp: the two layers of a continuous position bias, or none if there is a `table`.
    """

    norms: list[nn.LayerNorm]
    qkv: list[nn.Linear]
    proj: nn.Linear
    fc1: nn.Linear
    fc2: nn.Linear
    bias_mlp: list[nn.Linear]
    table: Tensor | None
    logit_scale: Tensor | None
    loose_biases: list[Tensor]

    @classmethod
    def of(cls, module: nn.Module) -> BlockLayers | None:
        """Layers get their roles by the order of their creation, which comparing the outputs then tests."""
        owners = (inner for inner in module.modules() if not isinstance(inner, _LAYERS))
        loose = [item for owner in owners for item in owner.named_parameters(recurse=False)]
        if not any(_marks_a_block(name, tensor) for name, tensor in loose):
            return None
        linears = layers_in(module, nn.Linear)
        if not linears or not any("Norm" in type(inner).__name__ for inner in module.modules()):
            return None
        norms = layers_in(module, nn.LayerNorm)
        tensors = [tensor.flatten(1).T if _is_table_by_head(name, tensor) else tensor for name, tensor in loose]
        biases, tables, scales = ([tensor for tensor in tensors if tensor.ndim == rank] for rank in (1, 2, 3))
        if len(norms) != 2 or not all(map(is_affine, norms)) or len(tables) > 1 or len(scales) > 1:
            raise Mismatch(_NOT_A_BLOCK)
        bias_mlp = [] if tables else _take_bias_mlp(linears)
        if layers_in(module, nn.Conv2d):
            raise Mismatch("it has a convolution, which a Swin block lacks")
        width = len(norms[0].weight)
        if len(linears) not in (4, 6) or any(layer.in_features != width for layer in linears[:-1]):
            raise Mismatch(_NOT_A_BLOCK)
        *qkv, proj, fc1, fc2 = linears
        if sum(layer.out_features for layer in qkv) != 3 * width or any(len(bias) != width for bias in biases):
            raise Mismatch(_NOT_A_BLOCK)
        return cls(norms, qkv, proj, fc1, fc2, bias_mlp, next(iter(tables), None), next(iter(scales), None), biases)

    def weights(self) -> Arrays:
        weights = weights_of("norm1", self.norms[0]) | weights_of("norm2", self.norms[1])
        weights |= weights_of("proj", self.proj) | weights_of("fc1", self.fc1) | weights_of("fc2", self.fc2)
        weights["qkv.weight"] = np.concatenate([as_array(layer.weight) for layer in self.qkv])
        weights["qkv.bias"] = self._qkv_bias()
        if self.table is not None:
            weights["table"] = np.ascontiguousarray(as_array(self.table))
        else:
            weights |= weights_of("cpb1", self.bias_mlp[0]) | weights_of("cpb2", self.bias_mlp[1])
        if self.logit_scale is not None:
            weights["logit_scale"] = as_array(self.logit_scale).ravel()
        return weights

    def usual_rules(self) -> BlockRules:
        """The rules that the tensors show, and for the rest those of the Swin version that they resemble."""
        cosine = self.logit_scale is not None
        return BlockRules(
            heads=self.bias_mlp[1].out_features if self.table is None else self.table.shape[1],
            windows=WindowRules((1, 1)),
            bias=BiasRules("continuous" if self.table is None else "table"),
            norm_after=cosine,
            cosine=cosine,
            attention_eps=self.norms[0].eps,
            mlp_eps=self.norms[1].eps,
        )

    def _qkv_bias(self) -> np.ndarray:
        own = [np.zeros(layer.out_features) if layer.bias is None else as_array(layer.bias) for layer in self.qkv]
        bias = np.concatenate(own).astype(np.float32)
        query, key, value = np.split(bias, 3)
        if self.loose_biases:
            query[:] = as_array(self.loose_biases[0])
            value[:] = as_array(self.loose_biases[-1])
        if self.logit_scale is not None:  # V2 has no key bias. torchvision stores one and ignores it.
            key[:] = 0
        return bias


def window_rules(module: nn.Module, table_rows: int | None) -> Iterator[WindowRules]:
    """Every geometry that the module's attributes or its bias table suggest."""
    windows = stated_pairs(module, "window_size")
    if table_rows:
        side = (math.isqrt(table_rows) + 1) // 2
        windows.append((side, side))
    for window in dict.fromkeys(windows):
        fits = table_rows in (None, (2 * window[0] - 1) * (2 * window[1] - 1))
        if not fits or min(window) < 1 or max(window) > MAX_WINDOW:
            continue
        usual_shifts = itertools.product((0, window[0] // 2), (0, window[1] // 2))
        for shift in dict.fromkeys([*stated_pairs(module, "shift_size"), *usual_shifts]):
            if not any(shift):
                yield WindowRules(window)
            elif all(0 <= offset < side for offset, side in zip(shift, window, strict=True)):
                for stops, roll_first in itertools.product((None, *get_args(ShiftStop)), (False, True)):
                    yield WindowRules(window, shift, roll_first, stops=stops)


def arithmetic_rules(module: nn.Module, usual: BlockRules) -> Iterator[BlockRules]:
    """Every combination of the rules that do not depend on the size, with the likeliest first."""
    scales: list[float | None] = [None]
    if not usual.cosine:
        stated = (getattr(inner, key, None) for inner in module.modules() for key in ("scale", "scaling"))
        scales = [*(scale for scale in stated if isinstance(scale, float)), None]
    pretrained_windows = [*(pair[0] for pair in stated_pairs(module, "pretrained_window_size")), 0]
    placements = (usual.norm_after, not usual.norm_after)
    choices = (placements, dict.fromkeys(scales), dict.fromkeys(pretrained_windows), get_args(Activation))
    for norm_after, scale, pretrained, activation in itertools.product(*choices):
        bias = replace(usual.bias, pretrained_window=pretrained)
        yield replace(usual, norm_after=norm_after, qk_scale=scale, bias=bias, activation=activation)


def _marks_a_block(name: str, tensor: Tensor) -> bool:
    """V1's table has a row for each offset within a window, and V2 has a scale for each head."""
    if tensor.ndim != 2:
        return ("logit_scale" in name and tensor.ndim > 0) or _is_table_by_head(name, tensor)
    side = math.isqrt(len(tensor))
    return "bias_table" in name or ("rel" in name and side > 1 and side % 2 == 1 and side**2 == len(tensor))


def _is_table_by_head(name: str, tensor: Tensor) -> bool:
    """V1's table as [heads, row offsets, column offsets], as SCUNet stores it."""
    return "rel" in name and tensor.ndim == 3 and all(side > 1 and side % 2 == 1 for side in tensor.shape[1:])


def _take_bias_mlp(linears: list[nn.Linear]) -> list[nn.Linear]:
    """Remove the two layers that start from an offset's two coordinates."""
    for index, layer in enumerate(linears[:-1]):
        if layer.in_features == 2:
            return [linears.pop(index), linears.pop(index)]
    raise Mismatch(_NOT_A_BLOCK)
