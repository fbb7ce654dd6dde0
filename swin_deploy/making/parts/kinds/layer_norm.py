"""A LayerNorm that no other part has taken over, as when two layers read its result."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import onnx_ir as ir
from torch import Tensor

from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.fused import Kernel
from swin_deploy.exporters.layers import FloatLinears, layer_norm
from swin_deploy.making.parts.base import Inputs, Part, Rounding
from swin_deploy.making.parts.from_graph.editor import MOST_AXES, Editor, Finder, attribute, name_of, operand
from swin_deploy.making.parts.layers import compute_norm
from swin_deploy.making.swin.weights import Norm

# A norm of fewer values takes no time.
_FEWEST_VALUES = 2**16


@dataclass(frozen=True, eq=False, kw_only=True)
class LayerNorm(Part):
    kind = "layer norm"

    norm: Norm

    def kernel(self, inputs: Inputs) -> Kernel:
        return Kernel("LayerNorm", self.norm.eps)

    def write(self, g: Graph, inputs: Inputs, linears: FloatLinears) -> str:
        return layer_norm(g, inputs["x"], replace(self.norm, name=f"{self.name}.norm"))

    def compute(self, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        return compute_norm(rounding.stored(inputs["x"]), self.norm)


def norm_of(editor: Editor, node: ir.Node) -> Norm | None:
    """That of a LayerNormalization node, if it is along the last axis and has constant weights."""
    shape = editor.shape(node.inputs[0])
    vectors = [editor.float_constant(value) for value in node.inputs[1:]]
    if len(vectors) != 2 or len(node.outputs) != 1 or attribute(node, "axis", -1) not in (-1, len(shape) - 1):
        return None
    weight, bias = vectors
    if weight is None or bias is None or not weight.shape == bias.shape == shape[-1:]:
        return None
    return Norm("norm", weight.copy(), bias.copy(), attribute(node, "epsilon", 1e-5))


def find_layer_norms(editor: Editor) -> None:
    for node in editor.nodes("LayerNormalization"):
        x = operand(node, 0)
        shape = editor.shape(x)
        if math.prod(shape) >= _FEWEST_VALUES and len(shape) <= MOST_AXES and (norm := norm_of(editor, node)):
            editor.replace(node.outputs[0], editor.add_part(LayerNorm(name=name_of(node), norm=norm), {"x": x}, shape))


FINDER = Finder("rest", find_layer_norms, refines=True)
