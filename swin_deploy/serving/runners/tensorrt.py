"""A TensorRT plan on its own stream, with pinned buffers and CUDA graphs."""

from __future__ import annotations

import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from swin_deploy.bundle.builds import Engine
from swin_deploy.bundle.signature import INPUT_NAME
from swin_deploy.bundle.store import PLAN, Bundle
from swin_deploy.errors import InputError, UnavailableError
from swin_deploy.serving.gpu.context import Context, PlanDoesNotLoad, Shape
from swin_deploy.serving.gpu.device import Buffer, Device, open_device
from swin_deploy.serving.gpu.flavours import import_flavour, installed_flavours
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.runners.forks import spare_in_forks
from swin_deploy.serving.runners.samples import read_examples
from swin_deploy.support.arrays import Array, Arrays

_REBUILD = "Run `swin-deploy build` on the bundle, on the machine that will serve it."


class TensorRTRunner(Runner):
    """Runs a bundle's TensorRT plan in one execution context. Concurrent calls take turns."""

    def __init__(self, bundle: Bundle, cuda_graphs: bool = True) -> None:
        built = _plan_of(bundle)
        trt = _import_builder_of(built)
        self._device = device = open_device()
        self._context = Context(trt, device)
        self._graph = ExitStack()
        self._process = os.getpid()
        self._release = weakref.finalize(self, _release, device, self._graph, self._context, self._process)
        spare_in_forks(self)
        self._lock = threading.Lock()
        self._buffers: dict[str, Buffer] = {}
        self._input_shapes: dict[str, Shape] = {}
        self._output_shapes: dict[str, Shape] = {}
        self._repeats = 0
        self._replay: Callable[[], None] | None = None
        try:
            super().__init__(
                bundle.manifest, f"{built.flavour} {built.version} on {device.name}", read_examples(bundle)
            )
            with device.current():
                self._load(bundle, built, cuda_graphs)
        except BaseException:
            self._release()
            raise

    def _load(self, bundle: Bundle, built: Engine, cuda_graphs: bool) -> None:
        device = self._device
        rtx = built.flavour == "tensorrt-rtx"
        if not rtx and device.compute_capability != built.compute_capability:
            raise UnavailableError(
                f"{_origin(built)}, and the {device.name} has {device.compute_capability}. {_REBUILD}"
            )
        signature = self.manifest.signature
        few_shapes = not (signature.sizes or signature.lengths)
        try:
            self._context.load((bundle.path / PLAN).read_bytes(), rtx, cuda_graphs, few_shapes)
        except PlanDoesNotLoad as error:
            message = f"{_origin(built)}, and does not load on the {device.name}: {error}. {_REBUILD}"
            raise UnavailableError(message) from error
        self._captures = cuda_graphs and not rtx
        self._events = [device.event() for _ in range(4)]

        self._on_host = set(filter(self._context.on_host, (*signature.inputs, *signature.outputs)))
        largest = (signature.batch.max, *signature.at(signature.largest_size).input_shape)
        shapes = signature.input_shapes(largest, [length.max for length in signature.lengths])
        for name, shape in shapes.items():
            self._reserve(name, shape)
        # The plan was built for these values of the inputs that set a size, and reads them to find its outputs' shapes.
        examples = signature.repeated(self.examples, signature.batch.opt)
        self._size_inputs = {name: example for name, example in examples.items() if name in self._on_host}
        for name, example in self._size_inputs.items():
            self._buffers[name].host[:] = example.ravel()
        self._set_shapes(shapes)
        if ragged := [name for name in signature.outputs if name not in self._output_shapes]:
            self._captures = False  # Such an engine waits for the GPU while it is launched.
            runner = weakref.proxy(self)  # The context must not keep the runner alive.
            self._context.allocate_while_running(
                ragged, lambda name, size: runner._reserve_bytes(name, size), self._output_shapes.__setitem__
            )

    @property
    def replays_graph(self) -> bool:
        """Whether another run of the latest shape would be launched as a CUDA graph."""
        with self._lock, self._device.current():
            return self._replay is not None or self._context.captures_itself()

    def _run(self, /, pixel_values: Array, **inputs: Array) -> Arrays:
        self._check_process()
        with self._lock, self._device.current():
            return self._infer({INPUT_NAME: pixel_values, **inputs}, lambda index: None)

    def timed(self, pixel_values: Array) -> dict[str, float]:
        self._check_process()
        device = self._device
        events = self._events
        start = time.perf_counter()
        with self._lock, device.current():
            signature = self.manifest.signature
            inputs = signature.feeds(pixel_values, signature.repeated(self.examples, len(pixel_values)))
            self._infer(inputs, lambda index: device.record(events[index]))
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

    def _infer(self, inputs: Arrays, mark: Callable[[int], None]) -> Arrays:
        """Upload, run and download. `mark` is called with 0 to 3 before, between and after those steps."""
        if not self._release.alive:
            raise InputError("The runner is closed. Call swin_deploy.load again.")
        self._check_size_inputs(inputs)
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
            for name, shape in self._output_shapes.items():
                if name not in self._on_host and 0 not in shape:
                    device.download(self._buffers[name], math.prod(shape))
            mark(3)
        finally:  # After a failure too, no copy may still be using a buffer.
            device.synchronize()
        return {name: self._output(name) for name in self.manifest.signature.outputs}

    def _output(self, name: str) -> Array:
        shape = self._output_shapes[name]
        dtype = self.manifest.signature.port(name).dtype
        if not math.prod(shape):  # TensorRT may have asked for no memory.
            return np.empty(shape, dtype)
        return self._buffers[name].host[: math.prod(shape)].reshape(shape).astype(dtype)

    def _check_size_inputs(self, inputs: Arrays) -> None:
        for name, example in self._size_inputs.items():
            if not np.array_equal(inputs[name], example):
                raise InputError(
                    f"{name} sets a size, so the engine takes only {example.tolist()}, not {inputs[name].tolist()}. "
                    "Export with that value in the example inputs, or use --provider cuda or cpu."
                )

    def _launcher(self, shapes: dict[str, Shape]) -> Callable[[], None]:
        """The call that launches the engine. From the second run of a shape on, it replays a CUDA graph.

        A CUDA graph is valid for one shape only, and TensorRT must run that shape once before it is captured.
        """
        if shapes != self._input_shapes:
            self._set_shapes(shapes)
        self._repeats += 1
        if self._captures and self._repeats == 2:
            self._replay = self._graph.enter_context(self._device.graph(self._context.enqueue))
        return self._replay or self._context.enqueue

    def _set_shapes(self, shapes: dict[str, Shape]) -> None:
        """Prepare for inputs of these shapes."""
        self._graph.close()
        self._replay = None
        self._repeats = 0
        self._input_shapes = {}  # If what follows fails, the next call must do it again.
        for name, shape in shapes.items():
            self._context.set_shape(name, shape)
        for name in self.manifest.signature.outputs:
            if (known := self._context.shape(name)) is not None:
                self._output_shapes[name] = known
                self._reserve(name, known)
        self._input_shapes = shapes

    def _reserve_bytes(self, name: str, size: int) -> int:
        """For an output whose length varies. Buffers last until the runner closes, so each is a power of two."""
        dtype = self._context.dtype(name)
        count = 1 << (size // np.dtype(dtype).itemsize).bit_length()
        if name not in self._buffers or self._buffers[name].host.size < count:
            self._buffers[name] = self._device.allocate((count,), dtype)
        return self._buffers[name].address

    def _reserve(self, name: str, shape: Shape) -> None:
        """Give a tensor a buffer that holds this shape. Buffers are flat, so that a smaller shape fills their start."""
        size = max(math.prod(shape), 1)  # Even an empty tensor needs an address.
        if name not in self._buffers or self._buffers[name].host.size < size:
            buffer = self._device.allocate((size,), self._context.dtype(name))
            self._context.bind(name, buffer.host.ctypes.data if name in self._on_host else buffer.address)
            self._buffers[name] = buffer


def _plan_of(bundle: Bundle) -> Engine:
    if not bundle.manifest.recipe.has_engine:
        raise InputError(f"{bundle.path} is for ONNX Runtime. Export it with --backend tensorrt.")
    if bundle.manifest.engine is None:
        raise UnavailableError(f"The bundle has no TensorRT plan yet. {_REBUILD}")
    return bundle.manifest.engine


def _import_builder_of(built: Engine) -> Any:
    """The TensorRT module that built a plan, as no other can load it."""
    if built.flavour not in installed_flavours():
        raise UnavailableError(f"{_origin(built)}, which is not installed. Install it, or another TensorRT. {_REBUILD}")
    trt = import_flavour(built.flavour)
    if trt.__version__ != built.version:
        raise UnavailableError(f"{_origin(built)}, and version {trt.__version__} is installed. {_REBUILD}")
    return trt


def _origin(built: Engine) -> str:
    return f"The plan was built by {built.flavour} {built.version} for compute capability {built.compute_capability}"


def _release(device: Device, graph: ExitStack, context: Context, process: int) -> None:
    if os.getpid() != process:
        return
    with device.current():
        graph.close()
        context.close()
    device.close()
