"""Measuring how much memory a module's forward pass takes for one image, and stopping early if that is too much."""

from __future__ import annotations

import math
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from swin_deploy.bundle.signature import Signature
from swin_deploy.making.whole.eager.calls import tensors_in
from swin_deploy.making.whole.eager.forward import ForwardPass, Stop
from swin_deploy.support.arrays import Size

# A large size is not run. Its peak is extrapolated from these, where the model takes them.
_SMALL_SIDES = (128, 256)
_LARGE_PIXELS = 4 * _SMALL_SIDES[-1] ** 2


def image_bytes(signature: Signature) -> int:
    return 4 * signature.channels * math.prod(signature.largest_size)


def peak_bytes(forward: ForwardPass, most: float) -> float:
    """The most that one image's tensors take at once. A run stops as soon as it has passed `most`."""
    size = forward.signature.largest_size
    input_bytes = image_bytes(forward.signature)
    if len(size) == 2 and math.prod(size) > _LARGE_PIXELS:
        small, larger = (_measure(forward, (side, side), most) for side in _SMALL_SIDES)
        if small and larger:
            per_pixel = (larger - small) / (_SMALL_SIDES[1] ** 2 - _SMALL_SIDES[0] ** 2)
            return max(larger + per_pixel * (math.prod(size) - _SMALL_SIDES[1] ** 2), input_bytes)
    return _measure(forward, size, most) or input_bytes


def _measure(forward: ForwardPass, size: Size, most: float) -> int | None:
    """None if the model does not run one image of this size. A later step says why, if the export needs that."""
    meter = _Meter(most)
    inputs = forward.inputs(forward.images(size, [0]))
    try:
        with forward.borrowed.lent() as module, torch.no_grad(), meter:
            forward.call(module, inputs)
    except Stop:
        pass
    except Exception:
        return None
    return meter.peak


class _Meter(TorchFunctionMode):
    """Counts the bytes of the tensors that calls have returned and that are still alive."""

    def __init__(self, most: float) -> None:
        super().__init__()
        self.peak = 0
        self._most = most
        self._live = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for tensor in tensors_in(result):
            if type(tensor) is Tensor and tensor._base is None and not any(tensor is given for given in args):
                size = tensor.numel() * tensor.element_size()
                self._live += size
                weakref.finalize(tensor, self._free, size)
        if self._live > self.peak:
            self.peak = self._live
            if self.peak > self._most:
                raise Stop
        return result

    def _free(self, size: int) -> None:
        self._live -= size
