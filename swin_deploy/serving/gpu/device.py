"""One GPU stream with its memory, behind one interface: `cuda-bindings` by default, or `pycuda`."""

from __future__ import annotations

import ctypes
import importlib.util
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from swin_deploy.errors import InputError, UnavailableError, first_line, require
from swin_deploy.support.arrays import Array

Shape = tuple[int, ...]

_NO_GPU = (
    "No usable NVIDIA GPU was found ({}). Check the driver (one older than 580 needs 'cuda-bindings<13') "
    "and `swin-deploy doctor`, or use --provider cpu."
)
_CHECK_GPU = "Check the GPU's free memory and its driver."


@dataclass(frozen=True)
class Buffer:
    """An array in pinned host memory, and the address of device memory of the same size."""

    host: Array
    address: int


class Device(ABC):
    """The first visible GPU; CUDA_VISIBLE_DEVICES picks it. Make calls inside `with device.current()`."""

    name: str
    compute_capability: str
    driver_version: int
    stream: int

    def __init__(self) -> None:
        self._cleanup = ExitStack()

    @abstractmethod
    def current(self) -> AbstractContextManager[None]:
        """Make this GPU's primary context, which TensorRT uses, current on the calling thread."""

    @abstractmethod
    def allocate(self, shape: Shape, dtype: str) -> Buffer: ...

    @abstractmethod
    def upload(self, buffer: Buffer, rows: int) -> None: ...

    @abstractmethod
    def download(self, buffer: Buffer, rows: int) -> None: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def event(self) -> Any: ...

    @abstractmethod
    def record(self, event: Any) -> None: ...

    @abstractmethod
    def elapsed(self, start: Any, end: Any) -> float:
        """Milliseconds between two finished events."""

    @contextmanager
    def graph(self, enqueue: Callable[[], None]) -> Iterator[Callable[[], None] | None]:
        """Capture work as a CUDA graph, and yield the call that launches it, or None if that is not possible."""
        yield None

    def close(self) -> None:
        with self.current():
            self._cleanup.close()

    def __str__(self) -> str:
        return f"{self.name}, of compute capability {self.compute_capability}"


class BindingsDevice(Device):
    """A GPU driven through NVIDIA's cuda-bindings."""

    def __init__(self) -> None:
        super().__init__()
        self._cuda: Any = require("cuda.bindings.runtime", "Running on a GPU", "cuda-bindings")
        try:
            properties = self._call("cudaGetDeviceProperties", 0)
        except (UnavailableError, RuntimeError) as error:
            cause = error.__cause__ or error
            raise UnavailableError(_NO_GPU.format(first_line(cause))) from cause
        self.name = properties.name.rstrip(b"\0").decode()
        self.compute_capability = f"{properties.major}.{properties.minor}"
        self.driver_version = self._call("cudaDriverGetVersion")
        with self.current():
            flags = self._cuda.cudaStreamNonBlocking
            self.stream = int(self._owned("cudaStreamDestroy", "cudaStreamCreateWithFlags", flags))

    def _call(self, function: str, *arguments: Any) -> Any:
        """Every binding returns its status first, then its result if it has one."""
        status, *results = getattr(self._cuda, function)(*arguments)
        if status != self._cuda.cudaError_t.cudaSuccess:
            cause = RuntimeError(f"{function}: {self._cuda.cudaGetErrorString(status)[1].decode()}")
            raise UnavailableError(f"{cause}. {_CHECK_GPU}") from cause
        return results[0] if results else None

    def _owned(self, release: str, function: str, *arguments: Any) -> Any:
        """Create a resource with `function`, and have `close` free it with `release`."""
        handle = self._call(function, *arguments)
        self._cleanup.callback(getattr(self._cuda, release), handle)
        return handle

    @contextmanager
    def current(self) -> Iterator[None]:
        previous = self._call("cudaGetDevice")
        self._call("cudaSetDevice", 0)
        try:
            yield
        finally:
            self._call("cudaSetDevice", previous)

    def allocate(self, shape: Shape, dtype: str) -> Buffer:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        host_address = int(self._owned("cudaFreeHost", "cudaMallocHost", size))
        device_address = int(self._owned("cudaFree", "cudaMalloc", size))
        pinned = (ctypes.c_byte * size).from_address(host_address)
        return Buffer(np.frombuffer(memoryview(pinned), dtype).reshape(shape), device_address)

    def upload(self, buffer: Buffer, rows: int) -> None:
        host = buffer.host[:rows]
        kind = self._cuda.cudaMemcpyKind.cudaMemcpyHostToDevice
        self._call("cudaMemcpyAsync", buffer.address, host.ctypes.data, host.nbytes, kind, self.stream)

    def download(self, buffer: Buffer, rows: int) -> None:
        host = buffer.host[:rows]
        kind = self._cuda.cudaMemcpyKind.cudaMemcpyDeviceToHost
        self._call("cudaMemcpyAsync", host.ctypes.data, buffer.address, host.nbytes, kind, self.stream)

    def synchronize(self) -> None:
        self._call("cudaStreamSynchronize", self.stream)

    def event(self) -> Any:
        return self._owned("cudaEventDestroy", "cudaEventCreate")

    def record(self, event: Any) -> None:
        self._call("cudaEventRecord", event, self.stream)

    def elapsed(self, start: Any, end: Any) -> float:
        return self._call("cudaEventElapsedTime", start, end)

    @contextmanager
    def graph(self, enqueue: Callable[[], None]) -> Iterator[Callable[[], None] | None]:
        mode = self._cuda.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        with ExitStack() as owned:
            try:
                self._call("cudaStreamBeginCapture", self.stream, mode)
                try:
                    enqueue()
                finally:
                    graph = self._call("cudaStreamEndCapture", self.stream)
                    owned.callback(self._cuda.cudaGraphDestroy, graph)
                executable = self._call("cudaGraphInstantiate", graph, 0)
                owned.callback(self._cuda.cudaGraphExecDestroy, executable)
            except UnavailableError:
                self._cuda.cudaGetLastError()  # Clears the failure, so that plain launches go on.
                executable = None
            yield None if executable is None else lambda: self._call("cudaGraphLaunch", executable, self.stream)


class PycudaDevice(Device):
    """A GPU driven through pycuda, which cannot capture a stream and so runs without CUDA graphs."""

    def __init__(self) -> None:
        super().__init__()
        self._cuda: Any = require("pycuda.driver", "Running on a GPU", "pycuda")
        try:
            self._cuda.init()
            device = self._cuda.Device(0)
            self._context = device.retain_primary_context()
        except self._cuda.Error as error:
            raise UnavailableError(_NO_GPU.format(first_line(error))) from error
        self.name = device.name()
        self.compute_capability = ".".join(map(str, device.compute_capability()))
        self.driver_version = self._cuda.get_driver_version()
        with self.current():
            self._stream = self._cuda.Stream()
        self.stream = self._stream.handle

    @contextmanager
    def current(self) -> Iterator[None]:
        self._context.push()
        try:
            yield
        except self._cuda.Error as error:
            raise UnavailableError(f"{first_line(error)}. {_CHECK_GPU}") from error
        finally:
            self._cuda.Context.pop()

    def allocate(self, shape: Shape, dtype: str) -> Buffer:
        host = self._cuda.pagelocked_empty(shape, np.dtype(dtype))
        memory = self._cuda.mem_alloc(host.nbytes)
        self._cleanup.callback(memory.free)
        return Buffer(host, int(memory))

    def upload(self, buffer: Buffer, rows: int) -> None:
        self._cuda.memcpy_htod_async(buffer.address, buffer.host[:rows], self._stream)

    def download(self, buffer: Buffer, rows: int) -> None:
        self._cuda.memcpy_dtoh_async(buffer.host[:rows], buffer.address, self._stream)

    def synchronize(self) -> None:
        self._stream.synchronize()

    def event(self) -> Any:
        return self._cuda.Event()

    def record(self, event: Any) -> None:
        event.record(self._stream)

    def elapsed(self, start: Any, end: Any) -> float:
        return start.time_till(end)


_DEVICES: dict[str, Callable[[], Device]] = {"cuda-bindings": BindingsDevice, "pycuda": PycudaDevice}


def open_device() -> Device:
    return _DEVICES[cuda_library()]()


def cuda_library() -> str:
    """cuda-bindings, or pycuda if only that is installed or SWIN_DEPLOY_CUDA names it."""
    bindings = importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")
    default = "pycuda" if not bindings and importlib.util.find_spec("pycuda") else "cuda-bindings"
    library = os.environ.get("SWIN_DEPLOY_CUDA", default)
    if library not in _DEVICES:
        raise InputError(f"SWIN_DEPLOY_CUDA is {library!r}. Set it to cuda-bindings or pycuda.")
    return library


def find_gpu() -> tuple[str, str] | None:
    """The GPU's name and compute capability, or None if there is none to use."""
    with suppress(UnavailableError), closing(open_device()) as device:
        return device.name, device.compute_capability
    return None


def identify_gpu() -> str | None:
    """The GPU and its driver's CUDA version, as a key for what is found out about them."""
    with suppress(UnavailableError), closing(open_device()) as device:
        major, minor = divmod(device.driver_version // 10, 100)
        return f"{device}, with a driver for CUDA {major}.{minor}"
    return None


def describe_gpu() -> str:
    """Which GPU there is, or why there is none."""
    try:
        with closing(open_device()) as device:
            return f"the GPU is {device}"
    except UnavailableError as error:
        return f"there is none to use ({first_line(error.__cause__ or error)})"
