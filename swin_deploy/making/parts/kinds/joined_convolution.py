"""A convolution of two maps side by side, as in a U-Net's decoder. Their Concat is never written."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace

import onnx_ir as ir
import torch
from torch import Tensor

from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.fused import Kernel
from swin_deploy.exporters.layers import FloatLinears
from swin_deploy.making.parts.base import Inputs, Rounding
from swin_deploy.making.parts.from_graph.editor import Editor, Finder, attribute, operand
from swin_deploy.making.parts.kinds.convolution import Convolution
from swin_deploy.making.parts.kinds.linear import LinearPart
from swin_deploy.making.parts.placeholders import inputs_of


@dataclass(frozen=True, eq=False, kw_only=True)
class JoinedConvolution(Convolution):
    """The channels of its input `joined` follow those of `x`."""

    def kernel(self, inputs: Inputs) -> Kernel:
        return replace(super().kernel(inputs), operator="JoinedConvolution")

    def write(self, g: Graph, inputs: Inputs, linears: FloatLinears) -> str:
        return super().write(g, inputs | {"x": g.op("Concat", inputs["x"], inputs["joined"], axis=-1)}, linears)

    def compute(self, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        x = torch.cat([inputs["x"], inputs["joined"]], -1)
        if {*self.weight.shape[1:-1], *self.strides, self.shuffle} == {1} and not any(self.pads):
            return self.compute_ending(rounding.linear(x, self.layer), inputs)  # Each pixel is rounded by itself.
        return super().compute(inputs | {"x": x}, rounding)


def find_joined_convolutions(editor: Editor) -> None:
    """It applies only where nothing but convolutions reads the Concat."""
    for node in editor.nodes("Concat"):
        (whole,) = node.outputs
        rank = len(editor.shape(whole))
        if rank not in (4, 5) or attribute(node, "axis") % rank != rank - 1:
            continue
        if len(node.inputs) != 2 or not all(map(editor.shape, node.inputs)):
            continue
        readers = [(reader, part) for reader in whole.consumers() if (part := _joined_form(editor, reader, whole))]
        if len(readers) < len(whole.uses()):
            continue
        for reader, part in readers:
            inputs = inputs_of(reader) | {"x": operand(node, 0), "joined": operand(node, 1)}
            editor.replace(reader.outputs[0], editor.add_part(part, inputs, editor.shape(reader.outputs[0])))


def _joined_form(editor: Editor, node: ir.Node, x: ir.Value) -> JoinedConvolution | None:
    """Of the node's part, if that is a convolution of x."""
    part = editor.part_of(node)
    if not part or inputs_of(node)["x"] is not x:
        return None
    if type(part) is Convolution:
        return JoinedConvolution(**{field.name: getattr(part, field.name) for field in fields(part)})
    if type(part) is not LinearPart or part.norm or part.activation.gelu:
        return None
    ones = (1,) * (len(editor.shape(x)) - 2)
    return JoinedConvolution(
        name=part.name,
        work=part.work,
        activation=part.activation,
        weight=part.weight.reshape(len(part.weight), *ones, -1),
        bias=part.bias,
        strides=ones,
        pads=(0,) * len(ones),
    )


FINDER = Finder("last", find_joined_convolutions, refines=True)
