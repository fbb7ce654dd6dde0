"""TensorRT's runtime, engine and execution context, for both flavours."""

import math
import pickle
import weakref
from functools import partial

import numpy as np
import onnxruntime
import tensorrt_rtx as real

from tests.gpu.simulated.builder import builder_classes
from tests.gpu.simulated.provider import CPU, RealSession
from tests.gpu.simulated.pycuda import module_of

REGULAR_VERSION = "10.12.0.36"
_ONNX_TYPES = {"tensor(float)": "float32", "tensor(double)": "float64"}


def tensorrt_modules(gpu):
    """Both keep the real module's name, as the one real library beneath them has one logger."""
    modules = {}
    for flavour, version in (("tensorrt", REGULAR_VERSION), ("tensorrt-rtx", real.__version__)):
        members = builder_classes(gpu, flavour) | {"Runtime": partial(Runtime, gpu, flavour), "__version__": version}
        modules[flavour.replace("-", "_")] = module_of(real.__name__, vars(real) | members)
    return modules


class Runtime:
    def __init__(self, gpu, flavour, logger):
        self._gpu = gpu
        self._flavour = flavour
        self._logger = logger

    def _refuses(self, call, reason=None):
        """TensorRT reports a failure by logging it, and returning None or False."""
        if call in self._gpu.refused:
            reason = "a planted failure"
        if reason:
            self._logger.log(real.ILogger.Severity.ERROR, f"{call}: {reason}")
        return bool(reason)

    def deserialize_cuda_engine(self, serialized_engine):
        plan = pickle.loads(serialized_engine)
        self._gpu.require(plan.flavour == self._flavour, "the plan is of the other flavour")
        return None if self._refuses("deserialize_cuda_engine") else ICudaEngine(self, plan)


class ICudaEngine:
    def __init__(self, runtime, plan):
        self._runtime = runtime
        self._plan = plan

    def get_tensor_dtype(self, name):
        return real.DataType.__members__[self._plan.tensors[name].dtype]

    def get_tensor_location(self, name):
        return real.TensorLocation.HOST if self._plan.tensors[name].holds_sizes else real.TensorLocation.DEVICE

    def create_engine_inspector(self):
        return EngineInspector(self._plan)

    def create_runtime_config(self):
        self._runtime._gpu.require(self._plan.flavour == "tensorrt-rtx", "regular TensorRT has no such runtime config")
        return IRuntimeConfig()

    def create_execution_context(self, runtime_config=None):
        return None if self._runtime._refuses("create_execution_context") else IExecutionContext(self, runtime_config)


class EngineInspector:
    def __init__(self, plan):
        self._plan = plan

    def get_engine_information(self, format):
        """A line for each parsed layer, in the form that RTX logs. Each softmax stands for a fused attention."""
        assert format == real.LayerInformationFormat.ONELINE
        names = ["_gemm_mha_v2" if kind == "SOFTMAX" else kind for kind in self._plan.layers]
        line = "Name: {}, LayerType: kgen, Inputs: [], Outputs: []" if self._plan.detailed else "{}"
        return "\n".join(["Layers:", *map(line.format, names)])


class IRuntimeConfig:
    def __init__(self):
        self.cuda_graph_strategy = real.CudaGraphStrategy.DISABLED
        self.dynamic_shapes_kernel_specialization_strategy = real.DynamicShapesKernelSpecializationStrategy.LAZY
        self._cache = IRuntimeCache

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        self._cache = weakref.ref(cache)  # The caller must keep it alive.
        return True


class IRuntimeCache:
    """The shapes that kernels have been compiled for, one to a line."""

    def __init__(self):
        self._shapes = set()

    def serialize(self):
        return "\n".join(["kernels", *sorted(self._shapes)]).encode()

    def deserialize(self, blob):
        header, *shapes = blob.decode().split("\n")
        if header == "kernels":
            self._shapes.update(shapes)
        return header == "kernels"


class IExecutionContext:
    def __init__(self, engine, config):
        self._engine = engine
        self._refuses = engine._runtime._refuses
        self._gpu = engine._runtime._gpu
        self._tensors = engine._plan.tensors
        self._inputs = {name: tensor for name, tensor in self._tensors.items() if tensor.is_input}
        self._config = config
        self._shapes = {}
        self._addresses = {}
        self._last_launched = None
        self._probed = {}
        self._ragged = engine._plan.ragged
        self._allocators = {}
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session = RealSession(engine._plan.graph, options, [CPU])
        verbosities = real.ProfilingVerbosity
        self.nvtx_verbosity = verbosities.DETAILED if engine._plan.detailed else verbosities.LAYER_NAMES_ONLY
        self._handle = self._gpu.create("execution context", None)
        weakref.finalize(self, self._gpu.destroy, "execution context", self._handle)

    def set_input_shape(self, name, shape):
        tensor = self._inputs[name]
        least, most = (tensor.shape,) * 2 if tensor.holds_sizes or not tensor.limits else tensor.limits
        if self._refuses("set_input_shape", None if _within(shape, least, most) else "outside the profile"):
            return False
        self._shapes[name] = tuple(shape)
        return True

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return name in self._tensors

    def get_tensor_shape(self, name):
        return real.Dims(self._tensors[name].shape if name in self._ragged else self._probe()[name].shape)

    def set_output_allocator(self, name, output_allocator):
        self._gpu.require(isinstance(output_allocator, real.IOutputAllocator), "the allocator is of another class")
        self._allocators[name] = weakref.ref(output_allocator)  # The caller must keep it alive.
        return not self._refuses("set_output_allocator")

    def is_stream_capturable(self, stream):
        return "cudaStreamEndCapture" not in self._gpu.refused

    def execute_async_v3(self, stream_handle):
        gpu = self._gpu
        if self._refuses("execute_async_v3", "a tensor has no address" if self._unbound() else None):
            return False
        gpu.require(self.nvtx_verbosity != real.ProfilingVerbosity.DETAILED, "detailed profiling slows this launch")
        if self._ragged:
            self._allocate_ragged(stream_handle)
        state = self._state()
        if gpu.get("stream", stream_handle).capture is None:
            self._last_launched = state
        gpu.require(self._last_launched == state, "a shape was captured before it had run once")
        if self._config:
            cache = self._config._cache()
            gpu.require(cache, "the runtime cache was freed")
            gpu.counts["compilations"] += str(self._shapes) not in cache._shapes
            cache._shapes.add(str(self._shapes))
        for name, value in self._probe().items():
            if self._tensors[name].holds_sizes:  # These are written at once, and not by a CUDA graph.
                self._memory(name, value.shape).bytes[: value.nbytes] = value.ravel().view(np.uint8)
        context = weakref.ref(self)

        def unchanged():
            gpu.require(context(), "the execution context was freed before its work")
            gpu.require(context()._state() == state, "a launch or a CUDA graph ran with other addresses or shapes")
            return context()

        def start():
            unchanged()
            return lambda: unchanged()._compute()

        gpu.submit(stream_handle, start)
        return True

    def _allocate_ragged(self, stream):
        """The launch waits for the stream, as it needs the lengths. It asks for more memory than it fills."""
        self._gpu.synchronize(stream)
        outputs = self._run({name: self._read(name) for name in self._inputs})
        for name in self._ragged:
            allocator = self._allocators[name]()
            self._gpu.require(allocator, "the output allocator was freed")
            size = 2 * outputs[name].nbytes
            current = self._addresses.get(name, 0)
            self._addresses[name] = allocator.reallocate_output_async(name, current, size, 256, stream)
            self._gpu.memory("device memory", self._addresses[name], size)
            allocator.notify_shape(name, real.Dims(outputs[name].shape))

    def _unbound(self):
        return self._tensors.keys() - self._addresses.keys() - self._allocators.keys()

    def _state(self):
        return dict(self._shapes), dict(self._addresses)

    def _dtype(self, name):
        return np.dtype(real.nptype(self._engine.get_tensor_dtype(name)))

    def _memory(self, name, shape):
        kind = "pinned memory" if self._tensors[name].holds_sizes else "device memory"
        return self._gpu.memory(kind, self._addresses.get(name, 0), math.prod(shape) * self._dtype(name).itemsize)

    def _read(self, name):
        shape = self._shapes[name]
        size = math.prod(shape) * self._dtype(name).itemsize
        memory = self._memory(name, shape)
        value = memory.bytes[:size].view(self._dtype(name))
        if self._inputs[name].holds_sizes:
            self._gpu.require(_within(value, *self._inputs[name].limits), f"{name} is outside the profile")
        else:
            fault = f"{name} needs {size} bytes and got {memory.filled}: a wrong type or shape"
            self._gpu.require(memory.filled == size, fault)
        return value.reshape(shape)

    def _run(self, feeds):
        """The outputs in the engine's types, which may be narrower than the graph's."""
        types = {each.name: _ONNX_TYPES.get(each.type) for each in self._session.get_inputs()}
        outputs = self._session.run(None, {name: np.asarray(array, types[name]) for name, array in feeds.items()})
        names = [each.name for each in self._session.get_outputs()]
        return {name: output.astype(self._dtype(name)) for name, output in zip(names, outputs, strict=True)}

    def _probe(self):
        """The outputs for blank inputs, which tell the shapes."""
        self._gpu.require(self._shapes.keys() == self._inputs.keys(), "an input has no shape")
        if (key := str(self._shapes)) not in self._probed:
            feeds = {name: np.zeros(shape, self._dtype(name)) for name, shape in self._shapes.items()}
            feeds |= {name: self._read(name) for name, tensor in self._inputs.items() if tensor.holds_sizes}
            self._probed[key] = self._run(feeds)
        return self._probed[key]

    def _compute(self):
        self._gpu.counts["engine runs"] += 1
        for name, output in self._run({name: self._read(name) for name in self._inputs}).items():
            if not self._tensors[name].holds_sizes:
                memory = self._memory(name, output.shape)
                memory.bytes[: output.nbytes] = self._gpu.distort(output).ravel().view(np.uint8)
                memory.filled = output.nbytes
                memory.by_engine = True


def _within(values, least, most):
    return len(values) == len(least) and all(a <= b <= c for a, b, c in zip(least, values, most, strict=True))
