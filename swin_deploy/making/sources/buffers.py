"""Checks the stored buffers that an export computes again, such as position indices and attention masks.

A buffer that differs from what we would compute is never ignored silently: it is used, reported or refused.
"""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Sequence

import torch

from swin_deploy.errors import InputError
from swin_deploy.making.sources.heads import Tensors

_INDEX = "relative_position_index"
_STEM = re.compile(r"(patch_embed\w*\.proj\w*|features\.0\.0)\.weight$")
_UNMERGED = re.compile(r"\.(lora_[AB]|base_layer|modules_to_save)\b")


def screened(tensors: Tensors, unused: Sequence[str]) -> tuple[Tensors, list[str]]:
    """Drop the `unused` tensors, and put every bias table in the usual order. Returns the tensors and the guesses."""
    kept = {key: tensor for key, tensor in tensors.items() if not any(_within(key, name) for name in unused)}
    if adapter := next(filter(_UNMERGED.search, kept), None):
        raise InputError(
            f"{adapter} belongs to an adapter, whose scale a state_dict does not record. Save the model after "
            "merge_and_unload(), give its save_pretrained() folder, or use --model file.py:function."
        )
    if any(_STEM.search(key) and tensor.ndim == 5 for key, tensor in kept.items()):
        raise InputError(
            "This is a Video Swin or another model of volumes, which needs its own code. Give the module, or name it "
            "with --model file.py:function, and add --size DEPTHxHEIGHTxWIDTH."
        )
    guesses: list[str] = []
    reordered = 0
    for key, tensor in list(kept.items()):
        if key.endswith(_INDEX):
            if _follow_index(kept, key):
                reordered += 1
        elif key.endswith(".k_bias") and tensor.any():
            raise InputError(
                f"{key} is not zero, and Swin V2 has no key bias. If inference ignores it, pass --unused '*.k_bias'."
            )
        elif key.endswith("attn_mask") and not set(tensor.unique().tolist()) <= {0, -100} and not guesses:
            guesses.append(f"the dialect's mask is right, although {key} has values other than 0 and -100 (--dialect)")
    if reordered:
        guesses.append(
            f"{reordered} stored position indices differ from the usual one, and are used (--unused '*.{_INDEX}')"
        )
    return kept, guesses


def _within(key: str, name: str) -> bool:
    """Whether a tensor has this name or pattern, or belongs to a module that has."""
    return key == name or any(fnmatch.fnmatchcase(key, pattern) for pattern in (name, f"{name}.*"))


def _follow_index(tensors: Tensors, key: str) -> bool:
    """Reorder a bias table so that the usual position index reads it as the stored one did.

    Returns False if the stored index is the usual one. An index that is not a reordering of it is an error.
    """
    stored = tensors[key].flatten().to("cpu", torch.long)
    area = round(len(stored) ** 0.5)
    # The index tells only the window's area, so try every height that divides it, the most square window first.
    divisors = [height for height in range(1, area + 1) if area % height == 0]
    heights = sorted(divisors, key=lambda height: abs(height * height - area))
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
        f"{key} is not Swin's position index, and does more than reorder a V1 bias table. "
        f"If the model rebuilds it when it loads, pass --unused '*.{_INDEX}'."
    )


def _usual_index(height: int, width: int) -> torch.Tensor:
    """Swin's relative position index for a window, flattened."""
    places = (torch.arange(height)[:, None] * (2 * width - 1) + torch.arange(width)).flatten()
    return (places[:, None] - places + places[-1]).flatten()
