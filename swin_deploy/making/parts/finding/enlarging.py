"""An exact rewrite: mixing the channels of an enlarged map at the map's own size.

A convolution of joined maps is the sum of a convolution of each. Resizing and the mixing of channels are both linear,
and act on different axes, so for an enlarged map they may swap. It applies where the enlarged map has no other reader.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from swin_deploy.making.parts.from_graph.editor import Editor, attribute
from swin_deploy.making.parts.kinds.convolution import Convolution, EnlargedConvolution, add_convolution
from swin_deploy.making.parts.kinds.linear import LinearPart, add_linear
from swin_deploy.making.parts.kinds.resize import ResizeMap
from swin_deploy.making.parts.placeholders import inputs_of
from swin_deploy.support.arrays import Array

# A map must gain this many times its pixels, or the passes that the rewrite adds cost more than it saves.
_LEAST_GROWTH = 3


def mix_before_enlarging(editor: Editor) -> None:
    for node, part in editor.parts():
        if isinstance(part, LinearPart) or (isinstance(part, Convolution) and part.keeps_a_3x3_map):
            _split(editor, node, part)


def _split(editor: Editor, node: ir.Node, part: Convolution | LinearPart) -> None:
    maps = _joined(editor, inputs_of(node)["x"])
    is_enlarged = [_gains(editor, each) for each in maps]
    if not any(is_enlarged):
        return
    weights = np.split(part.weight, np.cumsum([editor.shape(each)[-1] for each in maps[:-1]]), axis=-1)
    pieces = list(zip(maps, weights, is_enlarged, strict=True))
    shape = editor.shape(node.outputs[0])
    total = None
    if plain := [(each, weight) for each, weight, enlarged in pieces if not enlarged]:
        weight = np.concatenate([weight for _, weight in plain], axis=-1)
        x = plain[0][0]
        if len(plain) > 1:
            x = editor.add("Concat", *(each for each, _ in plain), axis=3, shape=(*shape[:3], weight.shape[-1]))
        add = add_convolution if isinstance(part, Convolution) else add_linear
        total = add(editor, part.name, x, weight, part.bias)
    for each, weight, enlarged in pieces:
        if enlarged:
            total = _add_enlarged(editor, part, each, weight, total, shape)
    assert total
    editor.replace(node.outputs[0], total)


def _joined(editor: Editor, x: ir.Value) -> list[ir.Value]:
    """The maps whose channels make up x."""
    node = x.producer()
    if node and node.op_type == "Concat" and attribute(node, "axis") == 3 and len(editor.shape(x)) == 4:
        return [value for value in node.inputs if value] if editor.sole_reader(x) else [x]
    return [x]


def _gains(editor: Editor, x: ir.Value) -> bool:
    node = x.producer()
    if not node or not isinstance(editor.part_of(node), ResizeMap) or not editor.sole_reader(x):
        return False
    return math.prod(editor.shape(x)) >= _LEAST_GROWTH * math.prod(editor.shape(inputs_of(node)["x"]))


def _add_enlarged(
    editor: Editor,
    part: Convolution | LinearPart,
    enlarged: ir.Value,
    weight: Array,
    total: ir.Value | None,
    shape: tuple[int, ...],
) -> ir.Value:
    """Add one enlarged map's share to the `total`. The first share has the bias."""
    node = enlarged.producer()
    resize = editor.part_of(node)
    assert node
    assert isinstance(resize, ResizeMap)
    inputs = inputs_of(node) | ({"residual": total} if total else {})
    bias = None if total else part.bias
    if isinstance(part, LinearPart):
        return editor.add_part(resize, inputs | {"x": add_linear(editor, part.name, inputs["x"], weight, bias)}, shape)
    work = math.prod(editor.shape(inputs["x"])[:3]) * weight.size
    own = EnlargedConvolution(name=part.name, work=work, weight=weight.copy(), bias=bias, sampling=resize.sampling)
    return editor.add_part(own, inputs, shape)
