"""Shares the cores among requests, and joins those that wait into batches. No request is ever held to fill one."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from swin_deploy.bundle.signature import INPUT_NAME, Signature
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.runners.batching import LARGE_PIXELS, LARGE_RUNS_AT_ONCE, batch_size
from swin_deploy.serving.server.limits import CLIENT_GONE, Refusal
from swin_deploy.serving.server.models import Model
from swin_deploy.support.arrays import Array, Arrays


@dataclass(eq=False)
class _Call:
    """One request's wish to run a graph. Calls with equal `key`s may share a batch.

    for_task: the outputs that a task needs, if they are for one.
    """

    model: Model
    feeds: Arrays
    for_task: tuple[str, ...]
    key: Hashable
    abandoned: threading.Event
    outputs: Future[Arrays] = field(default_factory=Future)

    @property
    def signature(self) -> Signature:
        return self.model.bundle.manifest.signature

    @property
    def rows(self) -> int:
        return len(self.feeds[INPUT_NAME])

    @property
    def pixels(self) -> int:
        return self.feeds[INPUT_NAME][0].size // self.signature.channels


class Scheduler:
    """Runs the graphs on threads of its own, oldest call first. `on_batch` is told each batch's model and size."""

    def __init__(self, cores: int, on_batch: Callable[[str, int], None]) -> None:
        self._cores = cores
        self._on_batch = on_batch
        self._changed = threading.Condition()
        self._waiting: list[_Call] = []
        self._requests = 0
        self._is_closed = False
        # A run on one core takes LARGE_RUNS_AT_ONCE of these shares, and a run on all of them takes `cores`.
        self._free_shares = cores * LARGE_RUNS_AT_ONCE
        self._threads = [threading.Thread(target=self._work) for _ in range(max(cores, LARGE_RUNS_AT_ONCE))]
        for thread in self._threads:
            thread.start()

    @contextmanager
    def runner(self, model: Model, abandoned: threading.Event) -> Iterator[Runner]:
        """A runner for one request. Once `abandoned` is set, its runs raise an error."""
        with self._changed:
            self._requests += 1
        try:
            yield _Queued(model, lambda feeds, for_task: self._call(model, feeds, for_task, abandoned))
        finally:
            with self._changed:
                self._requests -= 1

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def _call(self, model: Model, feeds: Arrays, for_task: tuple[str, ...], abandoned: threading.Event) -> Arrays:
        call = _Call(model, feeds, for_task, (_key(model, feeds), for_task), abandoned)
        with self._changed:
            self._waiting.append(call)
            self._changed.notify()
        return call.outputs.result()

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._can_start() or (self._is_closed and not self._waiting))
            if not self._waiting:
                return False
            runner, shares = self._place(self._waiting[0])
            batch = self._take_batch(spread=runner is self._waiting[0].model.on_one_core)
            self._free_shares -= shares
            if self._can_start():
                self._changed.notify()
        self._run(runner, batch)
        with self._changed:
            self._free_shares += shares
        return True

    def _can_start(self) -> bool:
        return bool(self._waiting) and self._place(self._waiting[0])[1] <= self._free_shares

    def _place(self, call: _Call) -> tuple[Runner, int]:
        """The runner for a call, and its shares. A core each is best once requests can keep half the cores busy."""
        model = call.model
        if model.on_one_core and call.pixels <= LARGE_PIXELS and 2 * self._requests > self._cores:
            return model.on_one_core, LARGE_RUNS_AT_ONCE
        assert model.on_all_cores
        return model.on_all_cores, self._cores

    def _take_batch(self, spread: bool) -> list[_Call]:
        """The oldest call, and those that can join it. With `spread`, it leaves the other cores their part."""
        first, *others = self._waiting
        most_calls = math.ceil(self._requests / self._cores) if spread else len(self._waiting)
        room = batch_size(first.signature, first.pixels) - first.rows
        batch = [first]
        self._waiting = []
        for call in others:
            if call.key == first.key and call.rows <= room and len(batch) < most_calls:
                batch.append(call)
                room -= call.rows
            else:
                self._waiting.append(call)
        return batch

    def _run(self, runner: Runner, batch: list[_Call]) -> None:
        wanted = []
        for call in batch:
            if call.abandoned.is_set():
                call.outputs.set_exception(Refusal(CLIENT_GONE, "The client has gone."))
            else:
                wanted.append(call)
        if not wanted:
            return
        try:
            results = _run_together(runner, wanted)
        except Exception as error:
            if len(wanted) == 1:
                wanted[0].outputs.set_exception(error)
                return
            for call in wanted:  # One may be the cause, and it must not fail the others.
                self._run(runner, [call])
            return
        self._on_batch(wanted[0].model.name, sum(call.rows for call in wanted))
        for call, outputs in zip(wanted, results, strict=True):
            call.outputs.set_result(outputs)


class _Queued(Runner):
    """A runner that waits for its turn at another. Too few rows for the graph are filled only once they are joined."""

    def __init__(self, model: Model, call: Callable[[Arrays, tuple[str, ...]], Arrays]) -> None:
        real = model.on_all_cores
        assert real
        super().__init__(real.manifest, real.path, real.examples)
        self.tokenizer = real.tokenizer
        self._call = call

    def run_some(self, /, pixel_values: Array, **inputs: Array) -> Arrays:
        return self._run(pixel_values, **self.manifest.signature.repeated(inputs, len(pixel_values)))

    def run_for_task(self, pixel_values: Array, inputs: Arrays, names: Sequence[str]) -> Arrays:
        inputs = self.manifest.signature.repeated(inputs, len(pixel_values))
        return self._call({INPUT_NAME: pixel_values, **inputs}, tuple(names))

    def _run(self, /, pixel_values: Array, **inputs: Array) -> Arrays:
        return self._call({INPUT_NAME: pixel_values, **inputs}, ())

    def close(self) -> None:
        """The server owns the real runner."""


def _key(model: Model, feeds: Arrays) -> Hashable:
    """Calls can share a batch if their inputs have one shape, and those with no batch axis have one value.

    They never can if an image's outputs, or even their shapes, may depend on the others in its batch.
    """
    signature = model.bundle.manifest.signature
    has_own_rows = all(signature.port(name).batched and not signature.is_ragged(name) for name in signature.outputs)
    if signature.mixes_images or not has_own_rows:
        return object()
    return model, frozenset(
        (name, array.dtype, array.shape[1:]) if signature.port(name).batched else (name, array.shape, array.tobytes())
        for name, array in feeds.items()
    )


def _run_together(runner: Runner, batch: list[_Call]) -> list[Arrays]:
    first = batch[0]
    feeds = dict(first.feeds)
    if len(batch) == 1:
        return [runner.run_for_task(feeds.pop(INPUT_NAME), feeds, first.for_task)]
    for name in feeds:
        if first.signature.port(name).batched:
            feeds[name] = np.concatenate([call.feeds[name] for call in batch])
    outputs = runner.run_for_task(feeds.pop(INPUT_NAME), feeds, first.for_task)
    ends = np.cumsum([call.rows for call in batch]).tolist()
    return [
        {name: output[end - call.rows : end] for name, output in outputs.items()}
        for call, end in zip(batch, ends, strict=True)
    ]
