"""What every runner that drives a GPU itself needs: pinned buffers, timing by events, and CUDA graphs."""

from __future__ import annotations

import math
import os
import threading
import time
import weakref
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import numpy as np

from swin_deploy.bundle.signature import INPUT_NAME
from swin_deploy.bundle.store import Bundle
from swin_deploy.errors import InputError, UnavailableError
from swin_deploy.serving.gpu.device import Buffer, Device, Shape, open_device
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.runners.forks import spare_in_forks
from swin_deploy.serving.runners.samples import read_examples
from swin_deploy.support.arrays import Array, Arrays


class GpuRunner(Runner):
    """Uploads the inputs, launches a subclass's work on one stream, and downloads the outputs. Calls take turns.

    `_captures` says whether launches are replayed as a CUDA graph, and `_on_host` names the tensors that are never
    copied to or from the GPU. What a subclass puts on the stack `_owned` is freed before the device is.
    """

    def __init__(self, bundle: Bundle, title: str, cuda_graphs: bool) -> None:
        self._device = device = open_device()
        self._owned = ExitStack()
        self._graph = ExitStack()
        self._process = os.getpid()
        self._release = weakref.finalize(self, _release, device, self._graph, self._owned, self._process)
        spare_in_forks(self)
        self._lock = threading.Lock()
        self._captures = cuda_graphs
        self._on_host: set[str] = set()
        self._buffers: dict[str, Buffer] = {}
        self._input_shapes: dict[str, Shape] = {}
        self._output_shapes: dict[str, Shape] = {}
        self._repeats = 0
        self._replay: Callable[[], None] | None = None
        try:
            super().__init__(bundle.manifest, f"{title} on {device.name}", read_examples(bundle))
            with device.current():
                self._events = [device.event() for _ in range(4)]
                self._load(bundle)
        except BaseException:
            self._release()
            raise

    @abstractmethod
    def _load(self, bundle: Bundle) -> None:
        """Put the model on the GPU, and call `_reserve_inputs`."""

    @abstractmethod
    def _allocate(self, name: str, size: int) -> Buffer:
        """A flat buffer for this many values of a tensor. Later launches must use it."""

    @abstractmethod
    def _take_shapes(self, shapes: dict[str, Shape]) -> dict[str, Shape]:
        """Prepare for inputs of these shapes. Returns those of the outputs, where they are known before a launch."""

    @abstractmethod
    def _enqueue(self) -> None:
        """Launch one run on the device's stream."""

    def _run(self, /, pixel_values: Array, **inputs: Array) -> Arrays:
        return self._fetch(list(self.manifest.signature.outputs), {INPUT_NAME: pixel_values, **inputs})

    def _fetch(self, names: Sequence[str], feeds: Arrays) -> Arrays:
        self._check_process()
        with self._lock, self._device.current():
            return self._infer(feeds, names, lambda index: None)

    def timed(self, pixel_values: Array) -> dict[str, float]:
        self._check_process()
        device = self._device
        events = self._events
        start = time.perf_counter()
        with self._lock, device.current():
            signature = self.manifest.signature
            inputs = signature.feeds(pixel_values, signature.repeated(self.examples, len(pixel_values)))
            self._infer(inputs, list(signature.outputs), lambda index: device.record(events[index]))
            return {
                "wall": 1e3 * (time.perf_counter() - start),
                "with_copies": device.elapsed(events[0], events[3]),
                "compute": device.elapsed(events[1], events[2]),
            }

    def close(self) -> None:
        if os.getpid() == self._process:
            with self._lock:
                self._release()

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise UnavailableError(
                "CUDA does not survive a fork. Call swin_deploy.load in the worker, never before it."
            )

    def _infer(self, inputs: Arrays, names: Sequence[str], mark: Callable[[int], None]) -> Arrays:
        """Upload, run and download these outputs. `mark` is called with 0 to 3 before, between and after the steps."""
        if not self._release.alive:
            raise InputError("The runner is closed. Call swin_deploy.load again.")
        device = self._device
        launch = self._launcher({name: array.shape for name, array in inputs.items()})
        uploads = {name: array for name, array in inputs.items() if name not in self._on_host}
        for name, array in uploads.items():
            self._buffers[name].host[: array.size] = array.ravel()
        try:
            mark(0)
            for name, array in uploads.items():
                device.upload(self._buffers[name], array.size)
            mark(1)
            launch()
            mark(2)
            for name in names:
                shape = self._output_shapes[name]
                if name not in self._on_host and 0 not in shape:
                    device.download(self._buffers[name], math.prod(shape))
            mark(3)
        finally:  # After a failure too, no copy may still be using a buffer.
            device.synchronize()
        return {name: self._output(name) for name in names}

    def _output(self, name: str) -> Array:
        shape = self._output_shapes[name]
        signature = self.manifest.signature
        dtype = signature.port(name).dtype if name in signature.outputs else "float32"
        if not math.prod(shape):  # No memory may have been asked for.
            return np.empty(shape, dtype)
        return self._buffers[name].host[: math.prod(shape)].reshape(shape).astype(dtype)

    def _launcher(self, shapes: dict[str, Shape]) -> Callable[[], None]:
        """The call that launches a run. From the second run of a shape on, it replays a CUDA graph.

        A CUDA graph is valid for one shape only, and that shape must run once before it is captured.
        """
        if shapes != self._input_shapes:
            self._set_shapes(shapes)
        self._repeats += 1
        if self._captures and self._repeats == 2:
            self._replay = self._graph.enter_context(self._device.graph(self._enqueue))
        return self._replay or self._enqueue

    def _set_shapes(self, shapes: dict[str, Shape]) -> None:
        self._graph.close()
        self._replay = None
        self._repeats = 0
        self._input_shapes = {}  # If what follows fails, the next call must do it again.
        for name, shape in self._take_shapes(shapes).items():
            self._output_shapes[name] = shape
            self._reserve(name, shape)
        self._input_shapes = shapes

    def _reserve_inputs(self) -> dict[str, Shape]:
        """Give each input a buffer for its largest shape, and return those shapes."""
        signature = self.manifest.signature
        largest = (signature.batch.max, *signature.at(signature.largest_size).input_shape)
        shapes = signature.input_shapes(largest, [length.max for length in signature.lengths])
        for name, shape in shapes.items():
            self._reserve(name, shape)
        return shapes

    def _reserve(self, name: str, shape: Shape) -> None:
        """Give a tensor a buffer that holds this shape. Buffers are flat, so that a smaller shape fills their start."""
        size = max(math.prod(shape), 1)  # Even an empty tensor needs an address.
        if name not in self._buffers or self._buffers[name].host.size < size:
            self._buffers[name] = self._allocate(name, size)


def _release(device: Device, graph: ExitStack, owned: ExitStack, process: int) -> None:
    if os.getpid() != process:
        return
    with device.current():
        graph.close()
        owned.close()
    device.close()
