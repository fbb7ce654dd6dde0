"""Making one Gather of a chain of nodes that only copy whole rows of channels, as an unfold or a patch merging does.

It needs a graph of one shape. What the chain does is measured by running it.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from swin_deploy.making.parts.from_graph.editor import Editor
from swin_deploy.making.parts.from_graph.regions import Region, Walker, known_values
from swin_deploy.support.arrays import Array

_VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
# With shorter rows, the indices would take too much of the file and of the time.
_SHORTEST_ROW = 16


def gather_rows(editor: Editor) -> None:
    if not editor.one_shape:
        return
    walker = Walker(editor)
    for node in reversed(list(editor.nodes("Transpose", "Concat"))):  # The end of a chain comes first.
        if node.graph is editor.graph and walker.moves(node) and not node.outputs[0].is_graph_output():
            _shorten(walker, node.outputs[0])


def _shorten(walker: Walker, result: ir.Value) -> None:
    editor = walker.editor
    shape = editor.shape(result)
    for source in reversed(list(walker.sources([result], walker.moves))):
        width = math.gcd(shape[-1], editor.shape(source)[-1])
        region = Region(walker, source, [result])
        saved = _copied_only_for(editor, region, result) - math.prod(shape)
        if width < _SHORTEST_ROW or saved <= 0 or any(editor.constant(value) is None for value in region.others):
            continue
        rows = region.rows_moved(known_values(editor, region.others), width)
        # Padding costs one more copy of the source.
        if rows is not None and (rows.min() >= 0 or saved > math.prod(editor.shape(source))):
            editor.replace(result, _gathered(editor, source, rows, width, shape))
            return


def _copied_only_for(editor: Editor, region: Region, result: ir.Value) -> int:
    """How many values are written by the nodes that nothing but the result needs."""
    needless: set[ir.Node] = set()
    for node in reversed(region.nodes):
        others = (value for value in node.outputs if value is not result)
        if all(needless.issuperset(value.consumers()) and not value.is_graph_output() for value in others):
            needless.add(node)
    copies = (value for node in needless if node.op_type not in _VIEWS for value in node.outputs)
    return sum(math.prod(editor.shape(value)) for value in copies)


def _gathered(editor: Editor, source: ir.Value, rows: Array, width: int, shape: tuple[int, ...]) -> ir.Value:
    count = math.prod(editor.shape(source)) // width
    table = editor.add("Reshape", source, [count, width], shape=(count, width))
    if rows.min() < 0:
        table = editor.add("Pad", table, [0, 0, 1, 0], shape=(count + 1, width))
    indices = np.where(rows < 0, count, rows).astype(np.int32)
    gathered = editor.add("Gather", table, indices, shape=(len(rows), width))
    return editor.add("Reshape", gathered, list(shape), shape=shape)
