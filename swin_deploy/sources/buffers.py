"""Tensors that an export rebuilds or leaves out. One that says something else than we would is used or refused."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Sequence

import torch

from swin_deploy.errors import InputError
from swin_deploy.sources.heads import Tensors

_INDEX = "relative_position_index"
_UNMERGED = re.compile(r"\.(lora_[AB]|base_layer|modules_to_save)\b")


def screened(tensors: Tensors, unused: Sequence[str]) -> tuple[Tensors, list[str]]:
    """The tensors without the `unused` ones and with every bias table in the usual order, and what was assumed."""
    kept = {key: tensor for key, tensor in tensors.items() if not any(_within(key, name) for name in unused)}
    if adapter := next(filter(_UNMERGED.search, kept), None):
        raise InputError(
            f"{adapter} belongs to an adapter, whose scale a state_dict does not record. Save the model after "
            "merge_and_unload(), give its save_pretrained() folder, or use --model file.py:function."
        )
    guesses, reordered = list[str](), 0
    for key, tensor in list(kept.items()):
        if key.endswith(_INDEX):
            reordered += _follow_index(kept, key)
        elif key.endswith(".k_bias") and tensor.any():
            raise InputError(
                f"{key} is not zero, and Swin V2 has no key bias. If inference ignores it, pass --unused '*.k_bias'."
            )
        elif key.endswith("attn_mask") and not set(tensor.unique().tolist()) <= {0, -100} and not guesses:
            guesses.append(f"the dialect's mask holds, although {key} has other values than 0 and -100 (--dialect)")
    if reordered:
        guesses.append(
            f"{reordered} stored position indices differ from the usual one, and are used (--unused '*.{_INDEX}')"
        )
    return kept, guesses


def _within(key: str, name: str) -> bool:
    return key == name or any(fnmatch.fnmatchcase(key, pattern) for pattern in (name, f"{name}.*"))


def _follow_index(tensors: Tensors, key: str) -> bool:
    """If an index only reorders its table, reorder the table instead. Returns whether that was needed."""
    stored = tensors[key].flatten().to("cpu", torch.long)
    area = round(len(stored) ** 0.5)
    rows = [height for height in range(1, area + 1) if area % height == 0]
    heights = sorted(rows, key=lambda height: abs(height * height - area))
    if any(stored.equal(_usual_index(height, area // height)) for height in heights):
        return False
    usual = _usual_index(heights[0], area // heights[0]) if heights else stored
    table = key.removesuffix(_INDEX) + "relative_position_bias_table"
    if table in tensors and area * area == len(stored) > 0 and len(tensors[table]) == usual.max() + 1:
        order = torch.zeros(len(tensors[table]), dtype=torch.long).index_put_((usual,), stored)
        if order[usual].equal(stored) and order.sort().values.equal(torch.arange(len(order))):
            tensors[table] = tensors[table][order]
            return True
    raise InputError(
        f"{key} is not Swin's position index, nor another order of a V1 bias table. "
        f"If the model rebuilds it when it loads, pass --unused '*.{_INDEX}'."
    )


def _usual_index(height: int, width: int) -> torch.Tensor:
    places = (torch.arange(height)[:, None] * (2 * width - 1) + torch.arange(width)).flatten()
    return (places[:, None] - places + places[-1]).flatten()
