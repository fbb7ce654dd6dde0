"""Making an in-place write visible, in the trace, to every tensor that shares its memory.

The tracer follows a write only in the very tensor that was written. After `boxes.view(-1).clamp_(0, 1)` it would go on
reading the earlier `boxes`. So when such a tensor is read, we first trace the write into it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from swin_deploy.making.whole.eager.calls import name_of

_DESCRIPTIONS = {
    "size",
    "dim",
    "numel",
    "is_floating_point",
    "shape",
    "ndim",
    "dtype",
    "device",
    "requires_grad",
    "_base",
    "_version",
}


@dataclass
class _View:
    """How a tensor was made from its `parent`, whose memory it shares.

    version: PyTorch's count of writes to that memory, when the trace last had this tensor's values right.
    """

    parent: Tensor
    derive: Callable[[Tensor], Tensor]
    version: int


class Aliases(TorchFunctionMode):
    """Records every view, and brings a tensor up to date in the trace before a call reads it."""

    def __init__(self) -> None:
        super().__init__()
        self._views = WeakIdKeyDictionary()
        # For a tensor that is no view: the view of it that was last written, until that write is traced into it.
        self._pending = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = name_of(func)
        if name in _DESCRIPTIONS:
            return func(*args, **kwargs)
        if name == "__setitem__" and self._pending.get(args[0]) is args[2] and self._views[args[2]].parent is args[0]:
            del self._pending[args[0]]  # This is the second half of `x[index] += y`.
        args, kwargs = tree_map_only(Tensor, self.current, (args, kwargs))
        target = kwargs.get("out", args[0] if args else None)
        if not isinstance(target, Tensor) or target.is_inference():  # The latter has no count of writes.
            return func(*args, **kwargs)
        version = target._version
        result = func(*args, **kwargs)
        if target._version != version and target in self._views:
            self._views[target].version = target._version
            self._pending[self._root(target)] = target
        elif args and target is args[0]:
            self._record(result, func, args, kwargs)
        return result

    def current(self, tensor: Tensor) -> Tensor:
        """A tensor of the same memory, for which the trace has every write so far."""
        view = self._views.get(tensor)
        if view and view.version == tensor._version:
            return tensor
        written = self._pending.pop(self._root(tensor), None)
        while written is not None and written in self._views:
            written = self._write_back(written)
        if not view:
            return tensor
        parent = self.current(view.parent)
        fresh = view.derive(parent)
        self._views[fresh] = _View(parent, view.derive, fresh._version)
        return fresh

    def _root(self, tensor: Tensor) -> Tensor:
        while tensor in self._views:
            tensor = self._views[tensor].parent
        return tensor

    def _record(self, result: Any, func: Any, args: Any, kwargs: Any) -> None:
        parent, *others = args
        pieces = result if isinstance(result, (tuple, list)) else [result]
        for place, piece in enumerate(pieces):
            if isinstance(piece, Tensor) and piece is not parent and _share_memory(piece, parent):

                def derive(source: Tensor, place: int = place, single: bool = piece is result) -> Tensor:
                    derived = func(source, *others, **kwargs)
                    return derived if single else derived[place]

                self._views[piece] = _View(parent, derive, piece._version)

    def _write_back(self, written: Tensor) -> Tensor:
        """Trace a view's values into its parent, which already holds them in memory. Returns the parent."""
        view = self._views[written]
        parent = view.parent
        places = view.derive(torch.arange(parent.numel()).reshape(parent.shape))
        updated = parent.flatten().scatter(0, places.flatten(), written.flatten()).reshape(parent.shape)
        torch._C._set_value_trace(parent, torch._C._get_value_trace(updated))  # type: ignore[attr-defined]
        return parent


def _share_memory(first: Tensor, second: Tensor) -> bool:
    if first.layout != torch.strided or second.layout != torch.strided:
        return False
    address = first.untyped_storage().data_ptr()
    return address != 0 and address == second.untyped_storage().data_ptr()
