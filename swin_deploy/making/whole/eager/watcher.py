"""Following the inputs' values through a forward pass, to see two things that a trace hides.

An *escape* is a tensor's value or length becoming a Python value, which tracing would fix in the graph. A *selection*
turns scores into something discrete, as a top-k, an argmax or a threshold does, so that rounding can tip the result.
"""

from __future__ import annotations

import enum
import functools
import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map
from torch.utils.weak import WeakIdKeyDictionary

from swin_deploy.making.sources.code_lines import (
    CodeLine,
    asserting_line,
    deciding_line,
    errors_are_caught,
    running_line,
)
from swin_deploy.making.whole.eager.calls import leaves, name_of, tensors_in
from swin_deploy.making.whole.eager.encoders import drops_padding, with_padding_dropped, without_shortcuts
from swin_deploy.making.whole.eager.nms import batched_nms_as_traced, nms_as_one_call
from swin_deploy.making.whole.eager.padding_mask import PADDING_MASK
from swin_deploy.support.arrays import Arrays


class Depends(enum.Flag):
    """What a tensor's values depend on."""

    NOTHING = 0
    INPUT = enum.auto()
    # The mask of the image's padding. It is exact, so no rounding can tip what is selected by it alone.
    PADDING = enum.auto()
    SELECTION = enum.auto()
    # A list of indices whose length follows the inputs' values.
    LISTING = enum.auto()
    # The input of the submodule that is being matched.
    SUBMODULE_INPUT = enum.auto()
    EARLIER_CALL = enum.auto()


@dataclass(frozen=True)
class Escape:
    """A tensor whose value went to Python, in the submodule at `path`. While a model is traced, sizes are tensors too.

    `from_input` is true where the value is known to depend on an input's values. `call` is the tensor's method that
    Python called, such as `__bool__`, or `ASSERTION` for a test of sizes that the model raises an error on.
    """

    path: str
    line: CodeLine
    value: Tensor
    from_input: bool
    call: str = ""

    @property
    def place(self) -> str:
        return f"{self.path or 'the model'} ({self.line})"


ASSERTION = "assert"
# These tell nothing of a tensor's values. Any other call that returns something besides tensors is an escape.
_DESCRIPTIONS = {
    *("size", "shape", "numel", "nelement", "dim", "ndim", "ndimension", "_shape_as_tensor", "stride", "__len__"),
    *("dtype", "device", "layout", "type", "element_size", "itemsize", "result_type", "get_device", "names"),
    *("requires_grad", "grad", "grad_fn", "_base", "_version", "__hash__", "storage_offset", "output_nr"),
}
_COMPARISONS = {"is_nonzero", "is_same_size"}
_RANK_READERS = {"dim", "ndim", "ndimension", "shape", "size"}
# These take only the type or the shape from their second argument.
_FIRST_ARGUMENT_ONLY = {"to", "type_as", "view_as", "expand_as", "reshape_as"}
_STEP_FUNCTIONS = {"round", "floor", "ceil", "trunc", "sign", "floor_divide", "__floordiv__"}
_LISTERS = {"nonzero", "argwhere", "nms", "batched_nms"}
_PICKERS = {"__getitem__", "index_select", "masked_select"}
# What peft's wrappers add to a path. Without it, a selection has one name whether or not the adapters are merged.
_ADAPTER_WRAPPERS = re.compile(r"\bbase_model(\.model|$)\.?|\.base_layer\b|\.original_module\b|\.modules_to_save\.\w+")


class Watcher(TorchFunctionMode):
    """Sees every PyTorch call of a lent module, and marks each tensor with what it depends on.

    Where scores are `given`, each selection is made from those. `scores` always holds the model's own, and
    also the boxes that a selection picks from.
    """

    def __init__(self, module: nn.Module, given: Arrays | None = None) -> None:
        super().__init__()
        self.scores: dict[str, Tensor] = {}
        self.escapes: list[Escape] = []
        # The first line that computed with a tensor from an earlier call.
        self.stale_line: CodeLine | None = None
        # The last line at which an operator raised an error for values that depend on an input.
        self.failed_line: CodeLine | None = None
        self._squeezed = WeakIdKeyDictionary()
        self._paths = [""]
        self._given = given or {}
        # By each tensor's id, which a later tensor may have too. A WeakIdKeyDictionary would double a pass's time.
        self._marks: dict[int, tuple[weakref.ref[Tensor], Depends]] = {}
        self._selection_counts = Counter[str]()
        self._paused = False
        for path, inner in module.named_modules():
            if not isinstance(inner, torch.jit.ScriptModule):
                plain_path = _ADAPTER_WRAPPERS.sub("", path) if hasattr(module, "peft_config") else path
                inner.register_forward_pre_hook(lambda *_, path=plain_path: self._paths.append(path), prepend=True)
                inner.register_forward_hook(self._leave)
            if drops_padding(inner):
                inner.layers[-1].register_forward_hook(functools.partial(self._drop_padding, inner), with_kwargs=True)

    @property
    def path(self) -> str:
        """The submodule that is running."""
        return self._paths[-1]

    @contextmanager
    def watching(self, inputs: dict[str, Tensor]) -> Iterator[None]:
        """Watch one call. What an earlier one computed from its inputs is marked as such."""
        self._marks = {key: (owner, Depends.EARLIER_CALL) for key, (owner, _) in self._marks.items()}
        for name, tensor in inputs.items():
            self.mark(tensor, Depends.PADDING if name == PADDING_MASK else Depends.INPUT)
        with self, self._seeing_hashes(), nms_as_one_call(), without_shortcuts():
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        before = self._paused
        self._paused = True
        try:
            yield
        finally:
            self._paused = before

    def mark(self, tensor: Tensor, marks: Depends) -> None:
        self._marks[id(tensor)] = (weakref.ref(tensor), marks)

    def marks(self, *values: Any) -> Depends:
        """Those of all the tensors in these values, and of the tensors that they are views of."""
        marks = Depends.NOTHING
        with torch._C.DisableTorchFunction():  # No other mode needs to see this.
            for tensor in tensors_in(*values):
                marks |= self._own_marks(tensor)
                if tensor._base is not None:
                    marks |= self._own_marks(tensor._base)
        return marks

    def _own_marks(self, tensor: Tensor) -> Depends:
        entry = self._marks.get(id(tensor))
        return entry[1] if entry and entry[0]() is tensor else Depends.NOTHING

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = name_of(func)
        if self._paused:
            return func(*args, **kwargs)
        if torch.jit.is_tracing():
            for fact in self._facts_of_shape(name, args, kwargs):
                self.note_escape(fact)
        if name in _DESCRIPTIONS or (name.startswith("is_") and name not in _COMPARISONS):
            return func(*args, **kwargs)

        read = _values_read(name, args, kwargs)
        marks = self.marks(*read)
        uses = _traced_uses([tensor for tensor in read if not (args and tensor is args[0])])
        try:
            result = func(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError):
            if marks:
                self.failed_line = running_line()
            raise
        if name == "squeeze" and len(args) == 1 and not kwargs and torch.jit.is_tracing():
            self._squeezed[result] = args[0]
        if name == "tolist" or not _is_tensors(result):
            escaped = read
        else:  # A tensor that is passed where PyTorch wants a plain number becomes a constant of the trace.
            escaped = [tensor for tensor, count in uses if _use_count(tensor) == count]
        for tensor in escaped:
            self.note_escape(tensor, name)
        if not marks:
            return result
        if Depends.EARLIER_CALL in marks and not self.stale_line:
            self.stale_line = running_line()

        if name in _PICKERS and args and self._picks_boxes(args[0], tensors_in(args[1:], kwargs)):
            self._record("boxes", args[0])
        if name in _LISTERS or (name == "where" and len(args) == 1 and not kwargs):
            marks |= Depends.LISTING
        scores = []
        if name in _STEP_FUNCTIONS or any(not tensor.is_floating_point() for tensor in tensors_in(result)):
            positional = tensors_in(args[:1] if name in _FIRST_ARGUMENT_ONLY else args)
            scores = [tensor for tensor in positional if tensor.is_floating_point() and self._is_rounded(tensor)]
        if scores:
            result = self._select(name, func, args, kwargs, scores, result)
        for tensor in _written(name, args, result):
            # The values of a max or a sort move smoothly, whichever element wins.
            is_selected = scores and (name in _STEP_FUNCTIONS or not tensor.is_floating_point())
            self.mark(tensor, self._own_marks(tensor) | (marks | Depends.SELECTION if is_selected else marks))
        if _overwrites(name, args):
            self.mark(args[0], self.marks(args[1:]))
        return result

    def _is_rounded(self, tensor: Tensor) -> bool:
        return bool(self.marks(tensor) & ~Depends.PADDING)

    def _picks_boxes(self, source: Tensor, indices: list[Tensor]) -> bool:
        """Whether these indices take some of a list of boxes, and perhaps none."""
        if not (source.is_floating_point() and source.ndim >= 2 and self.marks(source)):
            return False
        is_picking = any(
            (Depends.SELECTION if index.dtype == torch.bool else Depends.LISTING) in self.marks(index)
            for index in indices
        )
        return is_picking and int(source.shape[-1]) == 4

    def _record(self, name: str, tensor: Tensor) -> str:
        """Keep a copy among the scores, and return its key."""
        place = f"choice/{self.path}/{name.strip('_')}"
        self._selection_counts[place] += 1
        key = f"{place}_{self._selection_counts[place]}"
        self.scores[key] = tensor.clone()
        return key

    def _facts_of_shape(self, name: str, args: Any, kwargs: Any) -> list[Tensor]:
        """What a traced call lets Python know of a shape, other than through a size that is itself a tensor."""
        facts = []
        if (count := _python_count(name, args, kwargs)) is not None:
            facts.append(count)
        if name in _RANK_READERS and args[0] in self._squeezed:
            facts.append(torch._shape_as_tensor(self._squeezed[args[0]]) == 1)
        if name not in _DESCRIPTIONS:
            # Many operators raise an error for an empty tensor, where ONNX's give a result.
            selected = [tensor for tensor in tensors_in(args) if Depends.SELECTION in self.marks(tensor)]
            if selected and errors_are_caught():
                facts += [torch._shape_as_tensor(tensor) == 0 for tensor in selected]
        return facts

    @contextmanager
    def _seeing_hashes(self) -> Iterator[None]:
        """A traced size is a tensor, so `size in {64, 80}` looks up its address. PyTorch tells no mode of that."""

        def hashed(tensor: Tensor) -> int:
            if torch.jit.is_tracing() and not self._paused:
                with self.paused():
                    line = running_line()
                    is_size = tensor.ndim == 0 and not tensor.is_floating_point()
                    # A library hashes sizes only to cache a result, and computes it when the lookup fails.
                    if is_size and line and not line.in_library:
                        self.note_escape(tensor)
            return id(tensor)

        with mock.patch.object(Tensor, "__hash__", hashed) if torch.jit.is_tracing() else nullcontext():
            yield

    def _drop_padding(self, encoder: nn.Module, layer: nn.Module, args: Any, kwargs: Any, tokens: Tensor) -> Tensor:
        mask = kwargs.get("src_key_padding_mask")
        if mask is None or kwargs.get("src_mask") is not None or tokens.ndim != 3:
            return tokens
        with self.paused():
            result = with_padding_dropped(encoder, tokens, mask)
            self.mark(result, self.marks(tokens, mask))
        return result

    def _leave(self, *_: Any) -> None:
        self._paths.pop()

    def note_escape(self, value: Tensor, call: str = "") -> None:
        if line := deciding_line():
            self.escapes.append(Escape(self.path, line, value, bool(self.marks(value)), call))
        elif call == "__bool__" and not self.marks(value) and torch.jit.is_tracing() and (line := asserting_line()):
            self.escapes.append(Escape(self.path, line, value, False, ASSERTION))

    def _select(
        self, name: str, func: Callable[..., Any], args: Any, kwargs: Any, scores: list[Tensor], result: Any
    ) -> Any:
        """Record a selection's scores, and make it again from the given ones if there are any."""
        replacements = {}
        for tensor in scores:
            key = self._record(name, tensor)
            if key not in self._given:
                continue
            given = torch.from_numpy(self._given[key]).to(tensor.dtype)
            if given.shape == tensor.shape:
                replacements[id(tensor)] = given
            elif copies := _copies(tensor, given.shape):
                replacements[id(tensor)] = given.repeat_interleave(copies, 0)
                self.scores[key] = tensor[::copies].clone()
        if not replacements:
            return result
        args = tree_map(lambda item: replacements.get(id(item), item), args)
        return _IN_ONNX_ORDER.get(name, func)(*args, **kwargs)


def _copies(scores: Tensor, shape: torch.Size) -> int:
    """How often in a row they have each item of a tensor of this shape, as for each head, or else 0.

    A graph shows such scores only once.
    """
    if not (scores.ndim == len(shape) > 0 and scores.shape[1:] == shape[1:] and 0 < shape[0] < len(scores)):
        return 0
    copies, rest = divmod(len(scores), shape[0])
    if rest:
        return 0
    by_item = scores.unflatten(0, (-1, copies))
    if torch.equal(by_item, by_item[:, :1].expand_as(by_item)):  # This is much faster than `allclose`.
        return copies
    # PyTorch may round a value otherwise at the end of a vector, so copies that were worked on can differ a little.
    return copies if torch.allclose(by_item, by_item[:, :1], rtol=1e-4, atol=1e-6, equal_nan=True) else 0


def _is_tensors(result: Any) -> bool:
    return all(leaf is None or leaf is NotImplemented or isinstance(leaf, Tensor) for leaf in leaves(result))


def _values_read(name: str, args: Any, kwargs: Any) -> list[Tensor]:
    """The tensors among a call's arguments whose values it reads."""
    if name.endswith("_like") or name.startswith("new_") or name == "copy_":
        return tensors_in(args[1:], kwargs)
    return tensors_in(args[:1] if name in _FIRST_ARGUMENT_ONLY else (args, kwargs))


def _written(name: str, args: Any, result: Any) -> list[Tensor]:
    """A call's results and, if it works in place, its first argument and the tensor that this is a view of."""
    written = tensors_in(result)
    if name == "__setitem__" or (args and result is args[0] and isinstance(result, Tensor)):
        written.append(args[0])
        if args[0]._base is not None:
            written.append(args[0]._base)
    return written


def _python_count(name: str, args: Any, kwargs: Any) -> Tensor | None:
    """The number that a traced call hands to Python: a length, or how many pieces it cuts a tensor into."""
    if name == "__len__" and args[0].ndim:
        return args[0].size(0)
    if name == "stride":
        return torch._shape_as_tensor(args[0])
    if name == "unbind" and args:
        return args[0].size(args[1] if args[1:] else kwargs.get("dim", 0))
    if name == "chunk" and args[1:]:
        length = args[0].size(args[2] if args[2:] else kwargs.get("dim", 0))
        return _divided_upwards(length, _divided_upwards(length, args[1]).clamp(min=1))
    if name == "split" and args[1:] and isinstance(args[1], int):
        length = args[0].size(args[2] if args[2:] else kwargs.get("dim", 0))
        return _divided_upwards(length, args[1])
    return None


def _divided_upwards(length: Tensor, size: Tensor | int) -> Tensor:
    return torch.div(length + size - 1, size, rounding_mode="floor")


def _overwrites(name: str, args: Any) -> bool:
    """Whether a call leaves nothing of its first argument's earlier values, as when a scratch buffer is reused."""
    if name == "__setitem__":
        indices = args[1] if isinstance(args[1], tuple) else (args[1],)
        whole = all(index is Ellipsis or (isinstance(index, slice) and index == slice(None)) for index in indices)
        return whole and args[0]._base is None
    return name in ("copy_", "zero_", "fill_") and args[0]._base is None


def _traced_uses(tensors: list[Tensor]) -> list[tuple[Tensor, int]]:
    """While a model is traced: each single number among these tensors, with how many nodes read it so far."""
    if not torch.jit.is_tracing():
        return []
    return [(tensor, _use_count(tensor)) for tensor in tensors if tensor.ndim == 0]


def _use_count(tensor: Tensor) -> int:
    return len(torch._C._get_value_trace(tensor).uses())  # type: ignore[attr-defined]


def _sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Any:
    return torch.sort(x, dim=dim, descending=descending, stable=True)


def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return torch.return_types.topk(tuple(each.narrow(dim, 0, k) for each in _sort(x, dim, largest)))


# Among equal scores ONNX puts the lower index first, where PyTorch promises nothing.
_IN_ONNX_ORDER: dict[str, Callable[..., Any]] = {
    "topk": _topk,
    "sort": _sort,
    "batched_nms": batched_nms_as_traced,
    "argsort": lambda *args, **kwargs: _sort(*args, **kwargs).indices,
}
