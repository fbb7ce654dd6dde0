"""Swin as the paper describes it: `torch.roll`, and masks built on the fly.

This is the reference where the source's library is not installed. It shares no geometry code with the
static rewrite, on purpose. Maps are [batch, height, width, channels].
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_deploy.values.options import Output
from swin_deploy.values.spec import Arrays, Size, Spec, block_name, merge_name, stage_name

Step = tuple[str, Callable[[Tensor], Tensor]]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu-tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
}


class PlainSwin:
    """Calibration replaces `linear` to watch or to quantise the layers of the blocks and merges.

    The gate also replaces `before_norm`, to round what a norm is given. `logits` is true for those, false for
    features, or else lists the kinds of output.
    """

    def __init__(self, spec: Spec, weights: Arrays, logits: bool | Collection[Output], device: str = "cpu") -> None:
        self.spec = spec
        self.logits = logits
        self._kinds = ["logits" if logits else "features"] if isinstance(logits, bool) else logits
        self.weights = {name: torch.from_numpy(array).to(device) for name, array in weights.items()}
        self.linear: Callable[[Tensor, str], Tensor] = self.float_linear
        self.before_norm: Callable[[Tensor], Tensor] = lambda x: x

    def __call__(self, x: Tensor) -> dict[str, Tensor]:
        return self.run_from(0, x)

    def steps(self) -> Iterator[Step]:
        """The stem, the blocks and the merges in order."""
        yield "stem", self._stem
        for i, stage in enumerate(self.spec.stages):
            if i:
                yield merge_name(i - 1), partial(self._merge, name=merge_name(i - 1))
            for j in range(stage.depth):
                yield block_name(i, j), partial(self._block, i=i, j=j)

    def half_steps(self) -> Iterator[tuple[str, str, int, Callable[[Tensor], Tensor]]]:
        """As `steps`, with each block in two. Yields the step's name, its half if any, its stage and the function."""
        yield "stem", "", 0, self._stem
        for i, stage in enumerate(self.spec.stages):
            if i:
                yield merge_name(i - 1), "", i, partial(self._merge, name=merge_name(i - 1))
            for j in range(stage.depth):
                for half, part in enumerate(("attention", "MLP"), 1):
                    yield block_name(i, j), part, i, partial(self._half_block, i=i, j=j, half=half)

    def run_from(self, first: int, x: Tensor) -> dict[str, Tensor]:
        """The outputs, given the input of step `first`. Stage maps that lie before it are left out."""
        ends = {block_name(i, stage.depth - 1): i for i, stage in enumerate(self.spec.stages)}
        outputs: dict[str, Tensor] = {}
        for position, (name, step) in enumerate(self.steps()):
            if position >= first:
                x = step(x)
            if position >= first - 1 and name in ends:
                outputs |= self.stage_outputs(ends[name], x)
        return outputs

    def stage_outputs(self, stage: int, x: Tensor) -> dict[str, Tensor]:
        """The outputs that follow from a stage's last map."""
        spec, outputs = self.spec, {}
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
        return self.float_linear(x, "head")

    def float_linear(self, x: Tensor, name: str) -> Tensor:
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def _norm(self, x: Tensor, name: str, eps: float) -> Tensor:
        if f"{name}.weight" not in self.weights:
            return x
        return F.layer_norm(
            self.before_norm(x), x.shape[-1:], self.weights[f"{name}.weight"], self.weights[f"{name}.bias"], eps
        )

    def _stem(self, x: Tensor) -> Tensor:
        patch, rule = self.spec.patch, self.spec.dialect.stem
        rows, columns = x.shape[2] % patch, x.shape[3] % patch
        if rule == "pad":
            x = F.pad(x, (0, -columns % patch, 0, -rows % patch))
        elif rule == "overpad" and (rows or columns):
            x = F.pad(x, (0, patch - columns, 0, patch - rows))
        x = F.conv2d(x, self.weights["stem.proj.weight"], self.weights["stem.proj.bias"], stride=patch)
        x = self._norm(x.permute(0, 2, 3, 1), "stem.norm", self.spec.outer_eps)
        if "position" in self.weights:
            x = x + F.interpolate(self.weights["position"][None], x.shape[1:3], mode="bicubic").permute(0, 2, 3, 1)
        return x

    def _merge(self, x: Tensor, name: str) -> Tensor:
        x = F.pad(x, (0, 0, 0, x.shape[2] % 2, 0, x.shape[1] % 2))
        x = torch.cat([x[:, 0::2, 0::2], x[:, 1::2, 0::2], x[:, 0::2, 1::2], x[:, 1::2, 1::2]], -1)
        if self.spec.version == 1:
            return self.linear(self._norm(x, f"{name}.norm", self.spec.outer_eps), f"{name}.reduction")
        return self._norm(self.linear(x, f"{name}.reduction"), f"{name}.norm", self.spec.outer_eps)

    def _name(self, i: int, j: int) -> str:
        return block_name(i, j)

    def _block(self, x: Tensor, i: int, j: int) -> Tensor:
        return self._half_block(self._half_block(x, i, j, 1), i, j, 2)

    def _half_block(self, x: Tensor, i: int, j: int, half: int) -> Tensor:
        """Half 1 is the attention and half 2 the MLP, each with its norm and residual."""
        branch = partial(self._shifted_windows if half == 1 else self._mlp, i=i, j=j)
        norm = partial(self._norm, name=f"{self._name(i, j)}.norm{half}", eps=self.spec.eps)
        return x + (branch(norm(x)) if self.spec.version == 1 else norm(branch(x)))

    def _mlp(self, x: Tensor, i: int, j: int) -> Tensor:
        name = self._name(i, j)
        return self.linear(_ACTIVATIONS[self.spec.activation](self.linear(x, f"{name}.fc1")), f"{name}.fc2")

    def _window(self, i: int, height: int, width: int) -> tuple[Size, Size]:
        """The window and the odd blocks' shift."""
        side, rule = self.spec.stages[i].window, self.spec.dialect.small_map
        if self.spec.built_for and "shrink" in rule:
            height, width = (length // self.spec.patch for length in self.spec.built_for)
            if rule == "shrink-by-height":
                height = width = height >> i
            else:
                height, width = math.ceil(height / 2**i), math.ceil(width / 2**i)
        if "axis" not in rule:
            height = width = min(height, width)
        down, across = (0 if length <= side and rule != "keep" else side // 2 for length in (height, width))
        return (min(side, height), min(side, width)) if "shrink" in rule else (side, side), (down, across)

    def _shifted_windows(self, x: Tensor, i: int, j: int) -> Tensor:
        _, height, width, _ = x.shape
        (h, w), (down, across) = self._window(i, height, width)
        down, across = (down, across) if j % 2 else (0, 0)
        padding = (0, 0, 0, -width % w, 0, -height % h)
        roll_first = self.spec.dialect.ragged == "roll-then-pad"
        if roll_first:
            x = F.pad(torch.roll(x, (-down, -across), (1, 2)), padding)
        else:
            x = torch.roll(F.pad(x, padding), (-down, -across), (1, 2))
        batch, rows, columns, channels = x.shape

        def partition(y: Tensor) -> Tensor:
            y = y.reshape(len(y), rows // h, h, columns // w, w, -1).transpose(2, 3)
            return y.reshape(len(y), -1, h * w, y.shape[-1])

        mask = None
        if down or across:
            regions = x.new_zeros(1, rows, columns, 1)
            regions[:, rows - down :] += 1
            regions[:, :, columns - across :] += 2
            regions = partition(regions)[0]
            mask = (regions != regions.transpose(1, 2))[:, None] * self.spec.dialect.mask_value
        x = self._attention(partition(x), i, self._name(i, j), (h, w), mask)
        x = x.reshape(batch, rows // h, columns // w, h, w, channels).transpose(2, 3)
        x = x.reshape(batch, rows, columns, channels)
        if roll_first:
            return torch.roll(x[:, :height, :width], (down, across), (1, 2))
        return torch.roll(x, (down, across), (1, 2))[:, :height, :width]

    def _attention(self, x: Tensor, i: int, name: str, window: Size, mask: Tensor | None) -> Tensor:
        """Self-attention within [batch, windows, area, channels]."""
        qkv = self.linear(x, f"{name}.qkv").unflatten(-1, (3, self.spec.stages[i].heads, -1))
        query, key, value = qkv.permute(3, 0, 1, 4, 2, 5)
        if self.spec.version == 1:
            scores = query @ key.mT * (self.spec.qk_scale or query.shape[-1] ** -0.5)
            table = self._table(name, window)
        else:
            scale = self.weights[f"{name}.logit_scale"].clamp(max=math.log(100)).exp()
            scores = F.normalize(query, dim=-1) @ F.normalize(key, dim=-1).mT * scale[:, None, None]
            table = self._continuous_table(name, window, self.spec.stages[i].pretrained_window)
        h, w = window
        places = torch.cartesian_prod(torch.arange(h), torch.arange(w))
        offsets = places[:, None] - places[None] + torch.tensor([h - 1, w - 1])
        scores = scores + table[offsets[..., 0], offsets[..., 1]].permute(2, 0, 1)
        scores = scores if mask is None else scores + mask
        return self.linear((scores.softmax(-1) @ value).transpose(2, 3).flatten(3), f"{name}.proj")

    def _continuous_table(self, name: str, window: Size, pretrained: int) -> Tensor:
        offsets = torch.cartesian_prod(*(torch.arange(1.0 - side, side) for side in window))
        offsets = 8 * offsets / torch.tensor([max((pretrained or side) - 1, 1) for side in window])
        hidden = self.float_linear(offsets.sign() * (offsets.abs() + 1).log2() / 3, f"{name}.cpb1").relu()
        return 16 * self.float_linear(hidden, f"{name}.cpb2").sigmoid().unflatten(0, (2 * window[0] - 1, -1))

    def _table(self, name: str, window: Size) -> Tensor:
        table = self.weights[f"{name}.table"]
        shape, side = (2 * window[0] - 1, 2 * window[1] - 1), math.isqrt(len(table))
        if side * side != len(table) or shape == (side, side):
            return table.unflatten(0, shape)
        planes = table.T.reshape(1, -1, side, side)
        if self.spec.dialect.table_resize == "bicubic":
            return F.interpolate(planes, shape, mode="bicubic")[0].permute(1, 2, 0)
        rows, columns = torch.meshgrid(*(_geometric_places(side, length) for length in shape), indexing="ij")
        grid = torch.stack([columns, rows], -1)[None]
        return F.grid_sample(planes, grid, padding_mode="border", align_corners=True)[0].permute(1, 2, 0)


def _geometric_places(before: int, after: int) -> Tensor:
    """Where timm reads an old table for each new offset, from -1 to 1. Old gaps are powers of a ratio."""
    steps, reach = before // 2, after // 2
    low, high = 1.01, 1.5
    while high - low > 1e-6:
        ratio = (low + high) / 2
        if (ratio**steps - 1) / (ratio - 1) > reach:
            high = ratio
        else:
            low = ratio
    offsets = torch.arange(-reach, reach + 1, dtype=torch.float64)
    whole = (torch.log1p(offsets.abs() * (ratio - 1)) / math.log(ratio)).floor()
    fraction = (offsets.abs() - (ratio**whole - 1) / (ratio - 1)) / ratio**whole
    return (offsets.sign() * (whole + fraction) / max(steps, 1)).float()
