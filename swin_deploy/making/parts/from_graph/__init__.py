"""Finding parts in a traced graph, by what its nodes compute: convolutions, linear layers, resizes and the like.

Each becomes one placeholder node, as a Swin block does, and later a fused node with a kernel of its own.
"""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from swin_deploy.making.parts.from_graph.attention import find_attention
from swin_deploy.making.parts.from_graph.base import TracedPart
from swin_deploy.making.parts.from_graph.deformable import find_deformable_attention
from swin_deploy.making.parts.from_graph.editor import Editor, Facts
from swin_deploy.making.parts.from_graph.enlarging import mix_before_enlarging
from swin_deploy.making.parts.from_graph.epilogues import absorb_neighbours
from swin_deploy.making.parts.from_graph.layout import keep_channels_last
from swin_deploy.making.parts.from_graph.linear import find_linear_layers
from swin_deploy.making.parts.from_graph.masks import compute_before_repeating, drop_empty_choices
from swin_deploy.making.parts.from_graph.product import find_products, resize_before_products
from swin_deploy.making.parts.from_graph.row_gathers import gather_rows
from swin_deploy.making.parts.from_graph.window_finding import find_window_attention

_PASSES = (
    find_window_attention,
    find_deformable_attention,
    resize_before_products,
    drop_empty_choices,
    compute_before_repeating,
    keep_channels_last,
    find_linear_layers,
    mix_before_enlarging,
    absorb_neighbours,
    find_attention,
    find_products,
    gather_rows,
)


@dataclass(frozen=True)
class Fusion:
    """A graph with a placeholder for each of these parts, which are in the order in which they run."""

    model: ir.Model
    parts: dict[str, TracedPart]


def fuse(model: ir.Model, facts: Facts) -> Fusion:
    """Edit the graph in place."""
    editor = Editor(model, facts)
    for apply in _PASSES:
        apply(editor)
        model.graph.sort()
    return Fusion(model, editor.finish())
