"""Finds the classification head among the tensors that are not part of the Swin itself (the trunk).

A state_dict does not record the order in which modules run. So any other tensor that might run between the trunk and
the head is reported as a problem: without it, the logits could be wrong.
"""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass

import torch

from swin_deploy.errors import InputError
from swin_deploy.making.swin.checkpoint import HeadProblem
from swin_deploy.support.names import some_of

_NAMED = re.compile(r"(head|classifier)\.")
# Tensors that only training uses.
_TRAINING = re.compile(r"(^|[._])(criterion|loss|losses)[._]|(mask_token|pos_weight|class_weights?)$")
NECK_PARTS = {"weight": "weight", "bias": "bias", "running_mean": "mean", "running_var": "var"}

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Head:
    """The names of a head's linear layer and of the norm before it, and any reason to distrust their logits."""

    layer: str | None = None
    neck: str | None = None
    problem: HeadProblem | None = None


def read_head(rest: Tensors, prefix: str, parent: str, width: int, pooled: bool, chosen: str | None) -> Head:
    """Find the head among `rest`, the tensors outside the trunk. `chosen` is the layer that --head names.

    `prefix` is the trunk's prefix, and `parent` that of the module which holds the trunk. `width` is the last stage's,
    and `pooled` says whether the trunk ends with the norm that a classifier has before its pooling.
    """
    modules: dict[str, Tensors] = defaultdict(dict)
    for key, tensor in rest.items():
        if not _TRAINING.search(key) or key.startswith(f"{chosen}."):
            owner, _, leaf = key.rpartition(".")
            modules[owner or key][leaf] = tensor
    candidates = {
        f"{name}.{leaf}": tensor
        for name, own in modules.items()
        if is_stock(name) or ("weight" in own and own["weight"].ndim > 1)
        for leaf, tensor in own.items()
    }
    layer = find_head(candidates, prefix, parent, width if pooled else None, chosen)
    weight = rest.get(f"{layer}.weight")
    if layer is None or (weight is not None and weight.shape[1:] != (width,)):
        names = some_of(list(modules), 4)
        problem = HeadProblem(
            f"The head ({names}) is not one linear layer on the {width} pooled features, so it was left out",
            "Export all of it with --outputs model, from a transformers folder or --model file.py:function; or name "
            "such a layer with --head",
            deep=True,
        )
        if chosen:
            raise InputError(str(problem))
        return Head(problem=problem if modules else None)

    neck = _find_neck(modules, layer, width, square_head=weight is not None and len(weight) == width)
    between = [
        name
        for name, own in modules.items()
        if name not in (layer, neck) and not _is_other_head(own, width, head_is_named=bool(chosen))
    ]
    if not between:
        return Head(layer, neck)
    problem = HeadProblem(
        f"The tensors of {some_of(between, 4)} may lie between the Swin and its head, so the logits could be wrong",
        "Export all of it with --outputs model --model file.py:function, or the Swin alone with --outputs features; "
        "if inference does not use them, say so with --unused",
        deep=False,
    )
    return Head(layer, neck, problem)


def _find_neck(modules: dict[str, Tensors], head: str, width: int, square_head: bool) -> str | None:
    """The norm between the pooling and the head, if exactly one module can be that."""
    norms = [name for name, own in modules.items() if _is_norm(own, width)]
    if len(norms) != 1:
        return None
    order = list(modules)
    if square_head and order.index(norms[0]) > order.index(head):
        return None  # It fits the head's output as well as its input, so it might run after the head.
    return norms[0]


def _is_other_head(own: Tensors, width: int, head_is_named: bool) -> bool:
    """Whether a module is a second linear head, whose output does not fit our head's input."""
    if "weight" not in own or not own.keys() <= {"weight", "bias"} or own["weight"].shape[1:] != (width,):
        return False
    outputs = len(own["weight"])
    # A layer with one output could be attention pooling, which gives each token a score.
    return outputs != width and (outputs > 1 or head_is_named)


def find_head(rest: Tensors, prefix: str, parent: str, width: int | None, chosen: str | None) -> str | None:
    """Name the head if it is one linear layer, inside the trunk's module or beside it. Otherwise return None.

    `width` is that of the pooled features, or None if the trunk has no last norm to pool after.
    """
    if chosen:
        if f"{chosen}.weight" not in rest:
            raise InputError(f"There is no tensor {chosen}.weight outside the Swin. `inspect --json` lists them.")
        return chosen
    inside = _lone_linear({key: rest[key] for key in rest if key.startswith(prefix) and _NAMED.match(key, len(prefix))})
    siblings = {key: rest[key] for key in rest if key.startswith(parent) and not key.startswith(prefix)}
    named = _lone_linear({key: siblings[key] for key in siblings if _NAMED.match(key, len(parent))})
    beside = named or _lone_linear(siblings)
    if inside and beside:
        raise InputError(f"Both {inside} and {beside} could be the head. Name the one that you trained with --head.")
    if inside or named:
        return inside or named
    # A layer with any other name counts only if it takes the pooled features.
    weight = rest.get(f"{beside}.weight")
    return beside if weight is not None and weight.shape[1:] == (width,) else None


def is_stock(head: str) -> bool:
    """Whether this is a name that the libraries themselves give to a head."""
    return bool(re.search(r"(^|\.)(head|head\.fc|classifier)$", head))


def _lone_linear(tensors: dict[str, torch.Tensor]) -> str | None:
    """The layer's name, if all these tensors belong to one linear layer."""
    layers = {key.rpartition(".")[0] for key in tensors}
    linear = all(tensor.ndim <= 2 and key.endswith((".weight", ".bias")) for key, tensor in tensors.items())
    return layers.pop() if len(layers) == 1 and linear else None


def _is_norm(own: Tensors, width: int) -> bool:
    """Whether a module is a LayerNorm or a BatchNorm of the features. A lone weight could be RMSNorm or PReLU."""
    shapes = {leaf: tensor.shape for leaf, tensor in own.items() if leaf != "num_batches_tracked"}
    kinds = ({"weight", "bias"}, {"running_mean", "running_var"}, set(NECK_PARTS))
    return set(shapes) in kinds and set(shapes.values()) == {(width,)}
