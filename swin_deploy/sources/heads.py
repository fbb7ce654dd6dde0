"""Finding the head among the tensors that are no part of the trunk, and whatever may lie between the two."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from swin_deploy.errors import InputError
from swin_deploy.values.checkpoint import HeadProblem

_NAMED = re.compile(r"(head|classifier)\.")
# What only training uses.
_TRAINING = re.compile(r"(^|[._])(criterion|loss|losses)[._]|(mask_token|pos_weight|class_weights?)$")
NECK_PARTS = {"weight": "weight", "bias": "bias", "running_mean": "mean", "running_var": "var"}

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Head:
    """The linear layer, the norm before it, and what stands in the way of publishing their logits."""

    layer: str | None = None
    neck: str | None = None
    problem: HeadProblem | None = None


def read_head(rest: Tensors, prefix: str, parent: str, width: int, pooled: bool, chosen: str | None) -> Head:
    """`width` is that of the last stage, and `pooled` says whether the trunk has a last norm to pool after."""
    modules: dict[str, Tensors] = defaultdict(dict)
    for key, tensor in rest.items():
        if not _TRAINING.search(key) or key.startswith(f"{chosen}."):
            owner, _, leaf = key.rpartition(".")
            modules[owner or key][leaf] = tensor
    norms = [name for name, own in modules.items() if _is_norm(own, width)]
    layers = {
        f"{name}.{leaf}": tensor
        for name, own in modules.items()
        if is_stock(name) or ("weight" in own and own["weight"].ndim > 1)
        for leaf, tensor in own.items()
    }
    layer = find_head(layers, prefix, parent, width if pooled else None, chosen)
    weight = rest.get(f"{layer}.weight")
    if layer is None or (weight is not None and weight.shape[1:] != (width,)):
        problem = HeadProblem(
            f"The head ({_named(modules)}) is not one linear layer on the {width} pooled features, so it was left out",
            "Export all of it with --outputs model --model file.py:function, or name such a layer with --head",
            deep=True,
        )
        if chosen:
            raise InputError(str(problem))
        return Head(problem=problem if modules else None)

    def parallel(own: Tensors) -> bool:
        """Another head gives nothing that ours could read. One score a token, though, is how attention pools."""
        shape = own["weight"].shape if "weight" in own and own.keys() <= {"weight", "bias"} else (0,)
        return shape[1:] == (width,) and shape[0] != width and (shape[0] > 1 or bool(chosen))

    # Where the head is square, a norm that is stored after it would fit on either side.
    order, square = list(modules), weight is not None and len(weight) == width
    neck = norms[0] if len(norms) == 1 and not (square and order.index(norms[0]) > order.index(layer)) else None
    if not (between := [name for name, own in modules.items() if name not in (layer, neck) and not parallel(own)]):
        return Head(layer, neck)
    problem = HeadProblem(
        f"The tensors of {_named(between)} may lie between the Swin and its head, so the logits could be wrong",
        "Export all of it with --outputs model --model file.py:function, or the Swin alone with --outputs features; "
        "if inference does not use them, say so with --unused",
        deep=False,
    )
    return Head(layer, neck, problem)


def find_head(rest: Tensors, prefix: str, parent: str, width: int | None, chosen: str | None) -> str | None:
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


def _is_norm(own: Tensors, width: int) -> bool:
    """A LayerNorm or a BatchNorm of the features. A weight alone could be an RMSNorm or a PReLU."""
    shapes = {leaf: tensor.shape for leaf, tensor in own.items() if leaf != "num_batches_tracked"}
    kinds = ({"weight", "bias"}, {"running_mean", "running_var"}, set(NECK_PARTS))
    return set(shapes) in kinds and set(shapes.values()) == {(width,)}


def _named(modules: Iterable[str]) -> str:
    names = list(modules)
    return ", ".join(names[:4]) + f" and {len(names) - 4} more" * (len(names) > 4)
