"""CLAP's fused variant embeds its long clips in another way, and counts them in Python. Here both ways are traced."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from swin_deploy.making.whole.eager.size_arithmetic import seeing_builtins

_MODULE = "transformers.models.clap.modeling_clap"
_EVERY_CLIP = slice(None)


@contextmanager
def long_clips_chosen_in_the_graph() -> Iterator[None]:
    if not (clap := sys.modules.get(_MODULE)):
        yield
        return
    own = clap.ClapAudioPatchEmbed.forward

    def forward(embedding: Any, hidden_states: Tensor, is_longer_idx: Tensor | None = None) -> Tensor:
        if is_longer_idx is None:
            return own(embedding, hidden_states)
        with seeing_builtins([vars(clap)], {"len": lambda value: 1 if value is _EVERY_CLIP else len(value)}):
            if_long = own(embedding, hidden_states, _EVERY_CLIP)
        if_short = own(embedding, hidden_states, ())
        is_long = torch.zeros(hidden_states.shape[0]).scatter(0, is_longer_idx, 1.0) > 0
        return torch.where(is_long.reshape(-1, *[1] * (if_long.ndim - 1)), if_long, if_short)

    with mock.patch.object(clap.ClapAudioPatchEmbed, "forward", forward):
        yield
