"""A loaded TensorRT engine and its execution context."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from swin_deploy.errors import InputError, UnavailableError
from swin_deploy.serving.gpu.device import Device, Shape
from swin_deploy.serving.gpu.flavours import recording_logger
from swin_deploy.support.textfiles import write_file
from swin_deploy.support.user_cache import cache_file


class EngineDoesNotLoad(UnavailableError):
    """TensorRT refused the engine. The message is TensorRT's reason."""


class Context:
    """The TensorRT objects that run one engine on a device's stream. Make calls inside `with device.current()`."""

    def __init__(self, trt: Any, device: Device) -> None:
        self._trt = trt
        self._device = device
        self._logger = recording_logger(trt)
        self._runtime: Any = None
        self._engine: Any = None
        self._config: Any = None
        self._kernels: _KernelCache | None = None
        self._context: Any = None
        self._allocator: Any = None

    def load(self, serialised: bytes, rtx: bool, cuda_graphs: bool, few_shapes: bool) -> None:
        """The last two are for RTX, which captures CUDA graphs itself, and compiles kernels for each new shape.

        With `few_shapes` a run waits for those kernels, so that checks and timings are of the ones that will serve.
        Otherwise general kernels run until they are ready, as nearly every image would have to wait.
        """
        trt = self._trt
        trt.init_libnvinfer_plugins(self._logger, "")  # An engine may hold TensorRT's own plugins, as for RoiAlign.
        self._runtime = trt.Runtime(self._logger)
        self._engine = self._runtime.deserialize_cuda_engine(serialised)
        if self._engine is None:
            raise EngineDoesNotLoad(self._logger.cause())
        if rtx:
            self._config = self._engine.create_runtime_config()
            strategies = trt.CudaGraphStrategy
            self._config.cuda_graph_strategy = strategies.WHOLE_GRAPH_CAPTURE if cuda_graphs else strategies.DISABLED
            compiling = trt.DynamicShapesKernelSpecializationStrategy
            self._config.dynamic_shapes_kernel_specialization_strategy = (
                compiling.EAGER if few_shapes else compiling.LAZY
            )
            self._kernels = _KernelCache(self._config, f"{hashlib.sha256(serialised).hexdigest()} {self._device.name}")
            self._context = self._engine.create_execution_context(self._config)
        else:
            self._context = self._engine.create_execution_context()
        self._check(self._context is not None, "create an execution context")
        # An engine is built with detailed profiling, to list its layers. Left on, that slows every launch.
        self._context.nvtx_verbosity = trt.ProfilingVerbosity.NONE
        if self._kernels:
            self._kernels.save()  # A server may be killed before it closes its runner.

    def dtype(self, name: str) -> str:
        """A tensor's type in the engine, which may differ from the graph's: TensorRT makes float64 float32."""
        return np.dtype(self._trt.nptype(self._engine.get_tensor_dtype(name))).name

    def on_host(self, name: str) -> bool:
        """Whether a tensor holds sizes, which TensorRT reads and writes in host memory."""
        return self._engine.get_tensor_location(name) == self._trt.TensorLocation.HOST

    def bind(self, name: str, address: int) -> None:
        self._check(self._context.set_tensor_address(name, address), f"bind {name}")

    def set_shape(self, name: str, shape: Shape) -> None:
        self._check(self._context.set_input_shape(name, shape), f"set the shape of {name}")

    def shape(self, name: str) -> Shape | None:
        """An output's shape, once every input has its own. None means that it depends on the inputs' values."""
        shape = tuple(self._context.get_tensor_shape(name))
        return None if -1 in shape else shape

    def allocate_while_running(
        self, names: list[str], reserve: Callable[[str, int], int], report: Callable[[str, Shape], None]
    ) -> None:
        """For outputs whose shape depends on the inputs' values. TensorRT makes both calls before `enqueue` returns.

        `reserve` gets an output's name and a number of bytes, and returns an address. `report` gets its shape.
        """

        class Allocator(self._trt.IOutputAllocator):  # type: ignore[name-defined]
            def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, stream: int) -> int:
                return reserve(name, size)  # CUDA's own alignment is enough.

            def notify_shape(self, name: str, shape: Any) -> None:
                report(name, tuple(shape))

        self._allocator = Allocator()
        for name in names:
            self._check(self._context.set_output_allocator(name, self._allocator), f"set the allocator of {name}")

    def enqueue(self) -> None:
        self._check(self._context.execute_async_v3(self._device.stream), "run the engine")

    def captures_itself(self) -> bool:
        """Whether RTX replays a CUDA graph of its own."""
        asked = self._config and self._config.cuda_graph_strategy != self._trt.CudaGraphStrategy.DISABLED
        return bool(asked and self._context.is_stream_capturable(self._device.stream))

    def close(self) -> None:
        """Each object must go before the one that made it."""
        if self._kernels and self._context:
            self._kernels.save()
        self._context = None
        self._allocator = None
        self._config = None
        self._kernels = None
        self._engine = None
        self._runtime = None

    def _check(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise UnavailableError(
                f"TensorRT could not {action}: {self._logger.cause()}. Check the GPU's free memory and its driver."
            )


class _KernelCache:
    """The kernels that TensorRT for RTX compiles for an engine on this GPU, kept in a file for the next process."""

    def __init__(self, config: Any, key: str) -> None:
        self._file = cache_file("rtx-kernels", key)
        self._cache = config.create_runtime_cache()
        self._saved = b""
        with suppress(OSError):
            self._saved = self._file.read_bytes()
            self._cache.deserialize(self._saved)  # It ignores a file that is damaged, or from another driver.
        config.set_runtime_cache(self._cache)

    def save(self) -> None:
        content = bytes(self._cache.serialize())
        if content != self._saved:
            self._saved = content
            with suppress(InputError):  # Where the cache is read-only, each process compiles again.
                write_file(self._file, content)
