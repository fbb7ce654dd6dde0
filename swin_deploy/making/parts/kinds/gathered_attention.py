"""Attention of windows whose keys are other tokens than their queries, as in HAT's overlapping cross-attention.

It is a plain attention that takes over the nodes which cut its windows and join them again. What those do is measured
by running them, which needs a graph of one shape.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.fused import Kernel
from swin_deploy.exporters.layers import FloatLinears
from swin_deploy.making.parts.base import Inputs, Part, Rounding
from swin_deploy.making.parts.from_graph.editor import MOST_AXES, Editor, operand
from swin_deploy.making.parts.from_graph.regions import MOST_ROWS, Region, Walker, known_values
from swin_deploy.making.parts.kinds.plain_attention import MaskedAttention
from swin_deploy.making.parts.placeholders import inputs_of
from swin_deploy.support.arrays import Array

_SCORES_AT_ONCE = 2**22


@dataclass(frozen=True, eq=False, kw_only=True)
class GatheredAttention(Part):
    """Each token of `x` has its query, its key and its value side by side. It has 16 bits at least.

    gather: [windows, queries]. Each token is a query once.
    keys: [windows, keys]. One past the last token is padding, which is zero.
    position_bias: [heads, keys, queries].
    scale: of the queries.
    shape: of the result.
    """

    kind = "gathered attention"

    gather: Array
    keys: Array
    position_bias: Array
    scale: float
    shape: tuple[int, ...]

    @property
    def layer_names(self) -> list[str]:
        return [f"{self.name}.layer"]

    def kernel(self, inputs: Inputs) -> Kernel:
        return Kernel("GatheredAttention", 0.0)

    def write(self, g: Graph, inputs: Inputs, linears: FloatLinears) -> str:
        def stored(role: str, array: Array) -> str:
            return g.parameter(f"{self.name}.{role}", array)

        width = self.shape[-1]
        heads = len(self.position_bias)
        tokens = g.op("Pad", g.op("Reshape", inputs["x"], [-1, 3 * width]), [0, 0, 1, 0])

        def in_windows(third: int, index: str, order: list[int]) -> str:
            rows = g.op("Gather", g.op("Slice", tokens, [third * width], [(third + 1) * width], [1]), index)
            return g.op("Transpose", g.op("Reshape", rows, [len(self.keys), -1, heads, width // heads]), perm=order)

        keys = stored("keys", self.keys.ravel())
        query = in_windows(0, stored("gather", self.gather.ravel()), [0, 2, 1, 3])
        query = g.op("Mul", query, stored("scale", np.array([self.scale], np.float32)))
        bias = g.op("Transpose", stored("position_bias", self.position_bias), perm=[0, 2, 1])
        scores = g.op("Add", g.op("MatMul", query, in_windows(1, keys, [0, 2, 3, 1])), bias)
        y = g.op("MatMul", g.op("Softmax", scores, axis=-1), in_windows(2, keys, [0, 2, 1, 3]))
        rows = g.op("Reshape", g.op("Transpose", y, perm=[0, 2, 1, 3]), [-1, width])
        return g.op("Reshape", g.op("Gather", rows, stored("scatter", self._scatter)), list(self.shape))

    def compute(self, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        (name,) = self.layer_names
        bias = torch.from_numpy(self.position_bias).mT
        tokens = rounding.factor(inputs["x"], name).reshape(self.gather.size, -1)
        thirds = torch.nn.functional.pad(tokens, (0, 0, 0, 1)).unflatten(1, (3, len(bias), -1))
        windows_at_once = max(_SCORES_AT_ONCE // bias.numel(), 1)
        indices = (torch.from_numpy(index).long().split(windows_at_once) for index in (self.gather, self.keys))
        attended = []
        for gather, keys in zip(*indices, strict=True):
            query, key, value = (thirds[own, third].transpose(1, 2) for third, own in enumerate((gather, keys, keys)))
            attended.append((self.scale * query @ key.mT + bias).softmax(-1) @ value)
        rows = torch.cat(attended).transpose(1, 2).reshape(self.gather.size, -1)
        return rows[torch.from_numpy(self._scatter).long()].reshape(self.shape)

    @property
    def _scatter(self) -> Array:
        return np.argsort(self.gather.ravel()).astype(np.int32)


def take_over_windows(editor: Editor) -> None:
    if not editor.one_shape:
        return
    for node, part in editor.parts():
        if isinstance(part, MaskedAttention) and (found := _gathered(Walker(editor), node, part.name)):
            gathered, x, result = found
            y = editor.add_part(gathered, {"x": x}, gathered.shape)
            editor.replace(result, editor.add("Reshape", y, list(editor.shape(result)), shape=editor.shape(result)))
            editor.graph.sort()


def _gathered(walker: Walker, node: ir.Node, name: str) -> tuple[GatheredAttention, ir.Value, ir.Value] | None:
    """The part, with the tensors at its two ends."""
    editor = walker.editor
    inputs = inputs_of(node)
    queries, scale = _unscaled(editor, inputs["x"])
    bias = editor.float_constant(inputs.get("mask"))
    if bias is None or len(editor.shape(queries)) != 4 or not np.isfinite(bias).all():
        return None
    _, heads, area, depth = editor.shape(queries)
    if bias.shape[-3:] != (heads, area, editor.shape(inputs["keys"])[-1]) or bias.size != math.prod(bias.shape[-3:]):
        return None
    factors = [queries, inputs["keys"], inputs["values"]]
    for x in walker.sources(factors, walker.moves):
        shape = editor.shape(x)
        fits = shape[-1:] == (3 * heads * depth,) and math.prod(shape) == 3 * math.prod(editor.shape(queries))
        windows = _windows(editor, Region(walker, x, factors)) if fits and len(shape) <= MOST_AXES else None
        if windows and (result := _joined(walker, node.outputs[0], windows[0])):
            part = GatheredAttention(
                name=name,
                gather=windows[0],
                keys=windows[1],
                position_bias=bias.reshape(bias.shape[-3:]).swapaxes(1, 2).copy(),
                scale=scale,
                shape=(*shape[:-1], heads * depth),
            )
            return part, x, result
    return None


def _unscaled(editor: Editor, queries: ir.Value) -> tuple[ir.Value, float]:
    node = queries.producer()
    number = editor.float_constant(node.inputs[1]) if node and node.op_type == "Mul" else None
    return (operand(node, 0), float(number)) if node and number is not None and not number.ndim else (queries, 1.0)


def _windows(editor: Editor, region: Region) -> tuple[Array, Array] | None:
    """The tokens of the queries and of the keys, if the region does nothing but gather each third of them."""
    *leading, channels = editor.shape(region.source)
    tokens = math.prod(leading)
    if tokens >= MOST_ROWS or any(editor.constant(value) is None for value in region.others):
        return None
    run = region.as_function(known_values(editor, region.others))

    def by_slot(x: Array) -> list[Array]:
        """The three thirds, each as [windows, slots, width]."""
        query, key, value = run(x)
        thirds = (query.swapaxes(1, 2), key.transpose(0, 3, 1, 2), value.swapaxes(1, 2))
        return [third.reshape(*third.shape[:2], -1) for third in thirds]

    # Both count from 1, so that 0 is padding.
    numbers = by_slot(np.arange(1, tokens + 1).repeat(channels))
    columns = by_slot(np.tile(np.arange(1, channels + 1), tokens))
    for own, found, wanted in zip(numbers, columns, np.arange(1, channels + 1).reshape(3, -1), strict=True):
        if own.shape[-1] != len(wanted) or (own != own[..., :1]).any() or (found != wanted * (own != 0)).any():
            return None
    gather, keys, values = (own[..., 0].astype(np.int32) - 1 for own in numbers)
    if not np.array_equal(keys, values) or not np.array_equal(np.sort(gather, None), np.arange(tokens)):
        return None
    return gather, np.where(keys < 0, np.int32(tokens), keys)


def _joined(walker: Walker, attended: ir.Value, gather: Array) -> ir.Value | None:
    """The last tensor after the attention that has its tokens in their first order, each with all its heads."""
    editor = walker.editor
    windows, heads, area, depth = editor.shape(attended)
    # For each row of one head, in the result's order: that row in `attended`.
    rows = np.arange(windows * heads * area).reshape(windows, heads, area).swapaxes(1, 2).reshape(-1, heads)
    wanted = rows[np.argsort(gather, None)].ravel()
    for result in reversed(list(walker.results(attended, walker.moves))):
        region = Region(walker, attended, [result])
        if result.is_graph_output() or any(editor.constant(value) is None for value in region.others):
            continue
        moved = region.rows_moved(known_values(editor, region.others), depth)
        if moved is not None and np.array_equal(moved, wanted):
            return result
    return None
