"""Multi-scale deformable attention, as in Mask2Former and Grounding DINO.

A trace has it as a GridSample for each level, a Concat of the samples, a Mul by their shares and a ReduceSum, with many
reshapes between. We follow those to the tensors at their ends, and accept the part only if it reproduces the result.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.fused import Kernel
from swin_deploy.exporters.layers import FloatLinears
from swin_deploy.making.parts.base import Inputs, Part, Rounding
from swin_deploy.making.parts.from_graph.editor import Editor, Finder, Operand, Shape, attribute, name_of, operand
from swin_deploy.support.sqnr import sqnr

_MOVES = ("Reshape", "Transpose", "Unsqueeze", "Squeeze", "Flatten", "Slice", "Split", "Gather")
_MOST_SAMPLES = 64
_ACCEPTED_DB = 80.0


@dataclass(frozen=True, eq=False, kw_only=True)
class DeformableAttention(Part):
    """Its inputs are these.

    x: the values, [images, tokens, heads, depth], with the levels one after another.
    sides: [levels, 2], the rows and columns of each.
    offsets: [images, queries, heads, levels, points, 2]. A sample lies at `offsets * scale + base`, from -1 to 1.
    shares: [images, queries, heads, levels, points].
    """

    kind = "deformable attention"

    levels: int
    heads: int
    depth: int
    points: int

    def kernel(self, inputs: Inputs) -> Kernel:
        return Kernel("DeformableAttention", 0.0)

    def write(self, g: Graph, inputs: Inputs, linears: FloatLinears) -> str:
        """Each level's samples are summed before the next level's are made, which needs less memory than a trace."""
        sides = g.op("Cast", inputs["sides"], to=ir.DataType.INT64)
        values = g.op("Transpose", inputs["x"], perm=[0, 2, 3, 1])
        grids = g.op("Add", g.op("Mul", inputs["offsets"], inputs["scale"]), inputs["base"])
        grids = g.op("Transpose", grids, perm=[3, 0, 2, 1, 4, 5])
        shares = g.op("Transpose", inputs["shares"], perm=[3, 0, 2, 1, 4])
        start: str | list[int] = [0]
        total = ""
        for level in range(self.levels):
            index = np.array(level, np.int64)
            own_sides = g.op("Gather", sides, index)
            stop = g.op("Add", start, g.op("Mul", g.op("Gather", own_sides, [0]), g.op("Gather", own_sides, [1])))
            target = g.op("Concat", [-1, self.depth], own_sides, axis=0)
            planes = g.op("Reshape", g.op("Slice", values, start, stop, [3]), target)
            samples = g.op("GridSample", planes, _heads_as_images(g, g.op("Gather", grids, index), [self.points, 2]))
            own_shares = g.op("Unsqueeze", _heads_as_images(g, g.op("Gather", shares, index), [self.points]), [1])
            summed = g.op("ReduceSum", g.op("Mul", samples, own_shares), [-1], keepdims=0)
            total = g.op("Add", total, summed) if total else summed
            start = stop
        by_query = g.op("Reshape", g.op("Transpose", total, perm=[2, 0, 1]), [0, -1, self.heads * self.depth])
        return g.op("Transpose", by_query, perm=[1, 0, 2])

    def compute(self, inputs: dict[str, Tensor], rounding: Rounding) -> Tensor:
        sides = inputs["sides"].long().tolist()
        grids = inputs["offsets"] * inputs["scale"] + inputs["base"]
        levels = inputs["x"].split([rows * columns for rows, columns in sides], dim=1)
        total = torch.zeros(())
        for level, (values, own_sides) in enumerate(zip(levels, sides, strict=True)):
            planes = values.permute(0, 2, 3, 1).reshape(-1, self.depth, *own_sides)
            grid = grids[:, :, :, level].transpose(1, 2).flatten(0, 1)
            shares = inputs["shares"][:, :, :, level].transpose(1, 2).flatten(0, 1)
            total = total + (torch.nn.functional.grid_sample(planes, grid, align_corners=False) * shares[:, None]).sum(
                -1
            )
        return total.reshape(len(grids), self.heads * self.depth, -1).transpose(1, 2)


def _heads_as_images(g: Graph, x: str, last_axes: list[int]) -> str:
    """From [images, heads, queries, ...] to [images * heads, queries, ...]."""
    with g.geometry():
        queries = g.op("Slice", g.op("Shape", x), [2], [3])
    return g.op("Reshape", x, g.op("Concat", [-1], queries, last_axes, axis=0))


@dataclass(frozen=True)
class _Site:
    """The tensors at the ends of what looks like one attention. `planes` has each level's values."""

    part: DeformableAttention
    values: ir.Value
    grids: ir.Value
    shares: ir.Value
    planes: list[ir.Value]
    result: ir.Value


def find_deformable_attention(editor: Editor) -> None:
    sites = [site for node in editor.nodes("Concat") if (site := _site_at(editor, node))]
    if not sites:
        return
    recorded = iter(
        editor.record([value for site in sites for value in (site.values, site.grids, site.shares, site.result)])
    )
    # One site's result may be what another starts from, so all the inputs are settled before any is replaced.
    accepted = []
    for site in sites:
        values, grids, shares, result = (torch.from_numpy(next(recorded)) for _ in range(4))
        sides = torch.tensor([editor.shape(planes)[2:] for planes in site.planes])
        tensors = {"x": values, "offsets": grids, "scale": torch.ones(1), "base": torch.zeros(1), "shares": shares}
        if sqnr(result.numpy(), site.part.compute(tensors | {"sides": sides}, Rounding()).numpy()) >= _ACCEPTED_DB:
            inputs = {
                "x": site.values,
                **_affine(editor, site.grids),
                "shares": site.shares,
                "sides": _sides(editor, site),
            }
            accepted.append((site.result, editor.add_part(site.part, inputs, editor.shape(site.result))))
    for old, new in accepted:
        editor.replace(old, new)


def _site_at(editor: Editor, joining: ir.Node) -> _Site | None:
    samplers = [_back(value, lambda each: False).producer() for value in joining.inputs if value]
    if not all(node and node.op_type == "GridSample" and _is_usual(node) for node in samplers):
        return None
    planes = [operand(node, 0) for node in samplers if node]
    first = samplers[0]
    assert first
    grids = _back(operand(first, 1), lambda each: len(editor.shape(each)) == 6)
    if len(editor.shape(grids)) != 6 or not editor.shape(planes[0]):
        return None
    images, queries, heads, levels, points, _ = editor.shape(grids)
    depth = editor.shape(planes[0])[1]
    tokens = sum(rows * columns for _, _, rows, columns in map(editor.shape, planes))
    samples = _forward(editor, joining.outputs[0], ())
    weighing = editor.sole_reader(samples, "Mul")
    summing = weighing and editor.sole_reader(weighing.outputs[0], "ReduceSum")
    if not (weighing and summing) or levels != len(planes) or levels * points > _MOST_SAMPLES:
        return None
    shapes = [
        (images, tokens, heads, depth),
        (images, queries, heads, levels, points),
        (images, queries, heads * depth),
    ]
    values = _farthest(editor, planes[0], shapes[0])
    shares = _farthest(editor, operand(weighing, 1 if weighing.inputs[0] is samples else 0), shapes[1])
    result = _forward(editor, summing.outputs[0], shapes[2])
    has_sides = all((node := each.producer()) and node.op_type == "Reshape" for each in planes)
    if not (values and shares and has_sides) or editor.shape(result) != shapes[2]:
        return None
    part = DeformableAttention(
        name=f"{name_of(first)}.sampling", levels=levels, heads=heads, depth=depth, points=points
    )
    return _Site(part, values, grids, shares, planes, result)


def _is_usual(node: ir.Node) -> bool:
    settings = (attribute(node, "mode", "bilinear"), attribute(node, "padding_mode", "zeros"))
    return settings == ("bilinear", "zeros") and not attribute(node, "align_corners", 0)


def _back(value: ir.Value, is_wanted: Callable[[ir.Value], bool]) -> ir.Value:
    """Go back through the nodes that only move data, until a tensor is wanted or there are none."""
    while not is_wanted(value) and (node := value.producer()) and node.op_type in _MOVES:
        value = operand(node, 0)
    return value


def _farthest(editor: Editor, value: ir.Value, shape: Shape) -> ir.Value | None:
    """The earliest tensor of this shape that was only moved into the value. A later one may be a transposed square."""
    found = None
    while True:
        if editor.shape(value) == shape:
            found = value
        node = value.producer()
        if not node or node.op_type not in _MOVES:
            return found
        value = operand(node, 0)


def _forward(editor: Editor, value: ir.Value, shape: Shape) -> ir.Value:
    """The last tensor of this shape that the value is only reshaped and transposed into, or else the last of any."""
    found = None
    while reader := _data_reader(value):
        if reader.op_type not in ("Reshape", "Transpose", "Flatten") or reader.inputs[0] is not value:
            break
        value = reader.outputs[0]
        if editor.shape(value) == shape:
            found = value
    return found or value


def _data_reader(value: ir.Value) -> ir.Node | None:
    readers = [reader for reader in value.consumers() if reader.op_type != "Shape"]
    return readers[0] if len(readers) == 1 else None


def _affine(editor: Editor, grids: ir.Value) -> dict[str, ir.Value]:
    """The grids as `offsets * scale + base`. The arithmetic that led to them moves onto the two small tensors."""
    full = editor.shape(grids)
    offsets = grids
    scale: Operand = np.ones(1, np.float32)
    base: Operand = np.zeros(1, np.float32)
    while (node := offsets.producer()) and node.op_type in ("Add", "Sub", "Mul", "Div"):
        is_large = [editor.shape(value) == full for value in node.inputs]
        if is_large[0] == is_large[1] or (is_large[1] and node.op_type in ("Sub", "Div")):
            break
        small = operand(node, is_large.index(False))
        if node.op_type in ("Mul", "Div"):
            scale = editor.add(node.op_type, scale, small)
        else:
            base = editor.add(node.op_type, base, editor.add("Mul", scale, small))
        offsets = operand(node, is_large.index(True))
    return {"offsets": offsets, "scale": editor.value_of(scale), "base": editor.value_of(base)}


def _sides(editor: Editor, site: _Site) -> ir.Value:
    if editor.one_size:
        return editor.value_of(np.array([editor.shape(planes)[2:] for planes in site.planes], np.int32))
    targets = (_shape_of(editor, planes) for planes in site.planes)
    joined = editor.add("Concat", *(editor.add("Slice", target, [2], [4]) for target in targets), axis=0)
    return editor.add("Cast", editor.add("Reshape", joined, [-1, 2]), to=ir.DataType.INT32)


def _shape_of(editor: Editor, planes: ir.Value) -> ir.Value:
    """The target of the Reshape that made them, so that they need not be made, unless it leaves a length open."""
    reshape = planes.producer()
    assert reshape
    target = operand(reshape, 1)
    joining = target.producer()
    pieces = joining.inputs if joining and joining.op_type == "Concat" else [target]
    is_open = any((lengths <= 0).any() for lengths in map(editor.constant, pieces) if lengths is not None)
    return editor.add("Shape", planes) if is_open else target


FINDER = Finder("trace", find_deformable_attention)
