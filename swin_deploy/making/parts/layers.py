"""Transposes and norms that several kinds of part need."""

from __future__ import annotations

import torch
from torch import Tensor

from swin_deploy.exporters.builder import Graph
from swin_deploy.making.swin.weights import Norm


def to_planes(rank: int) -> list[int]:
    """The transpose from channels last to channels first."""
    return [0, rank - 1, *range(1, rank - 1)]


def to_map(rank: int) -> list[int]:
    """The transpose from channels first to channels last."""
    return [0, *range(2, rank), 1]


def write_planes(g: Graph, x: str, rank: int = 4) -> str:
    return g.op("Transpose", x, perm=to_planes(rank))


def write_channels_last(g: Graph, x: str, rank: int = 4) -> str:
    return g.op("Transpose", x, perm=to_map(rank))


def compute_norm(x: Tensor, norm: Norm | None) -> Tensor:
    if not norm:
        return x
    weight, bias = map(torch.from_numpy, (norm.weight, norm.bias))
    return torch.nn.functional.layer_norm(x, x.shape[-1:], weight, bias, norm.eps)
