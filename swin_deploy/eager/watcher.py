"""Following the inputs' values through a forward pass.

That shows two things which a trace hides. An *escape* turns a value into a Python one, which a trace would freeze. A
*choice* turns scores into something discrete, as a top-k or a threshold does, so that rounding can tip the result.
"""

from __future__ import annotations

import linecache
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from swin_deploy.values.network import CHOICE
from swin_deploy.values.spec import Arrays

# What a tensor depends on, as bits: an input's values, a choice, and the input of the part being examined.
DATA, CHOSEN, OWN = 1, 2, 4

_ESCAPES = {
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "__array__",
    "item",
    "tolist",
    "numpy",
    "equal",
    "allclose",
}
_SHAPE_ONLY = {"size", "shape", "numel", "nelement", "dim", "__len__", "_shape_as_tensor", "stride"}
_FIRST_ONLY = {"to", "type_as", "view_as", "expand_as", "reshape_as"}
_STEPS = {"round", "floor", "ceil", "trunc", "sign", "floor_divide", "__floordiv__"}


class Watcher(TorchFunctionMode):
    """Where scores are `given`, each choice is made from those. `scores` then holds the model's own."""

    def __init__(self, module: nn.Module, given: Arrays | None = None) -> None:
        super().__init__()
        self.scores: dict[str, Tensor] = {}
        # The submodule and the place in the code of each escape: of a value, and of a size.
        self.escapes: list[tuple[str, str]] = []
        self.size_escapes: list[tuple[str, str]] = []
        self.escaped_sizes: list[Tensor] = []
        self.stack = [""]
        self._given, self._marks, self._counts = given or {}, WeakIdKeyDictionary(), Counter[str]()
        self._paused = False
        for path, part in module.named_modules():
            if not isinstance(part, torch.jit.ScriptModule):
                part.register_forward_pre_hook(lambda _, args, path=path: self.stack.append(path), prepend=True)
                part.register_forward_hook(lambda *_: self.stack.__delitem__(-1))

    def mark(self, tensor: Tensor, bits: int) -> None:
        self._marks[tensor] = bits

    def marks(self, *values: Any) -> int:
        bits = 0
        for tensor in _tensors(values):
            bits |= self._marks.get(tensor, 0) | (0 if tensor._base is None else self._marks.get(tensor._base, 0))
        return bits

    @contextmanager
    def paused(self, paused: bool = True) -> Iterator[None]:
        before, self._paused = self._paused, paused
        try:
            yield
        finally:
            self._paused = before

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", name) if name == "__get__" else name.removesuffix(".default")
        if self._paused or name in _SHAPE_ONLY:
            return func(*args, **kwargs)
        if name.endswith("_like") or name.startswith("new_"):
            bits = self.marks(args[1:], kwargs)
        else:
            bits = self.marks(args[0]) if name in _FIRST_ONLY else self.marks(args, kwargs)
        if name in _ESCAPES and (place := _place()):
            (self.escapes if bits else self.size_escapes).append((self.stack[-1], place))
            self.escaped_sizes += [] if bits else [args[0]]
        result = func(*args, **kwargs)
        if not bits:
            return result
        discrete = name in _STEPS or any(not tensor.is_floating_point() for tensor in _tensors(result))
        scored = [
            t for t in _tensors(args[:1] if name in _FIRST_ONLY else args) if t.is_floating_point() and self.marks(t)
        ]
        if chooses := discrete and bool(scored):
            result = self._choose(name, func, args, kwargs, scored, result)
        written = [args[0]] if name == "__setitem__" or (args and result is args[0]) else []
        for tensor in (*_tensors(result), *written, *(t._base for t in written if t._base is not None)):
            # The values of a max or a sort move smoothly, whichever element wins.
            tips = chooses and (name in _STEPS or not tensor.is_floating_point())
            self._marks[tensor] = self._marks.get(tensor, 0) | bits | CHOSEN * tips
        return result

    def _choose(
        self, name: str, func: Callable[..., Any], args: Any, kwargs: Any, scored: list[Tensor], result: Any
    ) -> Any:
        theirs = {}
        for tensor in scored:
            place = f"{CHOICE}{self.stack[-1]}/{name.strip('_')}"
            self._counts[place] += 1
            key = f"{place}_{self._counts[place]}"
            self.scores[key] = tensor.clone()
            if key in self._given and self._given[key].shape == tensor.shape:
                theirs[id(tensor)] = torch.from_numpy(self._given[key]).to(tensor.dtype)
        if not theirs:
            return result
        args = tree_map(lambda item: theirs.get(id(item), item), args)
        return _IN_ONNX_ORDER.get(name, func)(*args, **kwargs)


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _place() -> str | None:
    """The line that is running, or None if it only asserts something, which the graph can do without."""
    frame: Any = sys._getframe(1)
    while frame.f_back and (
        frame.f_code.co_name == "__torch_function__" or frame.f_globals.get("__name__", "").partition(".")[0] == "torch"
    ):
        if frame.f_code.co_name.startswith(("_check", "_assert")):
            return None
        frame = frame.f_back
    file, number = frame.f_code.co_filename, frame.f_lineno
    line, following = (linecache.getline(file, number + step).strip() for step in (0, 1))
    if line.startswith("assert ") or (line.startswith("if ") and following.startswith("raise ")):
        return None
    return f"line {number} of {file.replace(chr(92), '/').rpartition('/')[2]}"


def _sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Any:
    return torch.sort(x, dim=dim, descending=descending, stable=True)


def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return torch.return_types.topk(tuple(part.narrow(dim, 0, k) for part in _sort(x, dim, largest)))


# Among equal scores ONNX puts the lower index first, where PyTorch promises nothing.
_IN_ONNX_ORDER: dict[str, Callable[..., Any]] = {
    "topk": _topk,
    "sort": _sort,
    "argsort": lambda *args, **kwargs: _sort(*args, **kwargs).indices,
}
