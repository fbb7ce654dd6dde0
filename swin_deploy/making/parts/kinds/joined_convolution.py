"""A convolution of two maps side by side, as in a U-Net's decoder. Their Concat is never written."""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx_ir as ir

from swin_deploy.exporters.fused import Kernel
from swin_deploy.making.parts.base import Inputs
from swin_deploy.making.parts.from_graph.editor import Editor, Finder, attribute, operand
from swin_deploy.making.parts.kinds.convolution import Convolution, as_convolution
from swin_deploy.making.parts.placeholders import inputs_of


@dataclass(frozen=True, eq=False, kw_only=True)
class JoinedConvolution(Convolution):
    """The channels of its input `joined` follow those of `x`."""

    def kernel(self, inputs: Inputs) -> Kernel:
        return replace(super().kernel(inputs), operator="JoinedConvolution")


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
    plain = part if type(part) is Convolution else as_convolution(part, len(editor.shape(x)))
    return JoinedConvolution.of(plain) if plain else None


FINDER = Finder("last", find_joined_convolutions, refines=True)
