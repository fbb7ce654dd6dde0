"""A TensorRT plan on its own stream, with pinned buffers and CUDA graphs."""

from __future__ import annotations

import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from swin_deploy.bundle.samples import read_examples
from swin_deploy.bundle.store import PLAN, Bundle
from swin_deploy.errors import InputError, UnavailableError
from swin_deploy.gpu.device import Device, open_device
from swin_deploy.gpu.flavours import import_flavour, installed_flavours, recording_logger
from swin_deploy.runners.base import Runner
from swin_deploy.runners.forks import spare_in_forks
from swin_deploy.values.spec import INPUT_NAME, Array, Arrays


class TensorRTRunner(Runner):
    """Runs a bundle's TensorRT plan in one execution context. Concurrent calls take turns."""

    def __init__(self, bundle: Bundle) -> None:
        manifest = bundle.manifest
        built = manifest.engine
        if not manifest.recipe.has_engine:
            raise InputError(f"{bundle.path} is for ONNX Runtime. Export it with --backend tensorrt.")
        rebuild = "Run `swin-deploy build` on the bundle, on the machine that will serve it."
        if built is None:
            raise UnavailableError(f"The bundle has no TensorRT plan yet. {rebuild}")
        origin = (
            f"The plan was built by {built.flavour} {built.version} for compute capability {built.compute_capability}"
        )
        if built.flavour not in installed_flavours():
            raise UnavailableError(f"{origin}, which is not installed. Install it, or another TensorRT. {rebuild}")
        trt = import_flavour(built.flavour)
        if trt.__version__ != built.version:
            raise UnavailableError(f"{origin}, and version {trt.__version__} is installed. {rebuild}")

        device = self._device = open_device()
        # What must be released before the device, in reverse order. The execution context is added last.
        owned: list[Any] = []
        self._graph = ExitStack()
        self._release = weakref.finalize(self, _release, device, self._graph, owned, os.getpid())
        self._process = os.getpid()
        spare_in_forks(self)
        rtx = built.flavour == "tensorrt-rtx"
        if not rtx and device.compute_capability != built.compute_capability:
            raise UnavailableError(f"{origin}, and the {device.name} has {device.compute_capability}. {rebuild}")
        super().__init__(manifest, f"{built.flavour} {built.version} on {device.name}", read_examples(bundle))

        signature = manifest.signature
        with device.current():
            logger = recording_logger(trt)
            runtime = trt.Runtime(logger)
            owned.append(runtime)
            engine = runtime.deserialize_cuda_engine((bundle.path / PLAN).read_bytes())
            if engine is None:
                raise UnavailableError(f"{origin}, and does not load on the {device.name}: {logger.cause()}. {rebuild}")
            owned.append(engine)
            if rtx:
                # RTX captures graphs itself, and again whenever it has compiled better kernels.
                config = engine.create_runtime_config()
                config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
                owned.append(config)
                owned.append(engine.create_execution_context(config))
            else:
                owned.append(engine.create_execution_context())
            self._owned = owned
            self._logger = logger
            self._check(owned[-1] is not None, "create an execution context")
            # The buffers hold the largest input. They are flat, so that a smaller one fills their start.
            largest = (signature.batch.max, *signature.at(signature.sizes.max if signature.sizes else None).input_shape)
            self._inputs = {
                name: device.allocate((math.prod(shape),), signature.port(name).dtype)
                for name, shape in signature.input_shapes(largest).items()
            }
            self._shapes = self._set_shape(largest)
            self._outputs = {
                name: device.allocate((math.prod(shape),), signature.port(name).dtype)
                for name, shape in self._shapes.items()
            }
            for name, buffer in (self._inputs | self._outputs).items():
                self._check(owned[-1].set_tensor_address(name, buffer.address), f"bind {name}")
            self._events = [device.event() for _ in range(4)]
        self._captures = not rtx
        self._shape: tuple[int, ...] = largest
        self._repeats = 0
        self._replay: Callable[[], None] | None = None
        self._lock = threading.Lock()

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
        device = self._device
        launch = self._launcher(inputs[INPUT_NAME].shape)
        for name, array in inputs.items():
            self._inputs[name].host[: array.size] = array.ravel()
        mark(0)
        for name, array in inputs.items():
            device.upload(self._inputs[name], array.size)
        mark(1)
        launch()
        mark(2)
        for name, shape in self._shapes.items():
            device.download(self._outputs[name], math.prod(shape))
        mark(3)
        device.synchronize()
        return {
            name: self._outputs[name].host[: math.prod(shape)].reshape(shape).copy()
            for name, shape in self._shapes.items()
        }

    def _launcher(self, shape: tuple[int, ...]) -> Callable[[], None]:
        """The call that launches the engine. From the second run of a shape on, it replays a CUDA graph.

        A CUDA graph is valid for one shape only, and TensorRT must run that shape once before it is captured.
        """
        if shape != self._shape:
            self._graph.close()
            self._replay = None
            self._repeats = 0
            self._shape = ()  # If setting the shape fails, the next call must set it again.
            self._shapes = self._set_shape(shape)
            self._shape = shape
        self._repeats += 1
        enqueue = partial(_enqueue, self._owned, self._device.stream, self._logger)
        if self._captures and self._repeats == 2:
            self._replay = self._graph.enter_context(self._device.graph(enqueue))
        return self._replay or enqueue

    def _set_shape(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """Set the input's shape, and return the shapes that the outputs then have."""
        context = self._owned[-1]
        for name, input_shape in self.manifest.signature.input_shapes(shape).items():
            self._check(context.set_input_shape(name, input_shape), f"set the shape of {name}")
        return {name: tuple(context.get_tensor_shape(name)) for name in self.manifest.signature.outputs}

    def _check(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise UnavailableError(f"TensorRT could not {action}: {self._logger.cause()}. Check the GPU's free memory.")


def _enqueue(owned: list[Any], stream: int, logger: Any) -> None:
    if not owned[-1].execute_async_v3(stream):
        raise UnavailableError(f"TensorRT could not run the plan: {logger.cause()}. Check the GPU and its driver.")


def _release(device: Device, graph: ExitStack, owned: list[Any], process: int) -> None:
    if os.getpid() != process:
        return
    with device.current():
        graph.close()
        while owned:
            owned.pop()
    device.close()
