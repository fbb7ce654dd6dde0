"""Choosing between the raw and the averaged weights of a training checkpoint."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch

from swin_deploy.errors import InputError
from swin_deploy.sources.heads import Tensors
from swin_deploy.sources.layouts import stem_prefixes

_AVERAGED = re.compile(r"(^|[._])(ema|swa|averaged?)([._]|$)", re.IGNORECASE)
_ONLINE = "online_model."  # ema-pytorch keeps the raw model inside its own.
_EMA_KEYS = ("state_dict_ema", "model_ema", "ema_state_dict", "ema_model", "ema")
_RAW_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "module")
_LIGHTNING_RAW = "current_model_state"
_HEAD_KEYS = ("head", "classifier", "fc")
_TRAINING_STATE = re.compile("optim|sched|scaler|rng|amp|averaging_state")


def flatten(node: Any, prefix: str = "", depth: int = 4) -> Tensors:
    tensors = {}
    if isinstance(node, Mapping) and depth:
        for key, value in node.items():
            if isinstance(value, torch.Tensor):
                tensors[f"{prefix}{key}"] = value
            else:
                tensors.update(flatten(value, f"{prefix}{key}.", depth - 1))
    return tensors


def choose_copy(loaded: Mapping[str, Any], copy: str | None) -> tuple[Tensors, list[str]]:
    """The tensors of one copy, and what was assumed. `copy` is `ema`, `raw`, or None for the former if there is one."""
    parts = {str(key): tensors for key, value in loaded.items() if (tensors := flatten(value))}
    raw = next((key for key in _RAW_KEYS if key in parts), None)
    averages = [
        key for key in (*_EMA_KEYS, *parts) if key in parts and _AVERAGED.search(key) and stem_prefixes(parts[key])
    ]
    ema = next(iter(averages), None)
    if raw and _LIGHTNING_RAW in parts:
        ema, raw = raw, _LIGHTNING_RAW
    elif raw and ema == "ema_state_dict" and ("meta" in loaded or "steps" in loaded[ema]):
        ema, raw = raw, ema  # mmengine swaps the two when it saves.
    elif ema and not raw:
        raw = next((key for key in parts if key not in averages and stem_prefixes(parts[key])), None)
    guesses = []
    if key := (raw if copy == "raw" and raw else ema or raw):
        others = [name for name in parts if name not in (ema, raw) and not _TRAINING_STATE.search(name)]
        # Whatever lies beside a headless model may be its head, or come before that.
        beside = {name: parts[name] for name in others if not stem_prefixes(parts[name])}
        beside = beside if any(name in _HEAD_KEYS for name in beside) else {}
        tensors = flatten({key: parts[key], **beside}) if beside else parts[key]
        if unread := [name for name in others if name not in beside]:
            guesses.append(f"the model is under '{key}', and the tensors under {', '.join(unread)} are no part of it")
    elif any(map(stem_prefixes, parts.values())):  # A bare tensor beside a state_dict is a score or a history.
        tensors = flatten({key: part for key, part in parts.items() if not _TRAINING_STATE.search(key)})
    else:
        tensors = flatten(loaded)
    nameless = next(
        (key for key, value in loaded.items() if isinstance(value, Mapping) and "shadow_params" in value), None
    )
    if nameless and not ema and copy != "raw":
        cause = f"the average under '{nameless}' is a list without names"
        if copy:
            raise InputError(f"The EMA weights cannot be read: {cause}. Save the state_dict after copy_to().")
        guesses.append(f"the raw weights are the ones to use, as {cause} (--weights raw)")
    if both := _side_by_side(tensors):
        ema, averaged, plain = both
        tensors, raw = plain if copy == "raw" else averaged, "beside it"
    if copy == "ema" and not ema:
        raise InputError("The checkpoint holds no EMA weights under a name that is known. Drop --weights ema.")
    if copy == "raw" and ema and not raw:
        raise InputError(f"The checkpoint holds only the EMA weights, under '{ema}'. Drop --weights raw.")
    if ema and raw and not copy:
        guesses.insert(0, f"the EMA weights under '{ema}' are the ones to use (--weights)")
    return tensors, guesses


def _side_by_side(tensors: Tensors) -> tuple[str, Tensors, Tensors] | None:
    """For an average inside the model, as with `model.*` and `model_ema.*`: its name, it, and the raw copy."""
    prefixes = stem_prefixes(tensors)
    averages = [prefix for prefix in prefixes if _AVERAGED.search(prefix) and _ONLINE not in prefix]
    plain = sorted(set(prefixes) - set(averages), key=lambda prefix: _ONLINE in prefix)
    if len(averages) != 1 or not plain:
        return None
    # The two roots are what is left of the prefixes without the modules that they share at the end.
    paths = [prefix.split(".")[:-1] for prefix in (averages[0], plain[0])]
    shared = max(n for n in range(min(map(len, paths)) + 1) if paths[0][::-1][:n] == paths[1][::-1][:n])
    average, root = ("".join(f"{part}." for part in path[: len(path) - shared]) for path in paths)
    holder = next(
        average[: end.end()] for end in re.finditer(r"\.", average) if _AVERAGED.search(average[: end.start()])
    )
    raw = {
        key: t
        for key, t in tensors.items()
        if not key.startswith(holder) or (root.startswith(holder) and key.startswith(root))
    }
    averaged = {root + key.removeprefix(average): t for key, t in tensors.items() if key.startswith(average)}
    return holder.rstrip("."), raw | {key: t for key, t in averaged.items() if key in raw}, raw
