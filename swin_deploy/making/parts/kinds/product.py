"""The product of two activations, such as attention's scores or the masks that queries make of a map."""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx_ir as ir
from torch import Tensor

from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.fused import Kernel
from swin_deploy.exporters.layers import FloatLinears
from swin_deploy.making.parts.base import Inputs, Part, Rounding
from swin_deploy.making.parts.from_graph.editor import MOST_AXES, Editor, Finder, attribute, name_of, operand
from swin_deploy.making.parts.kinds.resize import sampling_of

# Packing the right factor pays only if enough rows share it.
_SHORTEST_SIDE = 32
_LEAST_WORK = 2**20


@dataclass(frozen=True, eq=False, kw_only=True)
class Product(Part):
    """`x` times `right`, as MatMul has it, with no broadcasting. It has 16 bits at least."""

    kind = "product"

    @property
    def layer_names(self) -> list[str]:
        return [f"{self.name}.layer"]

    def kernel(self, inputs: Inputs) -> Kernel:
        return Kernel("Product", 0.0)

    def write(self, g: Graph, inputs: Inputs, linears: FloatLinears) -> str:
        return g.op("MatMul", inputs["x"], inputs["right"])

    def compute(self, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        (name,) = self.layer_names
        return rounding.factor(inputs["x"], name) @ rounding.factor(inputs["right"], name)


def resize_before_products(editor: Editor) -> None:
    """An exact rewrite: where only a shrunk copy of mixed planes is read, shrink the planes and then mix them."""
    shrunk: dict[tuple[object, ...], ir.Value] = {}
    for node in editor.nodes("Einsum"):
        resize = editor.sole_reader(node.outputs[0], "Resize")
        sampling = sampling_of(editor, resize) if resize else None
        if not (resize and editor.one_shape and _mixes_planes(editor, node)) or sampling is None:
            continue
        result = editor.shape(resize.outputs[0])
        planes = operand(node, 1)
        shape = (*editor.shape(planes)[:2], *result[2:])
        if math.prod(shape) >= math.prod(editor.shape(planes)):
            continue
        key = (planes, shape, sampling)
        if key not in shrunk:
            attributes = {name: each.value for name, each in resize.attributes.items()}
            shrunk[key] = editor.add("Resize", planes, None, None, list(shape), shape=shape, **attributes)
            _inherit_name(shrunk[key], resize)
        mixed = editor.add("Einsum", operand(node, 0), shrunk[key], shape=result, equation=attribute(node, "equation"))
        _inherit_name(mixed, node)
        editor.replace(resize.outputs[0], mixed)


def find_products(editor: Editor) -> None:
    flattened: dict[ir.Value, ir.Value] = {}
    for node in editor.nodes("MatMul", "Einsum"):
        left, right = (editor.shape(value) for value in (*node.inputs, None)[:2])
        is_einsum = node.op_type == "Einsum"
        if is_einsum and _mixes_planes(editor, node):
            right = (*right[:2], right[2] * right[3])
        elif is_einsum:
            continue
        if not 2 <= len(left) <= MOST_AXES or len(right) != len(left) or left[:-2] != right[:-2]:
            continue
        work = math.prod(left) * right[-1]
        # A constant may have the example's shape and still be broadcast over a larger batch.
        may_broadcast = not editor.one_shape and any(editor.constant(value) is not None for value in node.inputs)
        if min(*left[-2:], right[-1]) < _SHORTEST_SIDE or work < _LEAST_WORK or may_broadcast:
            continue
        x, factor = operand(node, 0), operand(node, 1)
        part = Product(name=f"{name_of(node)}.product", work=work)
        if not is_einsum:
            result = editor.add_part(part, {"x": x, "right": factor}, (*left[:-1], right[-1]))
        else:
            if factor not in flattened:
                flattened[factor] = editor.add("Reshape", factor, [0, 0, -1], shape=right)
            flat = editor.add_part(part, {"x": x, "right": flattened[factor]}, (*left[:-1], right[-1]))
            target = editor.add("Concat", [0, 0], editor.add("Slice", editor.add("Shape", factor), [2], [4]), axis=0)
            result = editor.add("Reshape", flat, target, shape=editor.shape(node.outputs[0]))
        editor.replace(node.outputs[0], result)


def _mixes_planes(editor: Editor, node: ir.Node) -> bool:
    """Whether an Einsum is `bqc,bchw->bqhw`, in any letters."""
    equation = attribute(node, "equation").replace(" ", "")
    letters = list(dict.fromkeys(filter(str.isalpha, equation)))
    if len(letters) != 5 or equation.translate(dict(zip(map(ord, letters), "bqchw", strict=True))) != "bqc,bchw->bqhw":
        return False
    left, right = (editor.shape(value) for value in node.inputs)
    return bool(left and right) and (left[0], left[2]) == right[:2]


def _inherit_name(value: ir.Value, original: ir.Node) -> None:
    node = value.producer()
    assert node
    node.name = f"{original.name}_shrunk"


FINDER = Finder("rest", find_products)
