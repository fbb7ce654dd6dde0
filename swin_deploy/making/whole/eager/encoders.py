"""PyTorch's own transformer encoders, in operators that a watcher and a trace can follow."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor, nn


@contextmanager
def without_shortcuts() -> Iterator[None]:
    """To choose a faster way, these modules read their masks' values into Python."""
    with (
        mock.patch.object(torch.backends.mha, "get_fastpath_enabled", return_value=False),
        mock.patch.object(nn.modules.transformer, "_detect_is_causal_mask", lambda _, stated, size: stated is True),
    ):
        yield


def drops_padding(module: nn.Module) -> bool:
    """Whether it is an encoder whose faster way leaves padded tokens out, and gives zeros for them."""
    is_encoder = isinstance(module, nn.TransformerEncoder)
    return is_encoder and getattr(module, "use_nested_tensor", False) and torch.backends.mha.get_fastpath_enabled()


def with_padding_dropped(encoder: nn.Module, tokens: Tensor, padding_mask: Tensor) -> Tensor:
    """The last layer's result as the faster way gives it. That way is taken only if the padding is all at the end."""
    is_padding = padding_mask != 0
    if getattr(encoder, "mask_check", True):
        gaps = (is_padding[:, :-1] & ~is_padding[:, 1:]).float().sum()
        is_padding = is_padding & (gaps == 0)
    return tokens.masked_fill(is_padding[..., None], 0)
