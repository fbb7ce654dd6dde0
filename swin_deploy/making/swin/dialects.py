"""The geometry rules of each library, as data."""

from __future__ import annotations

from swin_deploy.making.swin.spec import Dialect

DIALECTS = {
    dialect.name: dialect
    for dialect in (
        Dialect("microsoft", "drop", "error", "shrink-both"),
        Dialect("microsoft-detection", "pad", "pad-then-roll", "keep", position_resize="always"),
        Dialect("timm", "drop", "roll-then-pad", "shrink-axis", table_resize="geometric"),
        Dialect("timm-always-partition", "drop", "roll-then-pad", "keep", table_resize="geometric"),
        Dialect("torchvision", "drop", "pad-then-roll", "unshift-axis"),
        Dialect("huggingface", "pad", "pad-then-roll", "unshift-both", position_resize="whole-patches"),
        Dialect("huggingface-backbone", "pad", "pad-then-roll", "keep", position_resize="whole-patches"),
        # This implementation adds the mask twice.
        Dialect("huggingface-v2", "pad", "pad-then-roll", "shrink-by-height", mask_value=-200.0),
        Dialect("mmdet", "pad", "pad-then-roll", "keep"),
        Dialect("mmseg", "pad", "pad-then-roll", "keep"),
        Dialect("mmpretrain", "pad", "pad-then-roll", "unshift-both", position_resize="always"),
        Dialect("mmpretrain-pad-small-map", "pad", "pad-then-roll", "keep", position_resize="always"),
        Dialect("tutorial", "overpad", "pad-then-roll", "keep"),
    )
}

# For each dialect that refuses some sizes, its nearest relative that pads instead.
PADDING_RELATIVE = {
    "microsoft": "microsoft-detection",
    "huggingface": "huggingface-backbone",
    "mmpretrain": "mmpretrain-pad-small-map",
}
