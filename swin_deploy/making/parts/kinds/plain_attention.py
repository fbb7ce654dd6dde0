"""Plain attention, with or without an added mask: a product, a softmax and a second product."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
from torch import Tensor

from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.fused import Kernel
from swin_deploy.exporters.layers import FloatLinears
from swin_deploy.making.parts.base import Inputs, Part, Rounding
from swin_deploy.making.parts.from_graph.editor import MOST_AXES, Editor, Finder, Shape, attribute, name_of, operand

# Smaller sides would leave most of each vector empty.
_SHORTEST_SIDE = 8
# With deeper heads, the products take most of the time, and are faster as parts of their own in 16 bits.
_DEEPEST_HEAD = 128


@dataclass(frozen=True, eq=False, kw_only=True)
class MaskedAttention(Part):
    """softmax(`x` @ `keys` + `mask`) @ `values`, in float32. Only the mask may be broadcast, or absent."""

    kind = "plain attention"

    def kernel(self, inputs: Inputs) -> Kernel:
        return Kernel("MaskedAttention", 0.0, settings={"adds": int("mask" in inputs), "slope": 1.0})

    def write(self, g: Graph, inputs: Inputs, linears: FloatLinears) -> str:
        scores = g.op("MatMul", inputs["x"], inputs["keys"])
        if "mask" in inputs:
            scores = g.op("Add", scores, inputs["mask"])
        return g.op("MatMul", g.op("Softmax", scores, axis=-1), inputs["values"])

    def compute(self, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        scores = inputs["x"] @ inputs["keys"]
        if "mask" in inputs:
            scores = scores + inputs["mask"]
        return scores.softmax(-1) @ inputs["values"]


def find_attention(editor: Editor) -> None:
    for softmax in editor.nodes("Softmax"):
        shape = editor.shape(softmax.outputs[0])
        mixing = editor.sole_reader(softmax.outputs[0], "MatMul")
        if not (mixing and 2 <= len(shape) <= MOST_AXES) or attribute(softmax, "axis", -1) not in (-1, len(shape) - 1):
            continue
        scores = _scores_of(editor, operand(softmax, 0))
        if not scores or mixing.inputs[0] is not softmax.outputs[0]:
            continue
        factors = [operand(scores.product, 0), operand(scores.product, 1), operand(mixing, 1)]
        if not _suits_the_kernel(editor, factors, shape):
            continue
        queries, keys, values = factors
        if scores.scale != 1:
            queries = editor.add("Mul", queries, np.array(scores.scale, np.float32), shape=editor.shape(queries))
        inputs = {"x": queries, "keys": keys, "values": values}
        if scores.mask:
            inputs["mask"] = _unexpanded(editor, scores.mask)
        (result,) = mixing.outputs
        part = MaskedAttention(name=f"{name_of(softmax)}.attention")
        editor.replace(result, editor.add_part(part, inputs, editor.shape(result)))


@dataclass(frozen=True)
class _Scores:
    """`product` times `scale`, plus `mask`."""

    product: ir.Node
    scale: float = 1.0
    mask: ir.Value | None = None


def _scores_of(editor: Editor, value: ir.Value) -> _Scores | None:
    node = value.producer()
    if not (node and editor.sole_reader(value)):
        return None
    if node.op_type == "MatMul":
        return _Scores(node)
    if node.op_type not in ("Add", "Mul", "Div"):
        return None
    first, second = operand(node, 0), operand(node, 1)
    for inner, other in [(first, second)] if node.op_type == "Div" else [(first, second), (second, first)]:
        scores = _scores_of(editor, inner) if editor.shape(inner) == editor.shape(value) else None
        if not scores or scores.mask:
            continue
        if node.op_type == "Add":
            return replace(scores, mask=other) if editor.shape(other) else None
        number = editor.float_constant(other)
        if number is not None and number.ndim == 0 and number != 0:
            return replace(scores, scale=scores.scale * float(number if node.op_type == "Mul" else 1 / number))
    return None


def _suits_the_kernel(editor: Editor, factors: list[ir.Value], scores: Shape) -> bool:
    shapes = [editor.shape(value) for value in factors]
    if any(len(shape) != len(scores) or shape[:-2] != scores[:-2] for shape in shapes):
        return False
    # A constant may have the example's shape and still be broadcast over a larger batch.
    if not editor.one_shape and any(editor.constant(value) is not None for value in factors):
        return False
    depth, width = shapes[0][-1], shapes[2][-1]
    return min(scores[-1], depth, width) >= _SHORTEST_SIDE and max(depth, width) <= _DEEPEST_HEAD


def _unexpanded(editor: Editor, mask: ir.Value) -> ir.Value:
    """The kernel broadcasts by itself."""
    node = mask.producer()
    return operand(node, 0) if node and node.op_type == "Expand" and editor.shape(node.inputs[0]) else mask


FINDER = Finder("rest", find_attention)
