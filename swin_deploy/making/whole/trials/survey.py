"""Running a module to learn which submodules our parts replace, and what it gives."""

from __future__ import annotations

import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from swin_deploy.bundle.signature import Port, Signature
from swin_deploy.bundle.whole_model import FoundPart
from swin_deploy.errors import InputError, first_line
from swin_deploy.making.parts.finding.by_submodule import Call, Match, find_lookalikes, first_match, narrowed
from swin_deploy.making.parts.from_module.sites import Site, first_tensor
from swin_deploy.making.parts.from_module.submodule import Mismatch, Submodule
from swin_deploy.making.sources.snapshot import Snapshot
from swin_deploy.making.whole.eager.forward import ForwardPass, SubmoduleCall, Tensors, Unexportable, intercept
from swin_deploy.making.whole.eager.watcher import Depends, Watcher
from swin_deploy.making.whole.trials.behaviour import first_difference
from swin_deploy.making.whole.trials.branch_search import BranchSearch
from swin_deploy.making.whole.trials.sizes import trial_sizes
from swin_deploy.support.arrays import Array, Arrays, Size

# The most runs that are spent on paths through the submodules' code which the trial sizes did not take.
_MOST_FURTHER_RUNS = 64


class NoRowForEachImage(Unexportable):
    """An output's first axis is not the batch."""


@dataclass(frozen=True)
class Survey:
    """What a module is made of.

    submodules, sites: the submodule calls that we replace, by name and in the order in which they run.
    found: every call that looks like one of ours, replaced or not.
    unreplaced: the paths of the submodules that look like ours, and stay traced in some call.
    signature: with the outputs and, for a range, the sizes that the gate tries.
    outputs: those for one image, with no batch axis.
    shapes: those of the outputs at each size that was run, with the usual size first.
    """

    submodules: dict[str, Submodule]
    sites: dict[str, Site]
    found: tuple[FoundPart, ...]
    unreplaced: frozenset[str]
    signature: Signature
    outputs: Arrays
    shapes: dict[Size, dict[str, tuple[int, ...]]]


@dataclass(frozen=True)
class _Run:
    """One forward pass. `selected` names the outputs that follow a selection."""

    rows: int
    outputs: Tensors
    selected: set[str]


def survey(forward: ForwardPass) -> Survey:
    signature = forward.signature
    batch = signature.batch
    matcher = _Matcher(forward)
    first_batch = forward.images(signature.size)
    runs = [matcher.run(first_batch)]
    by_size = {signature.size: runs[0]}
    if not batch.fixed:
        runs.append(matcher.run(forward.images(signature.size, range(batch.min + 1))))
    if signature.sizes:
        trials: tuple[Size, ...] = signature.trials or trial_sizes(list(matcher.submodules.values()), signature.sizes)
        signature = replace(signature, trials=trials)
        by_size |= {size: matcher.run(forward.images(size)) for size in trials if size != signature.size}
        runs += by_size.values()
    matcher.try_other_paths()
    for length in signature.lengths:
        for trial in length.trials:
            at_length = replace(forward, examples=length.resized(forward.examples, trial))
            runs.append(_Run(batch.min, at_length.run(forward.images()), set()))

    replay = _Replay(forward, matcher.lookalikes, first_batch)
    for name in replay.missed_among(matcher.submodules):
        matcher.refuse(name, "the model also uses what happens inside it, such as attention weights or a hook")
    found = [
        FoundPart(name, kind.kind, replay.shares.get(name, 0.0), matcher.reasons.get(name))
        for name, kind in matcher.kinds.items()
        if kind.has_attention or name not in matcher.reasons
    ]
    sites = {name: match.site for name, match in matcher.matches.items()}
    signature = _with_outputs(signature, runs)
    outputs = signature.of_image({name: output.numpy().copy() for name, output in runs[0].outputs.items()}, 0)
    unreplaced = frozenset(matcher.paths[name] for name in matcher.reasons)
    shapes = {size: {name: tuple(y.shape) for name, y in run.outputs.items()} for size, run in by_size.items()}
    return Survey(matcher.submodules, sites, tuple(found), unreplaced, signature, outputs, shapes)


class _Matcher:
    """Examines each call of a lookalike as it happens, so that no recorded tensor outlives its call."""

    def __init__(self, forward: ForwardPass) -> None:
        self._forward = forward
        with forward.borrowed.lent() as module:
            self.lookalikes = find_lookalikes(module)
        self.kinds: dict[str, type[Submodule]] = {}
        self.paths: dict[str, str] = {}
        self.matches: dict[str, Match] = {}
        self.reasons: dict[str, str] = {}
        self._branches = BranchSearch(forward.signature)

    @property
    def submodules(self) -> dict[str, Submodule]:
        return {name: match.candidates[0] for name, match in self.matches.items()}

    def refuse(self, name: str, reason: str) -> None:
        self.matches.pop(name, None)
        self.reasons[name] = reason

    def try_other_paths(self) -> None:
        """Run wherever a matched submodule's code would go another way, as at a size that it treats specially."""
        runs = 0
        for name in list(self.matches):
            tried = set()
            while name in self.matches and (case := self._branches.untried(name)):
                if case in tried or runs == _MOST_FURTHER_RUNS:
                    if self._branches.decides_in_own_code(name):
                        self.refuse(
                            name, "its code depends on the size or the batch in ways that could not all be tried"
                        )
                    break
                tried.add(case)
                runs += 1
                rows, size = case
                stage = {
                    self.paths[other]
                    for other, submodule in self.submodules.items()
                    if submodule.grid == self.submodules[name].grid
                }
                with suppress(InputError):  # The model itself does not run there.
                    self.run(self._forward.images(size, range(rows)), stage)

    def run(self, pixel_values: Array, paths: Collection[str] = ()) -> _Run:
        """Examine the submodules at these paths, or else all."""
        with self._forward.observed(pixel_values) as module:
            watcher = Watcher(module)
            intercept(module, paths or self.lookalikes, lambda call: self._examine(call, watcher, pixel_values.shape))
            inputs = self._forward.inputs(pixel_values)
            with watcher.watching(inputs):
                outputs = self._forward.call(module, inputs)
            if watcher.failed_line:
                raise Unexportable(
                    f"The model cannot be traced ({watcher.failed_line} fails for some images, and the model catches "
                    "the error). Nothing was published. Write that step in tensor operators, with no `try`."
                )
            selected = {name for name, output in outputs.items() if Depends.SELECTION in watcher.marks(output)}
            return _Run(len(pixel_values), outputs, selected)

    def _examine(self, call: SubmoduleCall, watcher: Watcher, image_shape: tuple[int, ...]) -> Any:
        self.kinds[call.name] = self.lookalikes[call.path]
        self.paths[call.name] = call.path
        x = first_tensor(call.arguments)
        if x is None:
            self.refuse(call.name, "it is given no tensor")
        if x is None or call.name in self.reasons:
            return call.run()

        # Our own calls must leave no trace in what the submodule or its hooks keep.
        with watcher.paused():
            state = Snapshot(call.module, parameters=False)
            own_input = x.clone()
        decisions = (len(watcher.escapes), len(watcher.scores))
        watcher.mark(own_input, Depends.SUBMODULE_INPUT)
        result = call.run_with(x, own_input)
        with watcher.paused():
            try:
                reads_more = watcher.marks(result) & (Depends.INPUT | Depends.PADDING)
                if reads_more or decisions != (len(watcher.escapes), len(watcher.scores)):
                    raise Mismatch("it reads a further input, or branches on its own")
                self._match(call, x, result)
                if self._forward.signature.sizes or not self._forward.signature.batch.fixed:
                    state.restore()
                    self._branches.observe(call, x, self.matches[call.name].site, image_shape)
            except Mismatch as reason:
                self.refuse(call.name, str(reason))
            state.restore()
        return call.run()

    def _match(self, call: SubmoduleCall, x: Tensor, result: Any) -> None:
        def repeat(other: Tensor) -> Any:
            try:
                return call.run_with(x, other.clone())
            except Exception as error:
                raise Mismatch(f"it fails on large values ({first_line(error)})") from error

        recorded = Call(call.path, call.module, x, call.arguments, result, repeat, is_first=not self.matches)
        if call.name in self.matches:
            self.matches[call.name] = narrowed(self.matches[call.name], recorded)
        else:
            every = bool(self._forward.signature.sizes)
            self.matches[call.name] = first_match(self.kinds[call.name], call.name, recorded, every)


class _Replay:
    """Records what the lookalikes return, and then runs the model with those results in place of their calls.

    That shows whether the model needs anything else from them. `shares` has each one's percentage of eager's time.
    """

    def __init__(self, forward: ForwardPass, paths: Collection[str], pixel_values: Array) -> None:
        self._forward = forward
        self._paths = paths
        self._pixel_values = pixel_values
        self._results: dict[str, Any] = {}
        self._seconds: dict[str, float] = {}
        with forward.observed(pixel_values) as module:
            intercept(module, paths, self._record)
            start = time.perf_counter()
            outputs = forward.call(module, forward.inputs(pixel_values))
            total = time.perf_counter() - start
            self._expected = {name: output.clone() for name, output in outputs.items()}
        forward.remember(pixel_values, self._expected)
        self.shares = {name: round(100 * seconds / total, 2) for name, seconds in self._seconds.items()}

    def missed_among(self, names: Collection[str]) -> list[str]:
        """Those calls that the model cannot do without, even when it is given their results."""
        if self._same_without(names):
            return []
        skipped: list[str] = []
        for name in names:
            if self._same_without([*skipped, name]):
                skipped.append(name)
        return [name for name in names if name not in skipped]

    def _record(self, call: SubmoduleCall) -> Any:
        start = time.perf_counter()
        result = call.run()
        self._seconds[call.name] = time.perf_counter() - start
        if isinstance(result, (tuple, list)) and result:  # Ours gives no second tensor.
            self._results[call.name] = (_cloned(result[0]), *(None if torch.is_tensor(y) else y for y in result[1:]))
        else:
            self._results[call.name] = _cloned(result)
        return result

    def _same_without(self, names: Collection[str]) -> bool:
        def replay(call: SubmoduleCall) -> Any:
            return _cloned(self._results[call.name]) if call.name in names else call.run()

        with self._forward.borrowed.lent() as module, torch.no_grad():
            intercept(module, self._paths, replay)
            try:
                outputs = self._forward.call(module, self._forward.inputs(self._pixel_values))
            except Exception:
                return False
            return not first_difference(self._expected, outputs)


def _cloned(result: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, result)


def _with_outputs(signature: Signature, runs: list[_Run]) -> Signature:
    ports = {name: _port(name, runs, signature) for name in runs[0].outputs}
    outputs = {}
    for name, output in runs[0].outputs.items():
        outputs[name] = tuple(output.shape[1:] if ports[name].batched else output.shape)
    return replace(signature, outputs=outputs, ports=ports)


def _port(name: str, runs: list[_Run], signature: Signature) -> Port:
    first = runs[0].outputs[name]
    if any(name not in run.outputs or run.outputs[name].ndim != first.ndim for run in runs):
        raise Unexportable(
            f"For some sizes or batches the model's {name} is missing, or has another rank. "
            "Export one --size and one --batch."
        )
    batched = all(run.outputs[name].shape[:1] == (run.rows,) for run in runs)
    if not batched and signature.batch.max > 1:
        raise NoRowForEachImage(
            f"The first axis of the model's {name} is not the batch, as it has the shape {tuple(first.shape)}. "
            "Export it with --batch 1, or return it with the batch first."
        )
    if first.dtype in (torch.bfloat16, torch.complex64, torch.complex128):
        raise Unexportable(f"The model's {name} is {first.dtype}. Return it as float32.")
    lengths = zip(*(run.outputs[name].shape for run in runs), strict=True)
    shape = tuple(seen[0] if len(set(seen)) == 1 else None for seen in lengths)
    return Port(first.numpy().dtype.name, shape[1:] if batched else shape, batched, name in runs[0].selected)
