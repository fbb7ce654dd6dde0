"""Finding a GELU in the five nodes that a trace has for it."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from swin_deploy.making.parts.from_graph.editor import MOST_AXES, Editor, name_of, operand
from swin_deploy.making.parts.kinds.convolution import Convolution
from swin_deploy.making.parts.kinds.gelu import Gelu
from swin_deploy.making.parts.kinds.linear import LinearPart
from swin_deploy.making.parts.placeholders import inputs_of

# A GELU of fewer values takes no time.
_FEWEST_VALUES = 2**15


def gelu_of(editor: Editor, x: ir.Value) -> ir.Value | None:
    """x * (erf(x / sqrt(2)) + 1) * 0.5, if nothing else reads x."""
    doubled = _twice_gelu_of(editor, x)
    halving = doubled and editor.sole_reader(doubled, "Mul")
    return halving.outputs[0] if halving and _has_number(editor, halving, 0.5) else None


def fuse_lone_gelus(editor: Editor) -> None:
    """Those that no linear layer has taken over."""
    for node in editor.nodes("Div"):
        x = operand(node, 0)
        shape = editor.shape(x)
        if math.prod(shape) < _FEWEST_VALUES or len(shape) > MOST_AXES:
            continue
        before = editor.part_of(x.producer())
        gelu = Gelu(name=f"{before.name if before else name_of(node)}.gelu")
        if result := gelu_of(editor, x):
            editor.replace(result, editor.add_part(gelu, {"x": x}, shape))
        elif doubled := _twice_gelu_of(editor, x):
            _fuse_before_layer(editor, gelu, x, doubled)


def _fuse_before_layer(editor: Editor, gelu: Gelu, x: ir.Value, doubled: ir.Value) -> None:
    """The simplifier moves the factor of 0.5 into the weights of a convolution that follows. This takes it back."""
    reader = editor.sole_reader(doubled)
    layer = editor.part_of(reader)
    if not reader or not isinstance(layer, (Convolution, LinearPart)) or inputs_of(reader)["x"] is not doubled:
        return
    if isinstance(layer, LinearPart) and layer.norm:
        return
    inputs = inputs_of(reader) | {"x": editor.add_part(gelu, {"x": x}, editor.shape(x))}
    (result,) = reader.outputs
    editor.replace(result, editor.add_part(replace(layer, weight=2 * layer.weight), inputs, editor.shape(result)))


def _twice_gelu_of(editor: Editor, x: ir.Value) -> ir.Value | None:
    divisions = [reader for reader in x.consumers() if reader.op_type == "Div" and reader.inputs[0] is x]
    if len(x.uses()) != 2 or len(divisions) != 1 or not _has_number(editor, divisions[0], math.sqrt(2)):
        return None
    chain = [divisions[0]]
    for operator in ("Erf", "Add", "Mul"):
        if not (reader := editor.sole_reader(chain[-1].outputs[0], operator)):
            return None
        chain.append(reader)
    _, _, adding, gating = chain
    return gating.outputs[0] if _has_number(editor, adding, 1) and x in gating.inputs else None


def _has_number(editor: Editor, node: ir.Node, number: float) -> bool:
    constants = (editor.float_constant(value) for value in node.inputs)
    return any(each is not None and each.ndim == 0 and np.isclose(each, number, rtol=1e-6) for each in constants)
