"""Cutting a checkpoint's Swin into submodules, for one size or for a range."""

from __future__ import annotations

from dataclasses import replace

from swin_deploy.bundle.sizes import SizeRange
from swin_deploy.making.parts.from_module.submodule import Submodule
from swin_deploy.making.parts.kinds.block import Block
from swin_deploy.making.parts.kinds.embedding import PatchEmbedding
from swin_deploy.making.parts.kinds.merge import PatchMerging
from swin_deploy.making.swin.rules import BlockRules, ShiftStop, WindowRules
from swin_deploy.making.swin.runnable_sizes import checked_windows
from swin_deploy.making.swin.size_range import check_range
from swin_deploy.making.swin.spec import Spec, block_name, merge_name
from swin_deploy.making.swin.weights import weights_under
from swin_deploy.making.swin.windows import windows_by_stage
from swin_deploy.support.arrays import Arrays, Size


def checkpoint_submodules(spec: Spec, weights: Arrays, size: Size | SizeRange) -> list[Submodule]:
    """The submodules in order. A size that the source cannot run is refused."""
    if isinstance(size, SizeRange):
        check_range(spec, weights, size)
        stage_rules = _rules_for_range(spec, size)
        size = size.opt
    else:
        stage_rules = [(even.rules, odd.rules) for even, odd in checked_windows(spec, weights, size)]

    stem_weights = weights_under(weights, "stem")
    if "position" in weights:
        stem_weights["position"] = weights["position"]
    submodules: list[Submodule] = [PatchEmbedding("stem", stem_weights, size, spec.dialect.stem, spec.outer_eps)]

    def next_grid() -> Size:
        return submodules[-1].grid_after(submodules[-1].grid)

    for i, (stage, even_and_odd) in enumerate(zip(spec.stages, stage_rules, strict=True)):
        if i > 0:
            name = merge_name(i - 1)
            submodules.append(
                PatchMerging(name, weights_under(weights, name), next_grid(), spec.version == 2, spec.outer_eps)
            )
        for j in range(stage.depth):
            name = block_name(i, j)
            rules = BlockRules.of(spec, stage, even_and_odd[j % 2])
            submodules.append(Block(name, weights_under(weights, name), next_grid(), rules))
    return submodules


def _rules_for_range(spec: Spec, sizes: SizeRange) -> list[tuple[WindowRules, WindowRules]]:
    """Those of the largest size, where every shift that the range has is on. A shift may stop at a smaller one."""
    stops: ShiftStop = "axis" if spec.dialect.small_map.endswith("axis") else "both"
    rules = []
    for (_, smallest), (even, odd) in zip(
        windows_by_stage(spec, sizes.min), windows_by_stage(spec, sizes.max), strict=True
    ):
        rules.append((even.rules, odd.rules if smallest.shift == odd.shift else replace(odd.rules, stops=stops)))
    return rules
