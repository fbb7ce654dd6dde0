"""Finding the classification head among the tensors that are no part of the trunk."""

from __future__ import annotations

import re

import torch

from swin_deploy.errors import InputError

_NAMED = re.compile(r"(head|classifier)\.")


def find_head(
    rest: dict[str, torch.Tensor], prefix: str, parent: str, width: int | None, chosen: str | None
) -> str | None:
    """The layer of a head that is one linear layer, inside the trunk or beside it. A deeper head is left out.

    `width` is that of the pooled features, or None if the trunk has no last norm to pool after.
    """
    if chosen:
        if f"{chosen}.weight" not in rest:
            raise InputError(f"There is no tensor {chosen}.weight outside the Swin. `inspect --json` lists them.")
        return chosen
    inside = _lone_linear(
        {key: t for key, t in rest.items() if key.startswith(prefix) and _NAMED.match(key, len(prefix))}
    )
    siblings = {key: t for key, t in rest.items() if key.startswith(parent) and not key.startswith(prefix)}
    named = _lone_linear({key: t for key, t in siblings.items() if _NAMED.match(key, len(parent))})
    beside = named or _lone_linear(siblings)
    if inside and beside:
        raise InputError(f"Both {inside} and {beside} could be the head. Name the one that you trained with --head.")
    weight = rest.get(f"{beside}.weight")
    return inside or named or (beside if weight is not None and weight.shape[1:] == (width,) else None)


def is_stock(head: str) -> bool:
    """Whether a library itself names its head so."""
    return bool(re.search(r"(^|\.)(head|head\.fc|classifier)$", head))


def _lone_linear(tensors: dict[str, torch.Tensor]) -> str | None:
    layers = {key.rpartition(".")[0] for key in tensors}
    linear = all(tensor.ndim <= 2 and key.endswith((".weight", ".bias")) for key, tensor in tensors.items())
    return layers.pop() if len(layers) == 1 and linear else None
