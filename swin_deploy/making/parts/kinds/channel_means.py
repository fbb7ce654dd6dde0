"""The mean of each channel of a large map, as in channel attention."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch import Tensor

from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.fused import Kernel
from swin_deploy.exporters.layers import FloatLinears
from swin_deploy.exporters.moments import mean_by_axes
from swin_deploy.making.parts.base import Inputs, Part, Rounding
from swin_deploy.making.parts.from_graph.editor import Editor, Finder, attribute, name_of, operand

# A mean of fewer values takes no time.
_FEWEST_VALUES = 2**16


@dataclass(frozen=True, eq=False, kw_only=True)
class ChannelMeans(Part):
    """`axes` are all but the first and the last. The result keeps them, with a length of one."""

    kind = "channel means"

    axes: tuple[int, ...]

    def kernel(self, inputs: Inputs) -> Kernel:
        return Kernel("ChannelMeans", 0.0)

    def write(self, g: Graph, inputs: Inputs, linears: FloatLinears) -> str:
        return mean_by_axes(g, inputs["x"], *self.axes)

    def compute(self, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        return rounding.stored(inputs["x"]).mean(self.axes, keepdim=True)


def find_channel_means(editor: Editor) -> None:
    for node in editor.nodes("ReduceMean"):
        x = operand(node, 0)
        shape = editor.shape(x)
        if len(shape) not in (4, 5) or math.prod(shape) < _FEWEST_VALUES or not attribute(node, "keepdims", 1):
            continue
        axes = tuple(range(1, len(shape) - 1))
        stated = editor.constant(node.inputs[1]) if node.inputs[1:] else attribute(node, "axes")
        if stated is not None and tuple(stated) == axes:
            part = ChannelMeans(name=f"{name_of(node)}.means", axes=axes)
            editor.replace(node.outputs[0], editor.add_part(part, {"x": x}, editor.shape(node.outputs[0])))


FINDER = Finder("rest", find_channel_means, refines=True)
