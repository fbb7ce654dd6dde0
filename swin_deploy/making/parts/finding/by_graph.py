"""Finding parts in a traced graph, by what its nodes compute: convolutions, linear layers, resizes and the like."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from swin_deploy.making.parts.base import Part
from swin_deploy.making.parts.finding.enlarging import mix_before_enlarging
from swin_deploy.making.parts.finding.epilogues import absorb_neighbours
from swin_deploy.making.parts.finding.layout import keep_channels_last
from swin_deploy.making.parts.finding.masks import compute_before_repeating, drop_empty_choices
from swin_deploy.making.parts.finding.passes_over_memory import drop_empty_slices, scale_small_factors
from swin_deploy.making.parts.finding.row_gathers import gather_rows
from swin_deploy.making.parts.from_graph.editor import Editor, Facts
from swin_deploy.making.parts.kinds import finders
from swin_deploy.making.parts.kinds.gathered_attention import take_over_windows
from swin_deploy.making.parts.kinds.product import resize_before_products


def find_parts(model: ir.Model, facts: Facts) -> dict[str, Part]:
    """Put a placeholder in the graph for each part that has a kernel. Returns them in the order in which they run."""

    def finding(stage: str) -> list[Callable[[Editor], None]]:
        return [finder.find for finder in finders() if finder.stage == stage]

    passes = [
        drop_empty_slices,
        *finding("trace"),
        resize_before_products,
        drop_empty_choices,
        compute_before_repeating,
        keep_channels_last,
        *finding("channels last"),
        mix_before_enlarging,
        scale_small_factors,
        absorb_neighbours,
        *finding("rest"),
        take_over_windows,
        gather_rows,
    ]
    editor = Editor(model, facts)
    for apply in passes:
        apply(editor)
        model.graph.sort()
    return editor.finish()
