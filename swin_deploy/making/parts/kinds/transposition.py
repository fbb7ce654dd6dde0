"""A large transpose between two parts, or from a part to an output. ONNX Runtime's own uses one thread."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir
from torch import Tensor

from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.fused import Kernel
from swin_deploy.exporters.layers import FloatLinears
from swin_deploy.making.parts.base import Inputs, Part, Rounding
from swin_deploy.making.parts.from_graph.editor import MOST_AXES, Editor, Finder, attribute, name_of, operand
from swin_deploy.making.parts.placeholders import DOMAIN

_FEWEST_VALUES = 2**15
# Shorter rows would leave most of each vector empty.
_SHORTEST_ROW = 8
_VIEWS = ("Reshape", "Identity")


@dataclass(frozen=True, eq=False, kw_only=True)
class Transposition(Part):
    """`order` is as ONNX's `perm`."""

    kind = "transpose"

    order: tuple[int, ...]

    def kernel(self, inputs: Inputs) -> Kernel:
        digits = "".join(str(axis + 1) for axis in self.order)
        return Kernel("Transposition", 0.0, settings={"order": int(digits), "slope": 1.0})

    def write(self, g: Graph, inputs: Inputs, linears: FloatLinears) -> str:
        return g.op("Transpose", inputs["x"], perm=g.setting("perm", list(self.order)))

    def compute(self, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        return inputs["x"].permute(self.order).contiguous()


def find_transposes(editor: Editor) -> None:
    """One beside a standard operator is left alone, as ONNX Runtime may move it past that, or fuse the two."""
    for node in editor.nodes("Transpose"):
        x, result = operand(node, 0), node.outputs[0]
        shape = editor.shape(result)
        if "perm" not in node.attributes or len(shape) > MOST_AXES or math.prod(shape) < _FEWEST_VALUES:
            continue
        if not editor.shape(x) or min(shape[-1], editor.shape(x)[-1]) < _SHORTEST_ROW:
            continue
        source = _behind_views(x)
        if not source or any(each.domain != DOMAIN for each in (source, *_readers_of_values(result))):
            continue
        before = editor.part_of(source)
        name = before.name if before else name_of(node)
        part = Transposition(name=f"{name}.transpose", order=tuple(attribute(node, "perm")))
        # ONNX Runtime copies an output that other nodes read too, which takes longer than transposing twice.
        for naming in [reader for reader in result.consumers() if reader.outputs[0].is_graph_output()]:
            if naming.op_type == "Identity" and len(result.uses()) > 1:
                naming.replace_input_with(0, editor.add_part(part, {"x": x}, shape))
        editor.replace(result, editor.add_part(part, {"x": x}, shape))


def _behind_views(value: ir.Value) -> ir.Node | None:
    while (node := value.producer()) and node.op_type in _VIEWS:
        value = operand(node, 0)
    return node


def _readers_of_values(value: ir.Value) -> Iterator[ir.Node]:
    for reader in value.consumers():
        if reader.op_type in _VIEWS:
            yield from _readers_of_values(reader.outputs[0])
        elif reader.op_type != "Shape":
            yield reader


FINDER = Finder("last", find_transposes, refines=True)
