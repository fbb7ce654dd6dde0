"""A checkpoint's whole Swin in plain PyTorch: the reference where the source's own library is not installed.

It applies each dialect's rules by itself, on purpose, so that it checks `swin/windows.py`.
"""

from __future__ import annotations

import math
from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_deploy.bundle.signature import Output
from swin_deploy.making.swin import eager_layers as layers
from swin_deploy.making.swin.rules import BlockRules, WindowRules
from swin_deploy.making.swin.spec import Spec, block_name, merge_name, stage_name
from swin_deploy.support.arrays import Arrays, Size


class PlainSwin:
    """A Swin that is computed from a spec and its weights. Maps are [batch, height, width, channels]."""

    def __init__(self, spec: Spec, weights: Arrays, kinds: Collection[Output], device: str = "cpu") -> None:
        self.spec = spec
        self._kinds = kinds
        self.weights = {name: torch.from_numpy(array).to(device) for name, array in weights.items()}

    def __call__(self, x: Tensor) -> dict[str, Tensor]:
        x = self._stem(x)
        outputs: dict[str, Tensor] = {}
        for i, stage in enumerate(self.spec.stages):
            if i:
                x = self._merge(x, merge_name(i - 1))
            for j in range(stage.depth):
                x = self._block(x, i, j)
            outputs |= self.stage_outputs(i, x)
        return outputs

    def stage_outputs(self, stage: int, x: Tensor) -> dict[str, Tensor]:
        """The outputs that follow from a stage's last map."""
        spec = self.spec
        outputs = {}
        if "features" in self._kinds:
            outputs[stage_name(stage)] = self._norm(x, f"{stage_name(stage)}.norm", spec.outer_eps).permute(0, 3, 1, 2)
        if stage == len(spec.stages) - 1 and "embedding" in self._kinds:
            outputs["embedding"] = self.pooled(x, *spec.embedding_norm(self.weights))
        if stage == len(spec.stages) - 1 and "logits" in self._kinds:
            outputs["logits"] = self._head(self.pooled(x, "norm", spec.eps))
        return outputs

    def pooled(self, x: Tensor, norm: str, eps: float) -> Tensor:
        x = self._norm(x, norm, eps)
        return x.amax((1, 2)) if self.spec.pooling == "max" else x.mean((1, 2))

    def _head(self, x: Tensor) -> Tensor:
        if self.spec.neck == "batch":
            mean, variance, gain, bias = (self.weights[f"neck.{part}"] for part in ("mean", "var", "weight", "bias"))
            x = F.batch_norm(x, mean, variance, gain, bias, eps=self.spec.neck_eps)
        else:
            x = self._norm(x, "neck", self.spec.neck_eps)
        return self._linear(x, "head")

    def _linear(self, x: Tensor, name: str) -> Tensor:
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def _norm(self, x: Tensor, name: str, eps: float) -> Tensor:
        return layers.Tensors(self.weights, self._linear).norm(x, name, eps)

    def _tensors(self, owner: str) -> layers.Tensors:
        prefix = f"{owner}."
        own = {name.removeprefix(prefix): tensor for name, tensor in self.weights.items() if name.startswith(prefix)}
        return layers.Tensors(own, lambda x, key: self._linear(x, prefix + key))

    def _stem(self, x: Tensor) -> Tensor:
        tensors = self._tensors("stem")
        if "position" in self.weights:
            tensors.weights["position"] = self.weights["position"]
        return layers.patch_embedding(x, tensors, self.spec.dialect.stem, self.spec.outer_eps)

    def _merge(self, x: Tensor, name: str) -> Tensor:
        return layers.patch_merging(x, self._tensors(name), self.spec.version == 2, self.spec.outer_eps)

    def _block(self, x: Tensor, i: int, j: int) -> Tensor:
        dialect = self.spec.dialect
        window, shift = self._window(i, x.shape[1], x.shape[2])
        windows = WindowRules(window, shift if j % 2 else (0, 0), dialect.ragged == "roll-then-pad", dialect.mask_value)
        rules = BlockRules.of(self.spec, self.spec.stages[i], windows)
        tensors = self._tensors(block_name(i, j))
        return layers.mlp_step(layers.attention_step(x, tensors, rules), tensors, rules)

    def _window(self, i: int, height: int, width: int) -> tuple[Size, Size]:
        """The window and the odd blocks' shift."""
        side = self.spec.stages[i].window
        rule = self.spec.dialect.small_map
        if self.spec.built_for and "shrink" in rule:
            height, width = (length // self.spec.patch for length in self.spec.built_for)
            if rule == "shrink-by-height":
                height = width = height >> i
            else:
                height, width = math.ceil(height / 2**i), math.ceil(width / 2**i)
        if "axis" not in rule:
            height = width = min(height, width)
        down, across = (0 if length <= side and rule != "keep" else side // 2 for length in (height, width))
        window = (min(side, height), min(side, width)) if "shrink" in rule else (side, side)
        return window, (down, across)
