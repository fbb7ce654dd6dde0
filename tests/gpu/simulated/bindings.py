"""The functions of cuda.bindings.runtime that we call. Each returns its status, and then its results."""

from types import SimpleNamespace

from cuda.bindings import runtime
from cuda.bindings.runtime import cudaError_t as Status

from tests.gpu.simulated.machine import Event, Memory, Stream

OK = Status.cudaSuccess


class Bindings:
    """A method for each function, with the real one's parameters."""

    def __init__(self, gpu):
        self._gpu = gpu
        self._last_error = OK

    @classmethod
    def functions(cls):
        return [name for name in vars(cls) if name.startswith("cuda")]

    def _destroy(self, kind, handle):
        self._gpu.destroy(kind, handle)
        return (OK,)

    def cudaGetDeviceProperties(self, device):
        if not self._gpu.present or device != 0:
            return Status.cudaErrorNoDevice, None
        major, minor = self._gpu.capability
        return OK, SimpleNamespace(name=self._gpu.name.encode(), major=major, minor=minor)

    def cudaDriverGetVersion(self):
        return OK, self._gpu.driver_version

    def cudaGetDevice(self):
        return OK, 0

    def cudaSetDevice(self, device):
        return (OK if device == 0 else Status.cudaErrorInvalidDevice,)

    def cudaGetLastError(self):
        error, self._last_error = self._last_error, OK
        return (error,)

    def cudaMalloc(self, size):
        if "cudaMalloc" in self._gpu.refused:
            return Status.cudaErrorMemoryAllocation, None
        self._gpu.require(size > 0, "an empty allocation has no address")
        return OK, self._gpu.create("device memory", Memory(size))

    def cudaFree(self, devPtr):
        return self._destroy("device memory", devPtr)

    def cudaMallocHost(self, size):
        return OK, self._gpu.create("pinned memory", Memory(size))

    def cudaFreeHost(self, ptr):
        return self._destroy("pinned memory", ptr)

    def cudaMemcpyAsync(self, dst, src, count, kind, stream):
        kinds = runtime.cudaMemcpyKind
        copy = {kinds.cudaMemcpyHostToDevice: self._gpu.upload, kinds.cudaMemcpyDeviceToHost: self._gpu.download}[kind]
        copy(dst, src, count, stream)
        return (OK,)

    def cudaStreamCreateWithFlags(self, flags):
        return OK, runtime.cudaStream_t(self._gpu.create("stream", Stream()))

    def cudaStreamDestroy(self, stream):
        return self._destroy("stream", stream)

    def cudaStreamSynchronize(self, stream):
        self._gpu.require(self._last_error == OK, "a failed capture's error was never cleared")
        self._gpu.synchronize(stream)
        return (OK,)

    def cudaEventCreate(self):
        return OK, runtime.cudaEvent_t(self._gpu.create("event", Event()))

    def cudaEventDestroy(self, event):
        return self._destroy("event", event)

    def cudaEventRecord(self, event, stream):
        self._gpu.record(event, stream)
        return (OK,)

    def cudaEventElapsedTime(self, start, end):
        return OK, self._gpu.elapsed(start, end)

    def cudaStreamBeginCapture(self, stream, mode):
        self._gpu.require(isinstance(mode, runtime.cudaStreamCaptureMode), "the mode must be one of the enum")
        self._gpu.get("stream", stream).capture = []
        return (OK,)

    def cudaStreamEndCapture(self, stream):
        captured = self._gpu.get("stream", stream)
        work, captured.capture = captured.capture, None
        if "cudaStreamEndCapture" in self._gpu.refused:
            self._last_error = Status.cudaErrorStreamCaptureInvalidated
            return self._last_error, None
        return OK, runtime.cudaGraph_t(self._gpu.create("graph", work))

    def cudaGraphDestroy(self, graph):
        return self._destroy("graph", graph)

    def cudaGraphInstantiate(self, graph, flags):
        return OK, runtime.cudaGraphExec_t(self._gpu.create("executable graph", self._gpu.get("graph", graph)))

    def cudaGraphExecDestroy(self, graphExec):
        return self._destroy("executable graph", graphExec)

    def cudaGraphLaunch(self, graphExec, stream):
        self._gpu.counts["graph launches"] += 1
        for start in self._gpu.get("executable graph", graphExec):
            self._gpu.submit(stream, start)
        return (OK,)
