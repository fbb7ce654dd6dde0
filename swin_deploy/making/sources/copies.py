"""Chooses between the raw and the averaged (EMA) weights of a training checkpoint."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch

from swin_deploy.errors import InputError
from swin_deploy.making.sources.heads import Tensors
from swin_deploy.making.sources.layouts import stem_prefixes

_AVERAGED = re.compile(r"(^|[._])(ema|swa|averaged?)([._]|$)", re.IGNORECASE)
_ONLINE = "online_model."  # ema-pytorch keeps the raw model inside its own.
_EMA_KEYS = ("state_dict_ema", "model_ema", "ema_state_dict", "ema_model", "ema")
_RAW_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "module")
_LIGHTNING_RAW = "current_model_state"
_HEAD_KEYS = ("head", "classifier", "fc")
_TRAINING_STATE = re.compile("optim|sched|scaler|rng|amp|averaging_state")


def flatten(node: Any, prefix: str = "", depth: int = 4) -> Tensors:
    """The tensors in nested dicts, under their keys joined with dots."""
    tensors = {}
    if isinstance(node, Mapping) and depth:
        for key, value in node.items():
            if isinstance(value, torch.Tensor):
                tensors[f"{prefix}{key}"] = value
            else:
                tensors.update(flatten(value, f"{prefix}{key}.", depth - 1))
    return tensors


def choose_copy(loaded: Mapping[str, Any], copy: str | None) -> tuple[Tensors, list[str]]:
    """Return the tensors of one copy of the model, and the guesses made.

    `copy` is "ema" or "raw". None means the EMA weights if there are any.
    """
    sections = {str(key): tensors for key, value in loaded.items() if (tensors := flatten(value))}
    ema_key, raw_key = _keys_of_copies(loaded, sections)
    chosen_key = raw_key if copy == "raw" and raw_key else ema_key or raw_key
    guesses = []
    if chosen_key:
        others = [key for key in sections if key not in (ema_key, raw_key) and not _TRAINING_STATE.search(key)]
        head_sections = _head_sections({key: sections[key] for key in others})
        tensors = sections[chosen_key]
        if head_sections:
            tensors = flatten({chosen_key: tensors, **head_sections})
        if unread := [key for key in others if key not in head_sections]:
            guesses.append(
                f"the model is under '{chosen_key}', and the tensors under {', '.join(unread)} are not part of it"
            )
    elif any(map(stem_prefixes, sections.values())):
        # This leaves out any lone tensor beside the state_dict, which is a score or a history.
        tensors = flatten({key: section for key, section in sections.items() if not _TRAINING_STATE.search(key)})
    else:
        tensors = flatten(loaded)

    if not ema_key and copy != "raw" and (key := _key_of_nameless_average(loaded)):
        cause = f"the average under '{key}' is a list without names"
        if copy == "ema":
            raise InputError(f"The EMA weights cannot be read: {cause}. Save the state_dict after copy_to().")
        guesses.append(f"the raw weights are the ones to use, as {cause} (--weights raw)")
    has_raw = bool(raw_key)
    if both := _copies_in_one_state_dict(tensors):
        ema_key, averaged, raw = both
        tensors = raw if copy == "raw" else averaged
        has_raw = True

    if copy == "ema" and not ema_key:
        raise InputError("No EMA weights were found in the checkpoint under any usual name. Remove --weights ema.")
    if copy == "raw" and ema_key and not has_raw:
        raise InputError(f"The checkpoint holds only the EMA weights, under '{ema_key}'. Remove --weights raw.")
    if ema_key and has_raw and not copy:
        guesses.insert(0, f"the EMA weights under '{ema_key}' are the ones to use (--weights)")
    return tensors, guesses


def _keys_of_copies(loaded: Mapping[str, Any], sections: dict[str, Tensors]) -> tuple[str | None, str | None]:
    """The top-level keys of the EMA weights and of the raw weights. Either may be None."""
    swins = [key for key in sections if stem_prefixes(sections[key])]
    averages = [key for key in (*_EMA_KEYS, *swins) if key in swins and _AVERAGED.search(key)]
    ema = next(iter(averages), None)
    raw = next((key for key in _RAW_KEYS if key in sections), None)
    if raw and _LIGHTNING_RAW in sections:
        return raw, _LIGHTNING_RAW  # Lightning saves the average as the state_dict.
    if raw and ema == "ema_state_dict" and ("meta" in loaded or "steps" in loaded[ema]):
        return raw, ema  # mmengine swaps the two when it saves.
    if ema and not raw:
        return ema, next((key for key in swins if key not in averages), None)
    return ema, raw


def _head_sections(others: dict[str, Tensors]) -> dict[str, Tensors]:
    """If a head is saved beside the model: that head, and every other section that might run before it."""
    candidates = {key: tensors for key, tensors in others.items() if not stem_prefixes(tensors)}
    return candidates if any(key in _HEAD_KEYS for key in candidates) else {}


def _key_of_nameless_average(loaded: Mapping[str, Any]) -> str | None:
    """torch-ema and diffusers save the average as `shadow_params`, a list of tensors without their names."""
    return next((key for key, value in loaded.items() if isinstance(value, Mapping) and "shadow_params" in value), None)


def _copies_in_one_state_dict(tensors: Tensors) -> tuple[str, Tensors, Tensors] | None:
    """Split a state_dict that holds both copies, as in `model.*` and `model_ema.*`.

    Returns the name of the module that holds the average, the averaged tensors and the raw ones. Both sets have the
    raw copy's names.
    """
    prefixes = stem_prefixes(tensors)
    ema_prefixes = [prefix for prefix in prefixes if _AVERAGED.search(prefix) and _ONLINE not in prefix]
    raw_prefixes = sorted(set(prefixes) - set(ema_prefixes), key=lambda prefix: _ONLINE in prefix)
    if len(ema_prefixes) != 1 or not raw_prefixes:
        return None
    ema_root, raw_root = _roots(ema_prefixes[0], raw_prefixes[0])
    holder = _holder_of_average(ema_root)
    raw_inside_holder = raw_root.startswith(holder)
    raw = {
        key: tensor
        for key, tensor in tensors.items()
        if not key.startswith(holder) or (raw_inside_holder and key.startswith(raw_root))
    }
    averaged = dict(raw)
    for key, tensor in tensors.items():
        raw_key = raw_root + key.removeprefix(ema_root)
        if key.startswith(ema_root) and raw_key in raw:
            averaged[raw_key] = tensor
    return holder.rstrip("."), averaged, raw


def _roots(ema_prefix: str, raw_prefix: str) -> tuple[str, str]:
    """Remove the modules that both prefixes end with: "ema.backbone." and "net.backbone." give "ema." and "net."."""
    ema_path = ema_prefix.split(".")[:-1]
    raw_path = raw_prefix.split(".")[:-1]
    while ema_path and raw_path and ema_path[-1] == raw_path[-1]:
        ema_path.pop()
        raw_path.pop()
    return "".join(f"{module}." for module in ema_path), "".join(f"{module}." for module in raw_path)


def _holder_of_average(ema_root: str) -> str:
    """The outermost module whose name says that it is an average: "ema.ema_model." gives "ema."."""
    holder = ""
    for module in ema_root.split(".")[:-1]:
        holder += f"{module}."
        if _AVERAGED.search(module):
            break
    return holder
