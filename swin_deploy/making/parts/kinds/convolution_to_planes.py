"""A 3x3 convolution with few channels and outputs, whose result is wanted as planes, as a U-Net's last is."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.fused import Kernel
from swin_deploy.exporters.layers import FloatLinears
from swin_deploy.kernels.contract import PANEL
from swin_deploy.making.parts.base import Inputs, Rounding
from swin_deploy.making.parts.from_graph.editor import Editor, attribute
from swin_deploy.making.parts.kinds.convolution import Convolution
from swin_deploy.making.parts.layers import to_planes, write_planes
from swin_deploy.making.parts.placeholders import inputs_of

# With more weights for a tap, Winograd's algorithm and a transpose are faster. Products in floats cost twice as much.
_MOST_INT8_WEIGHTS = 384
_MOST_FLOAT_WEIGHTS = 128
_MOST_CHANNELS = 32
# The kernel works on long runs of a row.
_SHORTEST_ROW = 128


@dataclass(frozen=True, eq=False, kw_only=True)
class ConvolutionToPlanes(Convolution):
    takes_residual = False

    def kernel(self, inputs: Inputs) -> Kernel:
        settings = {"outputs": len(self.weight), "side": 3, "slope": float(self.activation.slope)}
        return Kernel("ConvolutionToPlanes", 0.0, settings=settings)

    def write(self, g: Graph, inputs: Inputs, linears: FloatLinears) -> str:
        return write_planes(g, super().write(g, inputs, linears))

    def compute(self, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        return super().compute(inputs, rounding).movedim(-1, 1)

    def judged(self, result: Tensor, inputs: dict[str, Tensor]) -> Tensor:
        return result.movedim(1, -1)


def find_convolutions_to_planes(editor: Editor) -> None:
    for node, part in editor.parts():
        transpose = editor.sole_reader(node.outputs[0], "Transpose")
        if type(part) is not Convolution or not transpose or attribute(transpose, "perm") != to_planes(4):
            continue
        inputs = inputs_of(node)
        _, _, breadth, channels = editor.shape(inputs["x"])
        most = _MOST_INT8_WEIGHTS if editor.int8 else _MOST_FLOAT_WEIGHTS
        is_thin = PANEL <= channels <= _MOST_CHANNELS and channels * len(part.weight) <= most
        if is_thin and part.keeps_a_3x3_map and breadth >= _SHORTEST_ROW and "residual" not in inputs:
            (planes,) = transpose.outputs
            editor.replace(planes, editor.add_part(ConvolutionToPlanes.of(part), inputs, editor.shape(planes)))
