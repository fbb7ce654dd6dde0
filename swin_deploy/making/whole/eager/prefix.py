"""The calls of a forward pass that end before its first selection.

They give the same results whatever is selected. So a pass that follows a graph's selections takes those results from
a record, and runs only the rest. In a detector or a query-based segmenter, that leaves little but the decoder.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from swin_deploy.making.whole.eager.forward import ForwardPass, SubmoduleCall, Tensors, intercept
from swin_deploy.making.whole.eager.watcher import Depends, Watcher
from swin_deploy.support.arrays import Array
from swin_deploy.support.spool import Kept, Spool

_PLAIN_VALUES = (int, float, str, torch.Size, type(None))
_STORED_TYPES = (torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool)


@dataclass(frozen=True)
class EarlyCall:
    """The submodule's path, and what each leaf of its result depends on."""

    path: str
    marks: list[Depends]


def find_early_calls(found: list[EarlyCall], module: nn.Module, watcher: Watcher) -> None:
    """Have a watched pass of this lent module list in `found` the outermost of those calls that can be recorded."""

    def note(call: SubmoduleCall) -> Any:
        start = len(found)
        result = call.run()
        with watcher.paused():
            leaves = tree_leaves(result)
            if not watcher.scores and all(map(_can_be_stored, leaves)):
                found[start:] = [EarlyCall(call.path, [watcher.marks(leaf) for leaf in leaves])]
        return result

    paths = [path for path, part in module.named_modules() if path and not isinstance(part, torch.jit.ScriptModule)]
    intercept(module, paths, note)


class Prefix:
    """What the early calls give for one batch. It is kept on disk, with the outputs."""

    def __init__(self, forward: ForwardPass, calls: list[EarlyCall], pixel_values: Array) -> None:
        self._forward = forward
        self._calls = calls
        self._pixel_values = pixel_values.copy()
        self._spool = Spool()
        self._results: list[Callable[[], Any]] = []
        self._outputs: dict[str, Kept] = {}

    def record(self) -> Tensors:
        """Run the whole model, and return its outputs."""

        def keep(call: SubmoduleCall, early: EarlyCall) -> Any:
            result = call.run()
            leaves, layout = tree_flatten(result)
            if len(leaves) == len(early.marks) and all(map(_can_be_stored, leaves)):
                kept = [self._kept(leaf) for leaf in leaves]
                self._results.append(lambda: tree_unflatten([read() for read in kept], layout))
            return result

        with self._forward.observed(self._pixel_values) as module:
            self._intercept(module, keep)
            outputs = self._run(module)
        self._outputs = {name: self._spool.keep(output.numpy()) for name, output in outputs.items()}
        return outputs

    @property
    def nbytes(self) -> int:
        return self._spool.nbytes

    def stands_in_for(self, pixel_values: Array) -> bool:
        return np.array_equal(pixel_values, self._pixel_values) and self._is_enough

    def replay(self, module: nn.Module, watcher: Watcher) -> None:
        """Give a watched pass of this lent module the recorded results in place of the early calls."""
        results = iter(self._results)

        def recorded(call: SubmoduleCall, early: EarlyCall) -> Any:
            with watcher.paused():
                result = next(results)()
                for leaf, marks in zip(tree_leaves(result), early.marks, strict=True):
                    if isinstance(leaf, Tensor):
                        watcher.mark(leaf, marks)
            return result

        self._intercept(module, recorded)

    @cached_property
    def _is_enough(self) -> bool:
        """Whether the results alone lead to the very same outputs.

        A call may do more than return a result, as through a hook, and only some images may show that.
        """
        if len(self._results) != len(self._calls):
            return False
        results = iter(self._results)
        with self._forward.borrowed.lent() as module, torch.no_grad():
            self._intercept(module, lambda *_: next(results)())
            try:
                outputs = self._run(module)
            except Exception:
                return False
        return outputs.keys() == self._outputs.keys() and all(
            np.array_equal(outputs[name].numpy(), read(), equal_nan=True) for name, read in self._outputs.items()
        )

    def _run(self, module: nn.Module) -> Tensors:
        outputs = self._forward.call(module, self._forward.inputs(self._pixel_values))
        return {name: output.detach().clone() for name, output in outputs.items()}

    def _intercept(self, module: nn.Module, handler: Callable[[SubmoduleCall, EarlyCall], Any]) -> None:
        """A submodule may also be called within an early call, or after them all. Then it just runs."""
        waiting = self._calls[::-1]
        is_within = False

        def in_order(call: SubmoduleCall) -> Any:
            nonlocal is_within
            if is_within or not waiting or call.path != waiting[-1].path:
                return call.run()
            is_within = True
            result = handler(call, waiting.pop())
            is_within = False
            return result

        intercept(module, {call.path for call in self._calls}, in_order)

    def _kept(self, leaf: Any) -> Callable[[], Any]:
        if not isinstance(leaf, Tensor):
            return lambda: leaf
        read = self._spool.keep(leaf.detach().clone().numpy())
        with_strides = torch.empty_like(leaf, device="meta")
        return lambda: torch.empty_like(with_strides, device="cpu").copy_(torch.from_numpy(read()))


def _can_be_stored(leaf: Any) -> bool:
    if type(leaf) in (Tensor, nn.Parameter):
        return leaf.dtype in _STORED_TYPES and leaf.layout == torch.strided and not leaf.is_nested
    return isinstance(leaf, _PLAIN_VALUES)
