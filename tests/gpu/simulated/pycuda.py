"""The part of pycuda.driver that we call. It needs a context on the calling thread, and frees what is collected."""

import threading
import weakref
from importlib.machinery import ModuleSpec
from types import ModuleType

import numpy as np

from tests.gpu.simulated import machine


def module_of(name, members):
    module = ModuleType(name)
    vars(module).update(members, __spec__=ModuleSpec(name, None))
    return module


def pycuda_modules(gpu):
    pushed = threading.local()

    def in_context():
        gpu.require(getattr(pushed, "depth", 0) > 0, "no context is current on this thread")

    def owned(owner, kind, resource):
        """Returns the handle, and the call that frees it early."""
        in_context()
        handle = gpu.create(kind, resource)
        return handle, weakref.finalize(owner, gpu.destroy, kind, handle)

    class Error(Exception):
        pass

    class Context:
        def push(self):
            pushed.depth = getattr(pushed, "depth", 0) + 1

        @staticmethod
        def pop():
            in_context()
            pushed.depth -= 1

    class Device:
        def __init__(self, number):
            assert number == 0

        def name(self):
            return gpu.name

        def compute_capability(self):
            return gpu.capability

        def retain_primary_context(self):
            return Context()

    class Stream:
        def __init__(self):
            self.handle, _ = owned(self, "stream", machine.Stream())

        def synchronize(self):
            in_context()
            gpu.synchronize(self.handle)

    class Event:
        def __init__(self):
            self._handle, _ = owned(self, "event", machine.Event())

        def record(self, stream):
            in_context()
            gpu.record(self._handle, stream.handle)
            return self

        def time_till(self, end):
            in_context()
            return gpu.elapsed(self._handle, end._handle)

    class DeviceAllocation:
        def __init__(self, size):
            self._address, self._free = owned(self, "device memory", machine.Memory(size))

        def free(self):
            self._free()

        def __int__(self):
            return self._address

    def init():
        if not gpu.present:
            raise Error("cuInit failed: no CUDA-capable device is detected")

    def mem_alloc(size):
        if "cudaMalloc" in gpu.refused:
            raise Error("cuMemAlloc failed: out of memory")
        return DeviceAllocation(size)

    def pagelocked_empty(shape, dtype):
        memory = machine.Memory(int(np.prod(shape)) * dtype.itemsize)
        array = memory.bytes.view(dtype).reshape(shape)
        owned(array, "pinned memory", memory)
        return array

    def memcpy_htod_async(dest, src, stream):
        in_context()
        gpu.upload(dest, src.ctypes.data, src.nbytes, stream.handle)

    def memcpy_dtoh_async(dest, src, stream):
        in_context()
        gpu.download(dest.ctypes.data, src, dest.nbytes, stream.handle)

    def get_driver_version():
        return gpu.driver_version

    classes = (Error, Context, Device, Stream, Event)
    functions = (init, get_driver_version, mem_alloc, pagelocked_empty, memcpy_htod_async, memcpy_dtoh_async)
    driver = module_of("pycuda.driver", {member.__name__: member for member in (*classes, *functions)})
    return {"pycuda": module_of("pycuda", {"driver": driver}), "pycuda.driver": driver}
