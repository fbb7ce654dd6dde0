"""The settings that a bundle's task and its rule of resizing never read. Its manifest leaves them out."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

from swin_deploy.bundle.decoding import Decoding, TaskName
from swin_deploy.bundle.preprocessing import Preprocessing


def stated_preprocessing(stored: dict[str, Any], settings: Preprocessing, ranged: bool) -> dict[str, Any]:
    """`stored` is the whole section, and `ranged` says whether the bundle takes a range of sizes."""
    keeps_pixels = settings.keeps_every_pixel
    crops = settings.crops and not ranged
    by_edges = (ranged or settings.resize == "edges") and not keeps_pixels
    may_pad = ranged or settings.resize not in ("squash", "crop", "squash-crop")
    is_used = {
        **dict.fromkeys(("crop_fraction", "crop_offset", "width_fraction"), crops),
        **dict.fromkeys(("shortest_edge", "longest_edge", "round_down"), by_edges),
        **dict.fromkeys(("fill", "padding", "masks_padding"), may_pad),
        "size_divisor": by_edges or keeps_pixels,
        "turn": settings.resize == "thumbnail",
        "trimap": settings.trimap,
        "stacked": settings.stacked,
    }
    return _without_unused(stored, settings, is_used)


def stated_decoding(stored: dict[str, Any], decoding: Decoding, task: TaskName) -> dict[str, Any]:
    is_map = decoding.form in ("map", "volume")
    is_used = {
        **dict.fromkeys(("prompt", "needs_prompt"), decoding.form == "phrase-queries"),
        "classes": decoding.form not in ("boxes", "phrase-queries") and task not in ("depth", "matte"),
        "scale": is_map and task != "depth" and not (task == "segmentation" and decoding.classes > 2),
        "threshold": task in ("detection", "instances", "panoptic"),
        "mask_side": decoding.form == "mask-queries",
        "reduce_labels": task == "segmentation",
        "cover": decoding.form == "map",
        "stuff": task == "panoptic",
    }
    return _without_unused(stored, decoding, is_used)


def _without_unused(
    stored: dict[str, Any], section: Preprocessing | Decoding, is_used: dict[str, bool]
) -> dict[str, Any]:
    """Only a setting that has its default is left out. Every release fills that in, and so reads the same section."""
    at_default = {field.name for field in fields(section) if getattr(section, field.name) == field.default}
    return {name: value for name, value in stored.items() if is_used.get(name, True) or name not in at_default}
