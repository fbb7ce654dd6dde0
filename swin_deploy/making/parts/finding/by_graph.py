"""Finding parts in a traced graph, by what its nodes compute: convolutions, linear layers, resizes and the like."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import onnx_ir as ir

from swin_deploy.bundle.recipes import Recipe
from swin_deploy.making.parts.base import Part
from swin_deploy.making.parts.finding.enlarging import mix_before_enlarging
from swin_deploy.making.parts.finding.epilogues import absorb_neighbours, absorb_reshaped_residuals
from swin_deploy.making.parts.finding.gelus import fuse_lone_gelus
from swin_deploy.making.parts.finding.layout import keep_channels_last
from swin_deploy.making.parts.finding.masks import (
    choose_between_numbers,
    compute_before_repeating,
    count_in_floats,
    drop_empty_choices,
    show_scores_once,
)
from swin_deploy.making.parts.finding.passes_over_memory import drop_empty_slices, scale_small_factors
from swin_deploy.making.parts.finding.rescaling import rescale_by_gates, share_out_norms
from swin_deploy.making.parts.finding.row_gathers import gather_rows
from swin_deploy.making.parts.finding.views import (
    cancel_transposes,
    move_reshapes_from_linear_layers,
    reshape_in_place_of_transposes,
)
from swin_deploy.making.parts.from_graph.editor import Editor, Facts
from swin_deploy.making.parts.kinds import finders
from swin_deploy.making.parts.kinds.convolution_to_planes import find_convolutions_to_planes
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
# Those that came with format 8. `layout.py` has two more among its steps.
_FORMAT_8_PASSES = {rescale_by_gates, fuse_lone_gelus, find_convolutions_to_planes, share_out_norms}


def find_parts(model: ir.Model, facts: Facts, recipe: Recipe) -> tuple[dict[str, Part], frozenset[int]]:
    """Put a placeholder in the graph for each part that has a kernel.

    Returns them in the order in which they run, and the formats from 7 on whose rewrites changed the graph.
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
        rescale_by_gates,
        absorb_neighbours,
        absorb_reshaped_residuals,
        fuse_lone_gelus,
        *finding("rest"),
        take_over_windows,
        gather_rows,
        find_convolutions_to_planes,
        *finding("last"),
        share_out_norms,
    ]
    refinements = _REFINEMENTS | {finder.find for finder in finders() if finder.refines}
    since = dict.fromkeys(refinements, 7) | dict.fromkeys(_FORMAT_8_PASSES, 8)
    editor = Editor(model, facts, recipe)
    for apply in passes:
        if apply in since:
            editor.rewrite(since[apply], partial(apply, editor))
        else:
            apply(editor)
        model.graph.sort()
    return editor.finish(), frozenset(editor.used_rewrites)
