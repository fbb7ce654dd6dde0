"""Patch merging: each 2x2 group of tokens becomes one token that is twice as wide."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor, nn

from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.fused import Kernel
from swin_deploy.exporters.geometry import Grid
from swin_deploy.exporters.layers import FloatLinears, layer_norm
from swin_deploy.making.parts.base import Inputs, Rounding
from swin_deploy.making.parts.from_module.modules import layer_and_norm, weights_of
from swin_deploy.making.parts.from_module.submodule import Record, Submodule, SubmodulePart
from swin_deploy.making.parts.writing import Writer
from swin_deploy.making.sources.layouts import unfold_to_concat
from swin_deploy.making.swin.eager_layers import patch_merging
from swin_deploy.making.swin.weights import Linear
from swin_deploy.making.swin.windows import merged_grid
from swin_deploy.support.arrays import Size


@dataclass(frozen=True, eq=False)
class PatchMerging(Submodule):
    """A patch merging. Its weights are the linear layer `reduction` and perhaps a `norm`, before it or after it."""

    kind = "merge"

    norm_after: bool
    eps: float

    @property
    def parts(self) -> tuple[SubmodulePart[Any], ...]:
        return (Merge(name=self.name, of=self),)

    @property
    def widths(self) -> tuple[int, int]:
        outputs, inputs = self.weights["reduction.weight"].shape
        return inputs // 4, outputs

    def grid_after(self, grid: Any) -> Any:
        return merged_grid(grid)

    def size_cases(self, grid: Size) -> set[tuple[object, ...]]:
        return {("odd", axis, grid[axis] % 2) for axis in (0, 1)}

    @classmethod
    def from_module(cls, name: str, module: nn.Module) -> Self | None:
        if not (found := layer_and_norm(module)):
            return None
        layer, norm = found
        if not isinstance(layer, nn.Linear) or layer.in_features != 2 * layer.out_features or layer.in_features % 4:
            return None
        weights = weights_of("reduction", layer) | weights_of("norm", norm)
        return cls(name, weights, (0, 0), norm_after=len(norm.weight) != layer.in_features, eps=norm.eps)

    def candidates(self, record: Record) -> Iterable[Self]:
        yield self
        yield self._with_unfolded_channels()

    def _with_unfolded_channels(self) -> Self:
        """OpenMMLab orders the four neighbours' channels in another way."""
        joined = 4 * self.widths[0]
        changed = {key: unfold_to_concat(array) for key, array in self.weights.items() if array.shape[-1] == joined}
        return replace(self, weights=self.weights | changed)

    def write(self, writer: Writer, x: str, grid: Grid) -> tuple[list[str], Grid]:
        results, _ = super().write(writer, x, grid)
        return results, writer.geometry.halved(grid)


@dataclass(frozen=True, eq=False, kw_only=True)
class Merge(SubmodulePart[PatchMerging]):
    @property
    def layers(self) -> tuple[Linear, ...]:
        follows_norm = "norm.weight" in self.of.weights and not self.of.norm_after
        return (self.of.linear("reduction", "norm" if follows_norm else "tokens", has_outliers=True),)

    def kernel(self, inputs: Inputs) -> Kernel | None:
        assert self.place
        geometry, grid = self.place
        if "norm.weight" not in self.of.weights:
            return None
        return Kernel("Merge", self.of.eps, self.of.norm_after, variant="Padded" if geometry.may_be_odd(grid) else "")

    def write(self, g: Graph, inputs: Inputs, linears: FloatLinears) -> str:
        assert self.place
        geometry, grid = self.place
        (reduction,) = self.layers
        norm = self.of.norm("norm", self.of.eps)
        x = geometry.neighbours(g, inputs["x"], grid, self.of.widths[0], self.name)
        if self.of.norm_after:
            return layer_norm(g, linears.linear(g, x, reduction), norm)
        return linears.linear(g, linears.norm_before(g, x, norm, reduction), reduction)

    def compute(self, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        return patch_merging(inputs["x"], self.of.tensors(rounding), self.of.norm_after, self.of.eps)
