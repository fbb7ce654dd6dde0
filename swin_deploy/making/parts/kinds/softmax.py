"""A softmax of many short rows, such as the shares of a deformable attention's samples."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch import Tensor

from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.fused import Kernel
from swin_deploy.exporters.layers import FloatLinears
from swin_deploy.making.parts.base import Inputs, Part, Rounding
from swin_deploy.making.parts.from_graph.editor import MOST_AXES, Editor, Finder, attribute, name_of, operand

# ONNX Runtime spends a fixed time on each row, which longer ones hide.
_LONGEST_ROW = 32
_FEWEST_ROWS = 2**10


@dataclass(frozen=True, eq=False, kw_only=True)
class ShortSoftmax(Part):
    """Along the last axis."""

    kind = "softmax"

    def kernel(self, inputs: Inputs) -> Kernel:
        return Kernel("ShortSoftmax", 0.0)

    def write(self, g: Graph, inputs: Inputs, linears: FloatLinears) -> str:
        return g.op("Softmax", inputs["x"], axis=-1)

    def compute(self, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        return inputs["x"].softmax(-1)


def find_short_softmaxes(editor: Editor) -> None:
    for node in editor.nodes("Softmax"):
        shape = editor.shape(node.outputs[0])
        if not 2 <= len(shape) <= MOST_AXES or attribute(node, "axis", -1) not in (-1, len(shape) - 1):
            continue
        if shape[-1] <= _LONGEST_ROW and math.prod(shape[:-1]) >= _FEWEST_ROWS:
            part = ShortSoftmax(name=f"{name_of(node)}.softmax")
            editor.replace(node.outputs[0], editor.add_part(part, {"x": operand(node, 0)}, shape))


FINDER = Finder("last", find_short_softmaxes, refines=True)
