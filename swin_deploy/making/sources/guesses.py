"""Completes the spec with what the tensors' shapes do not reveal.

Each setting comes from a flag or a config if one states it, and else from the stored buffers. Failing both, it is a
guess, which is reported with the flag that overrides it.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from swin_deploy.bundle.decoding import TaskName
from swin_deploy.bundle.guesses import Guess
from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.errors import InputError
from swin_deploy.making.sources.architecture import Architecture
from swin_deploy.making.sources.heads import is_stock
from swin_deploy.making.sources.hints import Hints
from swin_deploy.making.sources.layouts import Translation
from swin_deploy.making.swin.dialects import DIALECTS
from swin_deploy.making.swin.spec import Dialect, Spec, block_name, stage_name
from swin_deploy.support.arrays import Array, Size

_DETECTION_SIZES = {"microsoft-detection": (800, 1344), "mmdet": (800, 1344), "mmseg": (512, 512)}
# The crop fractions of torchvision's released models, by version, width of the first stage and depth of the third.
_TORCHVISION_CROPS = {
    (1, 96, 18): 224 / 246,
    (1, 128, 18): 224 / 238,
    (2, 128, 18): 256 / 272,
}


def complete_spec(
    model: Architecture, found: Translation, hints: Hints, ranged: bool = False
) -> tuple[Spec, list[str]]:
    """Return the spec, and a line for each guess that names the flag to override it."""
    _check_agreement(model, hints)
    guesses = list(hints.guesses or ())
    dialect = _dialect(model, found, hints, guesses)
    stored = [_stored_window(found, i) for i in range(len(model.stages))]
    windows = _windows(model, stored, dialect, hints, guesses)
    pretrained = _pretrained_windows(model, found, hints, guesses)
    size = hints.size or hints.built_for
    if not size:
        size = _likely_size(model, found, dialect, stored, windows)
        if not ranged:
            guesses.append(Guess(f"the model's own size is {size[0]}x{size[1]} (--size)", "pixels"))
    built_for = hints.built_for
    if dialect.small_map == "shrink-by-height" and not built_for:
        raise InputError(
            "Hugging Face V2 fixes its windows from config.image_size, and no config was found. "
            "Put config.json beside the weights, or pass --built-for."
        )
    guesses += _preprocessing_guesses(dialect, hints, ranged)
    guesses += _block_guesses(model, found, hints)
    if model.classes:
        guesses += _head_guesses(model, found, hints)
    preprocessing = hints.preprocessing or _usual_preprocessing(model, dialect, size)
    spec = Spec(
        version=model.version,
        dialect=dialect,
        channels=model.channels,
        patch=model.patch,
        stages=tuple(
            replace(stage, window=window, pretrained_window=before)
            for stage, window, before in zip(model.stages, windows, pretrained, strict=True)
        ),
        classes=model.classes,
        size=size,
        built_for=built_for,
        eps=hints.eps or 1e-5,
        outer_eps=hints.outer_eps or 1e-5,
        qk_scale=hints.qk_scale,
        activation=hints.activation or "gelu",
        preprocessing=replace(preprocessing, **(hints.pixels or {})),
        labels=hints.labels or (),
        pooling=hints.pooling or "average",
        neck=_neck(model, found),
        neck_eps=hints.neck_eps or 1e-5,
        task=_task(model, hints),
    )
    return spec, guesses


def _neck(model: Architecture, found: Translation) -> Literal["batch", "layer"] | None:
    """The kind of norm between the pooling and the head, if there is one."""
    if not found.neck_key:
        return None
    return "batch" if "neck.mean" in model.weights else "layer"


def _task(model: Architecture, hints: Hints) -> TaskName:
    if model.classes and hints.task:
        return hints.task
    return "regression" if model.classes == 1 else "single-label"


def _preprocessing_guesses(dialect: Dialect, hints: Hints, ranged: bool) -> list[Guess]:
    texts = []
    if ranged and not hints.inexact:
        texts.append("images are scaled only to fit the range (--shortest-edge, --longest-edge)")
    if ranged and not hints.preprocessing:
        texts.append(f"{dialect.name}'s usual normalisation (--mean, --std, --interpolation)")
    elif not hints.preprocessing:
        texts.append(f"{dialect.name}'s usual preprocessing (--resize, --crop-fraction, --mean, --std)")
    return [Guess(text, "pixels") for text in texts]


def _block_guesses(model: Architecture, found: Translation, hints: Hints) -> list[str]:
    guesses = []
    if hints.eps is None or hints.activation is None:
        guesses.append("norm epsilon 1e-5 and exact GELU, unless given (--norm-eps, --activation)")
    scale_can_vary = model.version == 1 and found.layout in ("microsoft", "openmmlab")
    if scale_can_vary and hints.qk_scale is None and not hints.usual_scale:
        guesses.append("attention is scaled by head width ** -0.5 (--qk-scale)")
    return guesses


def _head_guesses(model: Architecture, found: Translation, hints: Hints) -> list[str]:
    guesses: list[str] = []
    if not hints.labels:
        guesses.append(Guess("classes are named by their index (--labels)", "display"))
    if not hints.pooling:
        guesses.append("the head reads the average pooling of the last map (--pooling)")
    if found.neck_key:
        kind = "BatchNorm" if _neck(model, found) == "batch" else "LayerNorm"
        epsilon = "" if hints.neck_eps else " of epsilon 1e-5"
        guesses.append(f"{found.neck_key} is a {kind}{epsilon} between the pooling and the head (--unused)")
    head = str(found.head_key)
    from_library = is_stock(head) and (head.startswith(found.prefix) or hints.pooling)
    if not from_library or found.neck_key:
        guesses.append(f"the head is the linear layer {head}, with no activation around it (--head, --outputs)")
    if others := list(dict.fromkeys(key.rpartition(".")[0] or key for key in found.left_out)):
        more = " and more" if len(others) > 4 else ""
        guesses.append(f"the logits do not depend on {', '.join(others[:4])}{more} (--head)")
    if "head.bias" not in model.weights:
        guesses.append("the head was built with no bias, so none is missing from the file")
    if not hints.task:
        meaning = "the one output is a value" if model.classes == 1 else "each image has one class"
        guesses.append(Guess(f"{meaning} (--task)", "display"))
    return guesses


def _shape_of(model: Architecture, stated: dict[str, Any]) -> dict[str, Any]:
    """The tensors' own values for the settings that `Hints.shape` may state."""
    first = model.stages[0]
    ratio = stated.get("mlp_ratio", 0)  # The hidden width is rounded down, so several ratios can be right.
    return {
        "width": first.width,
        "patch": model.patch,
        "channels": model.channels,
        "mlp_ratio": ratio if int(first.width * ratio) == first.hidden else first.hidden / first.width,
        "qkv_bias": f"{block_name(0, 0)}.qkv.bias" in model.weights,
        "absolute_position": "position" in model.weights,
        "patch_norm": "stem.norm.weight" in model.weights,
    }


def _check_agreement(model: Architecture, hints: Hints) -> None:
    """Refuse a config or a flag that contradicts the tensors."""
    shape = hints.shape or {}
    for name, stated, actual in (
        ("depths", hints.depths, tuple(stage.depth for stage in model.stages)),
        ("heads", hints.heads, tuple(stage.heads for stage in model.stages)),
        ("classes", hints.classes, model.classes),
        *((name, value, _shape_of(model, shape)[name]) for name, value in shape.items()),
    ):
        if stated is not None and stated != actual:
            raise InputError(
                f"The config gives {name} {stated}, but the tensors have {actual}. "
                "Tensors are missing, or the config belongs to another model."
            )
    if hints.labels is not None and len(hints.labels) != model.classes:
        raise InputError(
            f"There are {len(hints.labels)} labels for {model.classes} classes. "
            "Pass --labels with one name for each class, and no header."
        )
    if hints.task == "single-label" and model.classes == 1:
        raise InputError(
            "A head with one output cannot be single-label. Use --task multi-label for its sigmoid, "
            "or --task regression for its value."
        )
    if hints.qk_scale is not None and model.version == 2:
        raise InputError("V2 uses cosine attention and has no qk scale. Remove --qk-scale.")


def _dialect(model: Architecture, found: Translation, hints: Hints, guesses: list[str]) -> Dialect:
    name = hints.dialect or _likely_dialect(model, found)
    if name.startswith("huggingface") and model.version == 2:
        name = "huggingface-v2"
    if not hints.dialect:
        unmasked = name == "microsoft" and not any(key.endswith(".mask") for key in found.arrays)
        note = "; with no attn_mask buffers it may be 'tutorial', which pads and shifts differently" if unmasked else ""
        guesses.append(f"dialect {name}, from the tensor names{note} (--dialect)")
    return DIALECTS[name]


def _likely_dialect(model: Architecture, found: Translation) -> str:
    has_output_norm = [f"{stage_name(i)}.norm.weight" in model.weights for i in range(len(model.stages))]
    if found.layout == "microsoft":
        if found.late_merges:
            return "timm"
        return "microsoft-detection" if any(has_output_norm) else "microsoft"
    if found.layout == "openmmlab":
        if any("decode_head." in key for key in found.left_out):
            return "mmseg"
        return "mmpretrain" if model.classes or model.version == 2 or not any(has_output_norm[:-1]) else "mmdet"
    return "huggingface-backbone" if any(has_output_norm) else found.layout


def _stored_window(found: Translation, stage: int) -> int:
    """The window side that a stage's buffers were saved with, or 0 if they do not tell."""
    block = block_name(stage, 0)
    if (coords := found.arrays.get(f"{block}.coords")) is not None and coords.ndim == 4:
        return (max(coords.shape[1:3]) + 1) // 2
    rows = len(found.arrays.get(f"{block}.table", ()))  # A V1 bias table has (2 * side - 1) ** 2 rows.
    return (math.isqrt(rows) + 1) // 2 if math.isqrt(rows) ** 2 == rows and rows % 2 else 0


def _per_stage(values: tuple[int, ...], model: Architecture, flag: str) -> list[int]:
    """One value for each stage. A single value applies to all of them."""
    if len(values) not in (1, len(model.stages)) and any(values):
        raise InputError(f"{flag} takes one number or {len(model.stages)}, not {len(values)}.")
    return list(values * len(model.stages))[: len(model.stages)]


def _windows(model: Architecture, stored: list[int], dialect: Dialect, hints: Hints, guesses: list[str]) -> list[int]:
    shrinks = dialect.small_map.startswith("shrink")
    if hints.window:
        windows = _per_stage(hints.window, model, "--window")
        if model.version == 1 and stored[0] not in (0, windows[0]):
            guesses.append(f"bias tables for window {stored[0]} are resized to {windows[0]} (--window)")
        return windows
    if not stored[0]:
        raise InputError(
            "This checkpoint does not record its window size, and a wrong one gives wrong outputs. "
            "Pass --window, and for a V2 model fine-tuned from another window also --pretrained-window."
        )
    windows = [max(side, stored[0]) if shrinks else side or stored[0] for side in stored]
    if windows != stored:
        guesses.append(f"windows are {windows}, and the smaller stored ones had shrunk to fit (--window)")
    return windows


def _pretrained_windows(model: Architecture, found: Translation, hints: Hints, guesses: list[str]) -> list[int]:
    count = len(model.stages)
    if model.version == 1:
        return [0] * count
    if hints.pretrained_window is not None:
        return _per_stage(hints.pretrained_window, model, "--pretrained-window")
    tables = [found.arrays.get(f"{block_name(i, 0)}.coords") for i in range(count)]
    stored = [_stored_window(found, i) for i in range(count)]
    if not all(stored):
        guesses.append("no pretrained window (--pretrained-window)")
        return [0] * count
    sides = [_coords_scale(table, side) for table, side in zip(tables, stored, strict=True) if table is not None]
    return [0] * count if sides == stored else sides


def _coords_scale(coords: Array, window: int) -> int:
    """The pretrained window P of a V2 coordinate table, whose largest entry is log2(1 + 8 (window-1) / (P-1)) / 3."""
    largest = float(np.abs(coords).max())
    return round(1 + 8 * (window - 1) / (8**largest - 1)) if 0 < largest < 8 else window


def _likely_size(
    model: Architecture, found: Translation, dialect: Dialect, stored: list[int], windows: list[int]
) -> Size:
    """The size that the model was trained at, from its mask, its position embedding or its last window."""
    mask = found.arrays.get(f"{block_name(0, 1)}.mask")
    position = model.weights.get("position")
    if mask is not None and mask.ndim == 3:
        tokens = mask.shape[0] * mask.shape[1]
    elif position is not None and position.ndim == 3:
        tokens = position.shape[1]
    else:
        # The last map of a released classifier is one window. With V2's windows of 12, 16 and 24, it is half of one.
        last_map = stored[-1] or windows[-1]
        if model.version == 2 and last_map in (12, 16, 24) and not stored[-1]:
            last_map //= 2
        tokens = (last_map * 2 ** (len(stored) - 1)) ** 2
    side = math.isqrt(tokens) * model.patch
    size = (side, side)
    if position is None or dialect.position_resize != "never":
        size = _DETECTION_SIZES.get(dialect.name, size)
    return size


def _usual_preprocessing(model: Architecture, dialect: Dialect, size: Size) -> Preprocessing:
    """The evaluation transform that the dialect's library uses for its released models."""
    large = min(size) >= 384
    if dialect.name in _DETECTION_SIZES:
        return Preprocessing("fit", interpolation="bilinear")
    if dialect.name.startswith("timm"):
        return Preprocessing(crop_fraction=1.0 if large else 0.9)
    if dialect.name == "torchvision":
        variant = (model.version, model.stages[0].width, max(stage.depth for stage in model.stages))
        tiny = 224 / 232 if model.version == 1 else 256 / 260
        return Preprocessing(crop_fraction=_TORCHVISION_CROPS.get(variant, tiny))
    if dialect.name == "tutorial":
        return Preprocessing(interpolation="bilinear")
    return Preprocessing("squash" if large or dialect.name.startswith("huggingface") else "crop")
