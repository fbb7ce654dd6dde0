"""Pasting a Mask R-CNN's masks into the image with no loop. torchvision's grows a tensor, which TensorRT forbids."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch import Tensor

_MODULE = "torchvision.models.detection.roi_heads"
_LOOP = "_onnx_paste_masks_in_image_loop"


def masks_pasted_at_once() -> AbstractContextManager[Any]:
    module = sys.modules.get(_MODULE)
    return mock.patch.object(module, _LOOP, _pasted) if hasattr(module, _LOOP) else nullcontext()


def _pasted(masks: Tensor, boxes: Tensor, height: Tensor, width: Tensor) -> Tensor:
    """Masks of [count, 1, side, side] in boxes of whole numbers, as [count, height, width]."""
    side = masks.shape[-1]
    down = _stretching(boxes[:, 1:2], boxes[:, 3:4], height, side)
    across = _stretching(boxes[:, 0:1], boxes[:, 2:3], width, side)
    return down @ masks[:, 0] @ across.transpose(1, 2)


def _stretching(first: Tensor, last: Tensor, length: Any, side: int) -> Tensor:
    """For each box, the matrix [length, side] that resizes one axis of its mask linearly, and is zero outside it."""
    pixels = torch.arange(length)[None]
    cells = torch.arange(side).float()
    step = (cells[-1] + 1) / (last - first + 1).float().clamp(min=1)
    places = torch.minimum((((pixels - first).float() + 0.5) * step - 0.5).relu(), cells[-1])
    is_inside = (pixels >= first) & (pixels <= last)
    return (1 - (places[..., None] - cells).abs()).relu() * is_inside[..., None].float()
