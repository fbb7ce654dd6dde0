"""Running a model to learn which parts to replace, what it takes and what it gives."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from swin_deploy.cuts.cut import Cut, first_tensor
from swin_deploy.cuts.match import Mismatch, Record, first_matches, still_matching
from swin_deploy.cuts.structure import find_parts
from swin_deploy.eager.network import inputs_for, intercepted, run
from swin_deploy.eager.watcher import CHOSEN, DATA, OWN, Watcher
from swin_deploy.errors import InputError
from swin_deploy.images.feed import Feed
from swin_deploy.static.size_range import trial_sizes
from swin_deploy.values.dialects import DIALECTS
from swin_deploy.values.network import Network, Part
from swin_deploy.values.options import Batch, InputType
from swin_deploy.values.signature import Port, Signature
from swin_deploy.values.sizes import SizeRange
from swin_deploy.values.spec import INPUT_NAME, Array, Size, Spec, Stage


@dataclass(frozen=True)
class Survey:
    cuts: dict[str, Cut]
    parts: tuple[Part, ...]
    signature: Signature


def signature_for(network: Network, size: Size | SizeRange, batch: Batch, input_type: InputType) -> Signature:
    """The inputs alone. An example has a batch axis if it has one row, or as many as the batch."""
    inputs = {}
    for name, array in network.examples.items():
        batched = array.ndim > 0 and len(array) in (1, batch.opt)
        inputs[name] = Port(array.dtype.name, array.shape[batched:], batched)
    sizes = size if isinstance(size, SizeRange) else None
    return Signature(
        input_type, network.channels, size.opt if isinstance(size, SizeRange) else size, batch, {}, sizes, (), inputs
    )


def sample(network: Network, signature: Signature, size: Size, rows: int) -> Array:
    """A batch of synthetic images."""
    feed = Feed.of(None, replace(signature.at(size), batch=Batch(rows, rows, rows)), network.preprocessing)
    return next(feed.subset(range(rows)).batches("Images")).eager_input


def survey(network: Network, signature: Signature) -> Survey:
    """`signature` has the inputs. The result's has the outputs too, and for a range the sizes that the gate tries."""
    matcher, batch = _Matcher(network, signature), signature.batch
    runs = [matcher.run(signature.size, batch.min)]
    if not matcher.kinds.keys() - {name for name, kind in matcher.kinds.items() if kind != "block"}:
        raise InputError(f"{network.name} runs no Swin block. Give a model that has one.")
    if not batch.fixed:
        runs.append(matcher.run(signature.size, batch.min + 1))
    if signature.sizes:
        window = max((max(cuts[0].window) for cuts in matcher.matches.values()), default=7)
        usual = Spec(1, DIALECTS["mmdet"], 0, 4, (Stage(0, 0, 0, 0, max(window, 2)),) * 4, 0, signature.size)
        signature = replace(signature, trials=trial_sizes(usual, signature.sizes))
        runs += [matcher.run(size, batch.min) for size in signature.trials if size != signature.size]
    shares = matcher.shares(runs[0])
    cuts = {name: matches[0] for name, matches in matcher.matches.items()}
    parts = (Part(name, kind, shares.get(name, 0.0), matcher.reasons.get(name)) for name, kind in matcher.kinds.items())
    # Any convolution before a norm looks like an embedding, so only those that are replaced are worth a word.
    parts = (part for part in parts if part.kind == "block" or not part.reason)
    return Survey(cuts, tuple(parts), _with_outputs(signature, runs))


@dataclass(frozen=True)
class _Run:
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    chosen: set[str]


class _Matcher:
    """Each call is examined as it happens, so no record outlives it."""

    def __init__(self, network: Network, signature: Signature) -> None:
        self._network, self._signature = network, signature
        self._found = find_parts(network.module)
        self._side_results: set[str] = set()
        self.matches: dict[str, list[Cut]] = {}
        self.reasons: dict[str, str] = {}
        self.kinds: dict[str, Any] = {}

    def run(self, size: Size, rows: int) -> _Run:
        module = intercepted(self._network.module, self._found, self._examine)
        self._watcher = Watcher(module)
        self._paths = {id(module.get_submodule(path)): path for path in self._found}
        inputs = inputs_for(self._network, self._signature, sample(self._network, self._signature, size, rows))
        outputs = run(self._network, module, {name: x.clone() for name, x in inputs.items()}, self._watcher)
        return _Run(inputs, outputs, {name for name, y in outputs.items() if self._watcher.marks(y) & CHOSEN})

    def _examine(self, name: str, module: nn.Module, own: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        watcher, path, x = self._watcher, self._paths[id(module)], first_tensor(args, kwargs)
        first = name not in self.kinds
        self.kinds[name] = self._found[path].kind
        if x is None or name in self.reasons:
            self.reasons.setdefault(name, "it is given no tensor")
            return own(*args, **kwargs)

        def again() -> Any:
            with watcher.paused():  # The submodule may write into its input.
                copy = x.clone()
            watcher.mark(copy, OWN)
            return own(*(copy if a is x else a for a in args), **{k: copy if a is x else a for k, a in kwargs.items()})

        decisions = len(watcher.escapes) + len(watcher.scores)
        result = again()
        with watcher.paused():
            reads_more = watcher.marks(result) & DATA
            for y in filter(torch.is_tensor, result if isinstance(result, (tuple, list)) else [result]):
                watcher.mark(y, watcher.marks(x, y) & ~OWN)
                if y._base is not None:
                    watcher.mark(y._base, watcher.marks(x, y) & ~OWN)
            try:
                if reads_more or len(watcher.escapes) + len(watcher.scores) > decisions:
                    raise Mismatch("it reads a further input, or branches on its own")
                self._match(name, path, Record(module, x, [*args, *kwargs.values()], result, again), first)
            except Mismatch as reason:
                self._refuse(name, str(reason))
        return result

    def _match(self, name: str, path: str, record: Record, first: bool) -> None:
        if not first:
            if not (matches := still_matching(self.matches[name], record)):
                raise Mismatch("no one set of rules reproduces it at every size of the range")
            self.matches[name] = matches
            return
        matches = first_matches(name, path, self._found[path], record, every=bool(self._signature.sizes))
        cut, earlier = matches[0], [cuts[0] for cuts in self.matches.values()]
        if cut.kind == "stem" and earlier:
            raise Mismatch("it is not the first part")
        # The fused nodes of one graph share their functions.
        if any(other.spec.version != cut.spec.version for other in earlier if other.kind == cut.kind):
            raise Mismatch("the model mixes V1 and V2, and the other came first")
        self.matches[name] = matches
        if isinstance(record.result, (tuple, list)) and any(map(torch.is_tensor, record.result[1:])):
            self._side_results.add(name)

    def _refuse(self, name: str, reason: str) -> None:
        self.matches.pop(name, None)
        self.reasons[name] = reason

    def shares(self, first: _Run) -> dict[str, float]:
        """Each part's share of eager's time. This run also shows whether anything misses the results that we omit."""
        seconds: dict[str, float] = {}

        def timed(name: str, module: nn.Module, own: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            start = time.perf_counter()
            result = own(*args, **kwargs)
            seconds[name] = time.perf_counter() - start
            if name in self._side_results and name in self.matches:
                return (result[0], *(None if torch.is_tensor(item) else item for item in result[1:]))
            return result

        module, start = intercepted(self._network.module, self._found, timed), time.perf_counter()
        try:
            same = run(self._network, module, first.inputs).keys() == first.outputs.keys()
        except InputError:
            same = False
        total = time.perf_counter() - start
        if same or not (missed := self._side_results & self.matches.keys()):
            return {name: round(100 * own / total, 2) for name, own in seconds.items()}
        for name in missed:
            self._refuse(name, "the model uses its further results, such as attention weights")
        return self.shares(first)


def _with_outputs(signature: Signature, runs: list[_Run]) -> Signature:
    ports = {}
    for name, y in runs[0].outputs.items():
        others = [each.outputs.get(name) for each in runs]
        shapes = [other.shape for other in others if other is not None and other.ndim == y.ndim]
        batched = len(shapes) == len(runs) and y.ndim > 0
        batched = batched and all(s[0] == len(each.inputs[INPUT_NAME]) for s, each in zip(shapes, runs, strict=True))
        if len(shapes) < len(runs) or not (batched or signature.batch.max == 1):
            raise InputError(
                f"The first axis of the model's {name} is not the batch, as it has the shape {tuple(y.shape)}. "
                "Export it with --batch 1, or return it with the batch first."
            )
        if y.dtype in (torch.bfloat16, torch.complex64, torch.complex128):
            raise InputError(f"The model's {name} is {y.dtype}. Return it as float32.")
        shape = tuple(sides[0] if len(set(sides)) == 1 else None for sides in zip(*shapes, strict=True))
        ports[name] = Port(np.dtype(y.numpy().dtype).name, shape[batched:], batched, name in runs[0].chosen)
    outputs = {name: tuple(y.shape[ports[name].batched :]) for name, y in runs[0].outputs.items()}
    return replace(signature, outputs=outputs, ports=ports)
