"""Making torchvision's non-maximum suppression visible as one selection.

`batched_nms` runs one of two functions. While a model is traced it runs a scripted one, into which no PyTorch mode can
see. Its scores would then be missing from the graph's outputs, and the reference could not follow it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

_MODULE = "torchvision.ops.boxes"
_TRACED = "_batched_nms_coordinate_trick"


@contextmanager
def nms_as_one_call() -> Iterator[None]:
    """Have both functions reach the active modes as one call, named `batched_nms`."""
    module = sys.modules.get(_MODULE)
    with ExitStack() as stack:
        for name in (_TRACED, "_batched_nms_vanilla"):
            if function := getattr(module, name, None):
                stack.enter_context(mock.patch.object(module, name, _overridable(function)))
        yield


def batched_nms_as_traced(*args: Any) -> Tensor:
    """The two functions round differently, and a graph always has this one."""
    return getattr(sys.modules[_MODULE], _TRACED)(*args)


def _overridable(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def batched_nms(*args: Any) -> Tensor:
        if has_torch_function(args[:1]):
            return handle_torch_function(batched_nms, args[:1], *args)
        return function(*args)

    return batched_nms
