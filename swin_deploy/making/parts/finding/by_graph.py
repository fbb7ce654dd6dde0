"""Finding parts in a traced graph, by what its nodes compute: convolutions, linear layers, resizes and the like."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from swin_deploy.making.parts.base import Part
from swin_deploy.making.parts.finding.enlarging import mix_before_enlarging
from swin_deploy.making.parts.finding.epilogues import absorb_neighbours, absorb_reshaped_residuals
from swin_deploy.making.parts.finding.layout import keep_channels_last
from swin_deploy.making.parts.finding.masks import (
    choose_between_numbers,
    compute_before_repeating,
    count_in_floats,
    drop_empty_choices,
    show_scores_once,
)
from swin_deploy.making.parts.finding.passes_over_memory import drop_empty_slices, scale_small_factors
from swin_deploy.making.parts.finding.row_gathers import gather_rows
from swin_deploy.making.parts.finding.views import (
    cancel_transposes,
    move_reshapes_from_linear_layers,
    reshape_in_place_of_transposes,
)
from swin_deploy.making.parts.from_graph.editor import Editor, Facts
from swin_deploy.making.parts.kinds import finders
from swin_deploy.making.parts.kinds.gathered_attention import take_over_windows
from swin_deploy.making.parts.kinds.group_norm import unflatten_group_norms
from swin_deploy.making.parts.kinds.product import resize_before_products

# The passes that came with format 7. So did each finder that `refines`.
_REFINEMENTS = {
    drop_empty_slices,
    show_scores_once,
    count_in_floats,
    choose_between_numbers,
    unflatten_group_norms,
    scale_small_factors,
    cancel_transposes,
    reshape_in_place_of_transposes,
    move_reshapes_from_linear_layers,
    absorb_reshaped_residuals,
    take_over_windows,
}


def find_parts(model: ir.Model, facts: Facts, refine: bool) -> tuple[dict[str, Part], bool]:
    """Put a placeholder in the graph for each part that has a kernel.

    Returns them in the order in which they run, and whether a refinement changed the graph. Without `refine`, they are
    the parts that a bundle of an earlier format has.
    """

    def finding(stage: str) -> list[Callable[[Editor], None]]:
        return [finder.find for finder in finders() if finder.stage == stage]

    passes = [
        drop_empty_slices,
        *finding("trace"),
        resize_before_products,
        drop_empty_choices,
        compute_before_repeating,
        show_scores_once,
        count_in_floats,
        choose_between_numbers,
        unflatten_group_norms,
        keep_channels_last,
        *finding("channels last"),
        mix_before_enlarging,
        scale_small_factors,
        cancel_transposes,
        reshape_in_place_of_transposes,
        move_reshapes_from_linear_layers,
        absorb_neighbours,
        absorb_reshaped_residuals,
        *finding("rest"),
        take_over_windows,
        gather_rows,
        *finding("last"),
    ]
    refinements = _REFINEMENTS | {finder.find for finder in finders() if finder.refines}
    editor = Editor(model, facts)
    refined = False
    for apply in passes:
        if apply in refinements and not refine:
            continue
        edits = editor.edits
        apply(editor)
        model.graph.sort()
        refined |= apply in refinements and editor.edits > edits
    return editor.finish(), refined
