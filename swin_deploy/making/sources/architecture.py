"""Infers the architecture from the tensors' shapes, and checks that every tensor fits it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

import numpy as np

from swin_deploy.errors import InputError
from swin_deploy.making.sources.layouts import Translation, unfold_to_concat
from swin_deploy.making.swin.spec import Stage, block_name, merge_name, stage_name
from swin_deploy.support.arrays import Array, Arrays

_REMEDY = "The checkpoint is incomplete or mixes two models; save it again."


@dataclass(frozen=True)
class Architecture:
    """The part of a model's description that its tensors always reveal, with the checked weights.

    The tensors do not always reveal the windows, so each stage's `window` is still 0.
    """

    version: Literal[1, 2]
    channels: int
    patch: int
    stages: tuple[Stage, ...]
    classes: int
    weights: Arrays


class _Checker:
    """Checks tensors against expected shapes, and collects them in `weights`. None in a shape means any length."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays
        self.weights: Arrays = {}

    def peek(self, name: str, *shape: int | None) -> Array:
        """Check a tensor's shape without collecting it."""
        if name not in self.arrays:
            raise InputError(f"The tensor for {name} is missing. {_REMEDY}")
        array = self.arrays[name]
        fits = array.ndim == len(shape) and array.size > 0
        if not fits or any(want not in (None, got) for want, got in zip(shape, array.shape, strict=True)):
            wanted = ", ".join("any" if side is None else str(side) for side in shape)
            raise InputError(f"The tensor for {name} has shape {array.shape}, not ({wanted}). {_REMEDY}")
        return array

    def take(self, name: str, *shape: int | None) -> Array:
        array = self.weights[name] = self.peek(name, *shape)
        if not np.isfinite(array).all():
            raise InputError(f"The tensor for {name} holds NaN or infinity. Use an earlier checkpoint.")
        return array

    def layer(self, name: str, *shape: int | None, bias: bool = True) -> None:
        """Take a layer's weight, which has this shape, and its bias."""
        rows = len(self.take(f"{name}.weight", *shape))
        if bias:
            self.take(f"{name}.bias", rows)

    def has(self, pattern: str) -> bool:
        return any(re.search(pattern, name) for name in self.arrays)


def read_architecture(found: Translation) -> Architecture:
    """Infer the architecture. A missing or misshapen tensor is an error."""
    check = _Checker(dict(found.arrays))
    version: Literal[1, 2] = 2 if check.has(r"\.logit_scale$") else 1
    width, channels, patch, _ = check.peek("stem.proj.weight", None, None, None, None).shape
    check.layer("stem.proj", width, channels, patch, patch)
    if _needs_stem_norm(check, found.layout):
        check.layer("stem.norm", width)

    depths = _depths(check)
    qkv_bias = check.has(r"\.(qkv|q|k|v)\.bias$")
    stages = []
    for i in range(max(depths) + 1):
        if i:
            _take_merge(check, merge_name(i - 1), width, version, found.layout == "openmmlab")
            width *= 2
        stage = _read_stage(check, block_name(i, 0), width, depths.get(i, 1), version)
        for j in range(stage.depth):
            _take_block(check, block_name(i, j), stage, version, qkv_bias)
        if check.has(rf"^{stage_name(i)}\.norm\."):
            check.layer(f"{stage_name(i)}.norm", width)
        stages.append(stage)

    classes = _take_head(check, found, stage_name(len(stages) - 1), width)
    if "position" in check.arrays:
        if check.arrays["position"].ndim == 4:
            check.take("position", 1, stages[0].width, None, None)
        else:
            check.take("position", 1, None, stages[0].width)
    for name in check.arrays.keys() - check.weights.keys():
        if not name.endswith((".coords", ".mask")):
            raise InputError(f"The tensor for {name} has no place in this model. {_REMEDY}")
    return Architecture(version, channels, patch, tuple(stages), classes, check.weights)


def _needs_stem_norm(check: _Checker, layout: str) -> bool:
    """Only Microsoft's and OpenMMLab's models can be built without one, with patch_norm=False."""
    if layout == "microsoft":
        return check.has(r"^stem\.norm")
    if layout == "openmmlab":
        return check.has(r"(stem|merge)\.norm\.")
    return True


def _depths(check: _Checker) -> dict[int, int]:
    """The number of blocks in each stage, by the stage's index from 0."""
    depths: dict[int, int] = {}
    for name in check.arrays:
        if match := re.match(r"stage(\d+)\.block(\d+)\.", name):
            stage = int(match[1]) - 1
            depths[stage] = max(depths.get(stage, 0), int(match[2]))
    return depths


def _read_stage(check: _Checker, block: str, width: int, depth: int, version: int) -> Stage:
    if version == 1:
        heads = check.peek(f"{block}.table", None, None).shape[1]
    else:
        heads = len(check.peek(f"{block}.logit_scale", None, 1, 1))
    if width % heads:
        raise InputError(f"{block} has {heads} heads, which do not divide its width of {width}. {_REMEDY}")
    return Stage(width, depth, heads, len(check.peek(f"{block}.fc1.weight", None, width)), window=0)


def _take_block(check: _Checker, block: str, stage: Stage, version: int, qkv_bias: bool) -> None:
    width = stage.width
    _join_qkv(check, block, width, version, qkv_bias)
    check.layer(f"{block}.norm1", width)
    check.layer(f"{block}.qkv", 3 * width, width, bias=qkv_bias)
    check.layer(f"{block}.proj", width, width)
    check.layer(f"{block}.norm2", width)
    check.layer(f"{block}.fc1", stage.hidden, width)
    check.layer(f"{block}.fc2", width, stage.hidden)
    if version == 1:
        first = block.rpartition(".")[0] + ".block1.table"
        check.take(f"{block}.table", len(check.arrays[first]), stage.heads)
        return
    check.weights[f"{block}.logit_scale"] = check.take(f"{block}.logit_scale", stage.heads, 1, 1).ravel()
    check.layer(f"{block}.cpb1", None, 2)
    check.layer(f"{block}.cpb2", stage.heads, len(check.weights[f"{block}.cpb1.bias"]), bias=False)
    if qkv_bias:
        # V2 has no key bias. torchvision stores one and ignores it.
        bias = check.weights[f"{block}.qkv.bias"] = check.weights[f"{block}.qkv.bias"].copy()
        bias[width : 2 * width] = 0


def _join_qkv(check: _Checker, block: str, width: int, version: int, qkv_bias: bool) -> None:
    """Concatenate separate query, key and value layers into one."""
    if version == 2 and f"{block}.q.bias" in check.arrays:
        check.arrays.setdefault(f"{block}.k.bias", np.zeros(width, np.float32))
    shapes: dict[str, tuple[int, ...]] = {"weight": (width, width)}
    if qkv_bias:
        shapes["bias"] = (width,)
    for leaf, shape in shapes.items():
        names = [f"{block}.{part}.{leaf}" for part in "qkv"]
        if any(name in check.arrays for name in names):
            check.arrays[f"{block}.qkv.{leaf}"] = np.concatenate([check.peek(name, *shape) for name in names])
            for name in names:
                del check.arrays[name]


def _take_merge(check: _Checker, merge: str, width: int, version: int, unfolded: bool) -> None:
    """Take a patch-merging layer. An `unfolded` one is OpenMMLab's, which orders its input channels differently."""
    check.layer(f"{merge}.reduction", 2 * width, 4 * width, bias=False)
    # Only OpenMMLab's patch_norm=False drops the merge norms, and it drops the stem's with them.
    if not unfolded or check.has(r"(stem|merge)\.norm\."):
        check.layer(f"{merge}.norm", (4 if version == 1 else 2) * width)
    if unfolded:
        for name, array in check.weights.items():
            if name.startswith(merge) and array.shape[-1] == 4 * width:
                check.weights[name] = unfold_to_concat(array)


def _take_head(check: _Checker, found: Translation, last_stage: str, width: int) -> int:
    """Take the last norm and the head. Returns the number of classes, or 0 if there is no head."""
    if found.head_key and found.layout == "openmmlab":
        for leaf in ("weight", "bias"):
            check.arrays[f"norm.{leaf}"] = check.peek(f"{last_stage}.norm.{leaf}", width)
    if found.head_key or check.has(r"^norm\."):
        check.layer("norm", width)
    if not found.head_key:
        return 0
    check.layer("head", None, width, bias="head.bias" in check.arrays)
    if found.neck_key:
        check.arrays.setdefault("neck.weight", np.ones(width, np.float32))
        check.arrays.setdefault("neck.bias", np.zeros(width, np.float32))
        for name in [name for name in check.arrays if name.startswith("neck.")]:
            check.take(name, width)
    return len(check.weights["head.weight"])
