"""Calling a whole model's own forward pass, with its inputs filled in and its outputs named."""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.bundle.signature import INPUT_NAME, Signature
from swin_deploy.bundle.sizes import size_text
from swin_deploy.errors import InputError, SwinDeployError, first_line
from swin_deploy.images.feed import Feed
from swin_deploy.images.preprocess import normalise, size_of
from swin_deploy.images.resample import resized
from swin_deploy.images.synthetic import dead_leaves
from swin_deploy.making.sources.adapters import takes_argument
from swin_deploy.making.sources.borrowing import Borrowed
from swin_deploy.making.sources.code_lines import failing_line
from swin_deploy.making.swin.onednn import faster_linear_layers
from swin_deploy.making.whole.eager.padding_mask import MASK_ARGUMENT, PADDING_MASK, padding_mask
from swin_deploy.making.whole.eager.record import Record
from swin_deploy.support.arrays import Array, Arrays, Size

Tensors = dict[str, Tensor]
_OUT_OF_MEMORY = re.compile(r"can't allocate memory|not enough memory|bad_alloc")


class Stop(BaseException):
    """Ends a forward pass early, past any `except Exception` in the model."""


class Unexportable(InputError):
    """The cause is in the model's own code, and `path` names the submodule if that is known."""

    def __init__(self, message: str, path: str = "") -> None:
        super().__init__(message)
        self.path = path


class ForwardFailure(Unexportable):
    """The model's own forward pass has raised an error."""


@dataclasses.dataclass(frozen=True)
class SubmoduleCall:
    """One intercepted call. The second call of `a.b` in one pass has the `path` `a.b` and the `name` `a.b#2`."""

    name: str
    path: str
    module: nn.Module
    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def arguments(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]

    def run(self) -> Any:
        return self.forward(*self.args, **self.kwargs)

    def run_with(self, old: Tensor, new: Tensor) -> Any:
        """Run it with one argument replaced."""
        args = [new if value is old else value for value in self.args]
        kwargs = {key: new if value is old else value for key, value in self.kwargs.items()}
        return self.forward(*args, **kwargs)


def intercept(module: nn.Module, paths: Iterable[str], handler: Callable[[SubmoduleCall], Any]) -> None:
    """Have the handler run in place of these submodules' forward passes. The module must be a lent one."""
    counts = Counter[str]()

    def forward(path: str, layer: nn.Module, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        counts[path] += 1
        name = path or "model"
        if counts[path] > 1:
            name += f"#{counts[path]}"
        return handler(SubmoduleCall(name, path, layer, own, args, kwargs))

    for path in paths:
        layer = module.get_submodule(path)
        layer.forward = functools.partial(forward, path, layer, layer.forward)
    module.register_forward_pre_hook(lambda *_: counts.clear())


@dataclasses.dataclass(frozen=True)
class ForwardPass:
    """A borrowed module, with the arguments that it takes besides the image. `keep` chooses among its outputs.

    Trials run it on synthetic images, or on the user's `photographs` if it does not run on those.
    """

    borrowed: Borrowed
    signature: Signature
    preprocessing: Preprocessing
    examples: Arrays
    constants: dict[str, Any]
    keep: tuple[str, ...] = ()
    photographs: Feed | None = None
    record: Record = dataclasses.field(default_factory=Record, compare=False)

    def images(self, size: Size | None = None, seeds: Iterable[int] = ()) -> Array:
        """A normalised batch for a trial. By default, it is the smallest that the signature takes."""
        size = size or self.signature.smallest_size
        pixels = [self.pixels(seed, size) for seed in seeds or range(self.signature.batch.min)]
        return normalise(np.stack(pixels), self.preprocessing)

    def pixels(self, seed: int, size: Size) -> Array:
        if not self.photographs:
            return dead_leaves(seed, size, self.signature.channels)
        pixels = self.photographs.pixels(seed % len(self.photographs.items))
        if size_of(pixels) == size:
            return pixels
        return resized(pixels.transpose(2, 0, 1).astype(np.float32), size).transpose(1, 2, 0)

    def inputs(self, pixel_values: Array) -> Tensors:
        """All the tensors that the module is called with."""
        return self.with_mask(self.graph_inputs(pixel_values))

    def with_mask(self, inputs: Tensors) -> Tensors:
        if not self.preprocessing.masks_padding:
            return inputs
        return inputs | {PADDING_MASK: padding_mask(inputs[INPUT_NAME], self.preprocessing, self.signature)}

    def graph_inputs(self, pixel_values: Array) -> Tensors:
        """New tensors of the image and of the examples, which the model may write into."""
        arrays = {INPUT_NAME: pixel_values, **self.signature.repeated(self.examples, len(pixel_values))}
        return {name: torch.tensor(array) for name, array in arrays.items()}

    def call(self, module: nn.Module, inputs: Tensors) -> Tensors:
        with faster_linear_layers():
            return call(module, inputs, self.constants, self.keep)

    def run(self, pixel_values: Array, remember: bool = True) -> Tensors:
        """The outputs of a plain run. They are copies, as a model may return a tensor that it keeps.

        With `remember` they are also written to disk, so that a later call with these images need not run the model.
        """
        if recorded := self.record.find(self._key(pixel_values)):
            return recorded
        with self.borrowed.lent() as module, torch.no_grad():
            try:
                outputs = {name: y.clone() for name, y in self.call(module, self.inputs(pixel_values)).items()}
            except SwinDeployError:
                raise
            except Exception as error:
                raise _failure(error, self._batch_and_size(pixel_values), self.borrowed.is_converted) from error
        if remember:
            self.remember(pixel_values, outputs)
        return outputs

    def remember(self, pixel_values: Array, outputs: Tensors) -> None:
        """Have `run` give these, which came from a pass that nothing has changed."""
        self.record.add(self._key(pixel_values), outputs)

    def _batch_and_size(self, pixel_values: Array) -> tuple[int, ...]:
        return len(pixel_values), *(self.signature.size if self.signature.stacked else pixel_values.shape[2:])

    def _key(self, pixel_values: Array) -> Hashable:
        inputs = {name: tensor.numpy() for name, tensor in self.inputs(pixel_values).items()}
        return Record.key(inputs, self.borrowed, repr(self.constants), self.keep)

    @contextmanager
    def observed(self, pixel_values: Array) -> Iterator[nn.Module]:
        """Lend the module for runs with our hooks. If one fails, a plain run shows whether the hooks were why."""
        try:
            with self.borrowed.lent() as module, torch.no_grad():
                yield module
        except SwinDeployError:
            raise
        except Exception as error:
            if _is_out_of_memory(error):
                raise _failure(error, self._batch_and_size(pixel_values)) from error
            self.run(pixel_values)
            raise Unexportable(
                f"The model runs by itself, but fails{_where(error)} when export observes it or calls it again "
                f"({type(error).__name__}: {first_line(error)}). Change that step, or export a module without it."
            ) from error


def call(module: nn.Module, inputs: Tensors, constants: dict[str, Any], keep: tuple[str, ...] = ()) -> Tensors:
    """The named outputs. The image is passed as the argument `pixel_values`, or else as the first."""
    keywords = inputs | constants
    if PADDING_MASK in keywords:
        keywords[MASK_ARGUMENT] = keywords.pop(PADDING_MASK)
    positional = [] if takes_argument(module, INPUT_NAME) else [keywords.pop(INPUT_NAME)]
    named = list(_flattened(module(*positional, **keywords), ""))
    if keep:
        named = _kept(named, keep)
    for name, value in named:
        if not isinstance(value, Tensor):
            raise Unexportable(
                f"The model's {name} is a {type(value).__name__}, and a graph gives only tensors. "
                "Export a module that returns tensors, or choose them with --keep."
            )
    if not named:
        raise Unexportable("The model returns no tensor. Return tensors: alone, or in tuples, dicts or dataclasses.")
    if twice := [name for name, count in Counter(name for name, _ in named).items() if count > 1]:
        raise InputError(f"Two of the model's outputs would be named {twice[0]}. Rename one.")
    return dict(named)


def _kept(named: list[tuple[str, Any]], patterns: tuple[str, ...]) -> list[tuple[str, Any]]:
    names = [name for name, _ in named]
    chosen = set()
    for pattern in patterns:
        matches = [pattern] if pattern in names else fnmatch.filter(names, pattern)
        if not matches:
            raise InputError(f"--keep names {pattern}, and the model's outputs are {', '.join(names)}.")
        chosen.update(matches)
    return [(name, value) for name, value in named if name in chosen]


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def _where(error: Exception) -> str:
    return f" at {line}" if (line := failing_line(error)) else ""


def _failure(error: Exception, shape: tuple[int, ...], is_converted: bool = False) -> InputError:
    """`shape` has the batch and then the sides."""
    given = f"a batch of {shape[0]} at {size_text(shape[1:])}"
    if _is_out_of_memory(error):
        return InputError(f"PyTorch ran out of memory on {given}. Use a smaller --batch or --size.")
    remedy = "Choose a --size and --batch that it runs, and give any other inputs with --example-inputs."
    if len(shape) == 3 and re.search(r"conv3d|expected 5|5D", str(error)):
        remedy = "For a video or a volume, give --size DEPTHxHEIGHTxWIDTH, and likewise for a stack of pictures."
    if is_converted and re.search(r"type|device", str(error)):
        remedy = "Export runs it in float32 on the CPU, so remove any cast to another type or device."
    return ForwardFailure(
        f"The model's forward pass fails{_where(error)} on {given} ({type(error).__name__}: {first_line(error)}). "
        f"{remedy}"
    )


def _flattened(result: Any, name: str) -> Iterator[tuple[str, Any]]:
    if result is None:
        return
    items: Iterable[tuple[Any, Any]]
    if isinstance(result, Mapping):
        items = result.items()
    elif dataclasses.is_dataclass(result):
        items = ((field.name, getattr(result, field.name)) for field in dataclasses.fields(result))
    elif hasattr(result, "_fields"):
        items = zip(result._fields, result, strict=True)
    elif isinstance(result, (tuple, list)):
        items = enumerate(result)
        name = name or "output"
    else:
        yield name or "output", result
        return
    for key, value in items:
        yield from _flattened(value, f"{name}_{key}" if name else str(key))
