"""Finding window attention in a trace: self-attention whose scores get a bias that no input changes.

No name and no order of tensors counts. The weights of the queries, keys and values are measured by running the nodes
that make them, and so are the shift, the padding and the partition. A part must reproduce the recorded result.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
import torch

from swin_deploy.making.options import MAX_WINDOW
from swin_deploy.making.parts.base import EXACT
from swin_deploy.making.parts.from_graph.editor import Editor, Finder, Shape, attribute, name_of, operand
from swin_deploy.making.parts.from_graph.regions import Region, Walker, known_values
from swin_deploy.making.parts.kinds.window_attention import MeasuredAttention
from swin_deploy.making.parts.kinds.window_geometry import (
    Addend,
    Offsets,
    computed_geometry,
    constant_geometry,
    offsets_of,
    with_partition,
)
from swin_deploy.making.swin.weights import Linear
from swin_deploy.support.arrays import Array
from swin_deploy.support.sqnr import sqnr

_ACCEPTED_DB = 80.0
# A layer is probed with inputs of this size, beside which its bias costs no digits.
_PROBE = 2.0**16


@dataclass(frozen=True)
class _Scores:
    """`product` times `scale`, plus the addends."""

    product: ir.Node
    scale: float = 1.0
    addends: tuple[Addend, ...] = ()


@dataclass(frozen=True)
class _Site:
    """What looks like one attention, from its tokens in windows to their projection.

    qkv: from those tokens to the queries, the transposed keys and the values.
    before, after: the regions that might hold the partition and its reverse, with the longest first.
    """

    name: str
    shape: Shape
    scores: _Scores
    qkv: Region
    projection: Linear
    result: ir.Value
    before: list[Region]
    after: list[tuple[Region, ir.Value]]

    @property
    def needed(self) -> list[ir.Value]:
        regions = (self.qkv, *self.before[:1], *(region for region, _ in self.after[:1]))
        others = (value for region in regions for value in region.others)
        return [self.qkv.source, self.result, *(addend.value for addend in self.scores.addends), *others]


def find_window_attention(editor: Editor) -> None:
    walker = Walker(editor)
    sites = [site for node in editor.nodes("Softmax") if (site := _site_at(walker, node))]
    known = known_values(editor, [value for site in sites for value in site.needed])
    computed: dict[ir.Value, dict[str, ir.Value]] = {}
    # One site's result may be what another starts from, so all the inputs are settled before any is replaced.
    accepted = [pair for site in sites if (pair := _replacement(editor, site, known, computed))]
    for old, new in accepted:
        editor.replace(old, new)


def _site_at(walker: Walker, softmax: ir.Node) -> _Site | None:
    editor = walker.editor
    shape = editor.shape(softmax.outputs[0])
    if len(shape) < 4 or attribute(softmax, "axis", -1) not in (-1, len(shape) - 1):
        return None
    *leading, heads, area, keys = shape
    scores = _scores_of(walker, operand(softmax, 0), shape[-3:])
    *_, shares = walker.results(softmax.outputs[0], lambda node: _keeps_values(walker, node))
    mixing = _only_reader(walker, shares, "MatMul")
    if (
        not (scores and scores.addends and mixing and mixing.inputs[0] is shares)
        or not 1 < area == keys <= MAX_WINDOW**2
    ):
        return None
    factors = [operand(scores.product, 0), operand(scores.product, 1), operand(mixing, 1)]
    depth = (editor.shape(factors[0]) or [0])[-1]
    size = math.prod(leading) * heads * area * depth
    if any(math.prod(editor.shape(value)) != size or value not in editor.on_values for value in factors):
        return None

    def holds_tokens(value: ir.Value) -> bool:
        return editor.shape(value)[-1:] == (heads * depth,) and value in editor.on_values

    sources = filter(holds_tokens, walker.sources(factors, walker.is_affine))
    tokens = next((x for x in sources if math.prod(editor.shape(x)) == size), None)
    projected = _projection(walker, mixing.outputs[0], heads * depth)
    if not (tokens and projected) or math.prod(editor.shape(projected[1])) != size:
        return None
    qkv = Region(walker, tokens, factors)
    # Its weights are measured at one size, so no factor or addend may follow the size.
    if not editor.one_size and any(editor.constant(x) is None for x in qkv.coefficients):
        return None
    projection, result = projected
    before: list[Region] = []
    after: list[tuple[Region, ir.Value]] = []
    if editor.one_size:
        before = [Region(walker, x, [tokens]) for x in walker.sources([tokens], walker.moves) if holds_tokens(x)]
        after = [(Region(walker, result, [y]), y) for y in walker.results(result, walker.moves) if holds_tokens(y)]
    name = name_of(softmax).removesuffix(".softmax")
    own_shape = (math.prod(leading), heads, area, depth)
    return _Site(name, own_shape, scores, qkv, projection, result, before[::-1], after[::-1])


def _keeps_values(walker: Walker, node: ir.Node) -> bool:
    """Whether a node hands floats on in the same order."""
    return node.op_type in ("Reshape", "Identity", "Cast") and bool(walker.editor.shape(node.outputs[0]))


def _only_reader(walker: Walker, value: ir.Value, operator: str) -> ir.Node | None:
    readers = walker.readers(value)
    return readers[0] if len(readers) == 1 and readers[0].op_type == operator else None


def _scores_of(walker: Walker, value: ir.Value, last_axes: Shape) -> _Scores | None:
    editor = walker.editor
    node = value.producer()
    if not node or len(walker.readers(value)) != 1 or editor.shape(value)[-3:] != last_axes:
        return None
    if node.op_type == "MatMul":
        return _Scores(node)
    data = walker.data_inputs(node)
    is_known = node.op_type in ("Add", "Mul", "Div") or _keeps_values(walker, node)
    if not is_known or len(data) != 1 or math.prod(editor.shape(data[0])) != math.prod(editor.shape(value)):
        return None
    scores = _scores_of(walker, data[0], last_axes)
    if not scores or _keeps_values(walker, node):
        return scores
    other = operand(node, 1 if node.inputs[0] is data[0] else 0)
    if node.op_type == "Add":
        return replace(scores, addends=(*scores.addends, Addend(other, editor.shape(value))))
    number = editor.float_constant(other)
    if number is None or number.size != 1 or not number.any() or scores.addends or not walker.is_affine(node):
        return None
    return replace(scores, scale=scores.scale * (number.item() if node.op_type == "Mul" else 1 / number.item()))


def _projection(walker: Walker, attended: ir.Value, width: int) -> tuple[Linear, ir.Value] | None:
    editor = walker.editor
    *_, joined = walker.results(attended, walker.moves)
    product = _only_reader(walker, joined, "MatMul")
    matrix = editor.float_constant(product.inputs[1]) if product else None
    if not product or matrix is None or matrix.shape != (width, width):
        return None
    weight = np.array(matrix.T, order="C")
    if adding := _only_reader(walker, product.outputs[0], "Add"):
        for vector in map(editor.float_constant, adding.inputs):
            if vector is not None and vector.shape == (width,):
                return Linear("proj", weight, vector.copy()), adding.outputs[0]
    return Linear("proj", weight, None), product.outputs[0]


def _measured_qkv(site: _Site, known: Mapping[ir.Value, Array]) -> Linear:
    """The first probe is zero, and shows the bias. Each of the others has one channel, and shows its weights."""
    windows, heads, area, depth = site.shape
    width = heads * depth
    run = site.qkv.as_function(known)
    probes = _PROBE * np.eye(width + 1, width, -1, np.float32)
    results = []
    for first in range(0, len(probes), windows * area):
        own = probes[first : first + windows * area]
        query, key, value = run(np.pad(own, [(0, windows * area - len(own)), (0, 0)]))
        thirds = [site.scores.scale * query, key.reshape(windows, heads, depth, area).swapaxes(2, 3), value]
        by_token = np.stack([third.reshape(site.shape).swapaxes(1, 2) for third in thirds], axis=2)
        results.append(by_token.reshape(-1, 3 * width)[: len(own)])
    bias, *rows = np.concatenate(results).astype(np.float64)
    return Linear("qkv", np.array((rows - bias).T / _PROBE, np.float32, order="C"), bias.astype(np.float32))


def _replacement(
    editor: Editor, site: _Site, known: Mapping[ir.Value, Array], computed: dict[ir.Value, dict[str, ir.Value]]
) -> tuple[ir.Value, ir.Value] | None:
    """A tensor of the trace, and a new part's result for it. `computed` has the geometry of each mask so far."""
    offsets = offsets_of(site.scores.addends, site.shape, known)
    if not (part := _reproducing(site, offsets, known)):
        return None
    x = site.qkv.source
    result = site.result
    inputs: dict[str, ir.Value] = {}
    constants = [addend for addend in site.scores.addends if editor.constant(addend.value) is not None]
    varying = [addend for addend in site.scores.addends if addend not in constants]
    if varying and not editor.one_size:
        fixed = offsets_of(constants, site.shape, known)
        if varying[1:] or not varying[0].is_a_mask(editor) or fixed.is_masked:
            return None
        mask = varying[0].value
        if mask not in computed:
            computed[mask] = computed_geometry(editor, mask)
        inputs = computed[mask]
        part = replace(part, position_bias=fixed.bias, geometry={})
    elif found := with_partition(editor, offsets, site.before, site.after, known):
        geometry, x, result = found
        part = replace(part, geometry=geometry)
    elif repeating := constant_geometry(offsets, editor.images if offsets.is_masked else len(offsets.kinds)):
        part = replace(part, geometry=repeating)
    elif not editor.one_shape:
        return None
    return result, _shaped_as(editor, editor.add_part(part, {"x": x, **inputs}, editor.shape(x)), result)


def _reproducing(site: _Site, offsets: Offsets, known: Mapping[ir.Value, Array]) -> MeasuredAttention | None:
    """The part for the example's tokens in windows, if it gives their recorded result."""
    windows, heads, area, depth = site.shape
    geometry = constant_geometry(offsets, images=1)
    assert geometry
    part = MeasuredAttention(
        name=site.name,
        work=4 * windows * area * (heads * depth) ** 2,
        qkv=_measured_qkv(site, known),
        projection=site.projection,
        position_bias=offsets.bias,
        geometry=geometry,
    )
    ours = part.compute({"x": torch.from_numpy(known[site.qkv.source])}, EXACT).numpy()
    return part if sqnr(known[site.result].reshape(1, -1), ours.reshape(1, -1)) >= _ACCEPTED_DB else None


def _shaped_as(editor: Editor, new: ir.Value, old: ir.Value) -> ir.Value:
    shape = editor.shape(old)
    return new if editor.shape(new) == shape else editor.add("Reshape", new, [-1, *shape[1:]], shape=shape)


FINDER = Finder("trace", find_window_attention)
