"""A TensorRT engine, in one execution context."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from swin_deploy.bundle.builds import Engine
from swin_deploy.bundle.store import ENGINE, Bundle
from swin_deploy.errors import InputError, UnavailableError
from swin_deploy.serving.gpu.context import Context, EngineDoesNotLoad
from swin_deploy.serving.gpu.device import Buffer, Shape
from swin_deploy.serving.gpu.flavours import import_flavour, installed_flavours
from swin_deploy.serving.runners.gpu import GpuRunner
from swin_deploy.support.arrays import Arrays

_REBUILD = "Run `swin-deploy build` on the bundle, on the machine that will serve it."


class TensorRTRunner(GpuRunner):
    """Runs a bundle's TensorRT engine."""

    def __init__(self, bundle: Bundle, cuda_graphs: bool = True) -> None:
        if not (built := bundle.manifest.engine):
            raise UnavailableError(f"The bundle has no TensorRT engine yet. {_REBUILD}")
        self._built = built
        self._outputs = list(bundle.manifest.signature.outputs)
        if built.small_scores and bundle.manifest.enlargement:
            self.enlargement = bundle.manifest.enlargement
            self._outputs.append(self.enlargement.scores)
        self._trt = _import_builder_of(built)
        super().__init__(bundle, f"{built.flavour} {built.version}", cuda_graphs)

    def _load(self, bundle: Bundle) -> None:
        device = self._device
        built = self._built
        rtx = built.flavour == "tensorrt-rtx"
        if not rtx and device.compute_capability != built.compute_capability:
            raise UnavailableError(
                f"{_origin(built)}, and the {device.name} has {device.compute_capability}. {_REBUILD}"
            )
        signature = self.manifest.signature
        few_shapes = not (signature.sizes or signature.lengths)
        self._context = Context(self._trt, device)
        self._owned.callback(self._context.close)
        try:
            self._context.load((bundle.path / ENGINE).read_bytes(), rtx, self._captures, few_shapes)
        except EngineDoesNotLoad as error:
            message = f"{_origin(built)}, and does not load on the {device.name}: {error}. {_REBUILD}"
            raise UnavailableError(message) from error
        if rtx:  # It captures for itself.
            self._captures = False

        self._on_host = set(filter(self._context.on_host, (*signature.inputs, *signature.outputs)))
        shapes = self._reserve_inputs()
        # The engine was built for these values of the inputs that set a size. Its outputs' shapes follow from them.
        examples = signature.repeated(self.examples, signature.batch.opt)
        self._size_inputs = {name: example for name, example in examples.items() if name in self._on_host}
        for name, example in self._size_inputs.items():
            self._buffers[name].host[:] = example.ravel()
        self._set_shapes(shapes)
        if ragged := [name for name in self._outputs if name not in self._output_shapes]:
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

    def _allocate(self, name: str, size: int) -> Buffer:
        buffer = self._device.allocate((size,), self._context.dtype(name))
        self._context.bind(name, buffer.host.ctypes.data if name in self._on_host else buffer.address)
        return buffer

    def _take_shapes(self, shapes: dict[str, Shape]) -> dict[str, Shape]:
        for name, shape in shapes.items():
            self._context.set_shape(name, shape)
        found = {name: self._context.shape(name) for name in self._outputs}
        return {name: shape for name, shape in found.items() if shape is not None}

    def _enqueue(self) -> None:
        self._context.enqueue()

    def _infer(self, inputs: Arrays, names: Sequence[str], mark: Callable[[int], None]) -> Arrays:
        for name, example in self._size_inputs.items():
            if not np.array_equal(inputs[name], example):
                raise InputError(
                    f"{name} sets a size, so the engine takes only {example.tolist()}, not {inputs[name].tolist()}. "
                    "Export with that value in the example inputs, or use --provider cuda or cpu."
                )
        return super()._infer(inputs, names, mark)

    def _reserve_bytes(self, name: str, size: int) -> int:
        """For an output whose length varies. Buffers last until the runner closes, so each is a power of two."""
        dtype = self._context.dtype(name)
        count = 1 << (size // np.dtype(dtype).itemsize).bit_length()
        if name not in self._buffers or self._buffers[name].host.size < count:
            self._buffers[name] = self._device.allocate((count,), dtype)
        return self._buffers[name].address


def _import_builder_of(built: Engine) -> Any:
    """The TensorRT module that built an engine, as no other can load it."""
    if built.flavour not in installed_flavours():
        raise UnavailableError(f"{_origin(built)}, which is not installed. Install it, or another TensorRT. {_REBUILD}")
    trt = import_flavour(built.flavour)
    if trt.__version__ != built.version:
        raise UnavailableError(f"{_origin(built)}, and version {trt.__version__} is installed. {_REBUILD}")
    return trt


def _origin(built: Engine) -> str:
    return f"The engine was built by {built}"
