"""Building a plan that the simulated runtime can load.

TensorRT for RTX parses and builds without a GPU, so it does that here too. We only note what it found. Regular TensorRT
does not, so it borrows RTX's parser and compiles nothing.
"""

import pickle
from dataclasses import dataclass

import onnx
import tensorrt_rtx as real


@dataclass(frozen=True)
class Tensor:
    """An input or output as the real parser sees it. `limits` are the profile's least and greatest shape or values."""

    dtype: str
    shape: tuple
    is_input: bool
    holds_sizes: bool
    limits: tuple | None


@dataclass(frozen=True)
class Plan:
    """What a simulated model.plan holds."""

    flavour: str
    graph: bytes
    tensors: dict[str, Tensor]
    layers: list[str]
    detailed: bool

    @property
    def ragged(self):
        """The outputs with a free length that follow an operator whose result's shape depends on values."""
        following = set()
        for node in onnx.load_from_string(self.graph).graph.node:
            if node.op_type in ("NonZero", "NonMaxSuppression") or following.intersection(node.input):
                following.update(node.output)
        return {name for name, tensor in self.tensors.items() if name in following and -1 in tensor.shape}


class Wrapper:
    """A real object, with some members replaced."""

    def __init__(self, wrapped):
        vars(self)["wrapped"] = wrapped

    def __getattr__(self, name):
        return getattr(self.wrapped, name)

    def __setattr__(self, name, value):
        setattr(self.wrapped, name, value)


class TimingCache:
    """It counts the builds that have used it."""

    def __init__(self, content):
        self.content = content

    def serialize(self):
        return self.content + b"timed;"


class RegularConfig(Wrapper):
    """RTX's builder config, with the timing cache that only regular TensorRT uses."""

    def create_timing_cache(self, serialized_timing_cache):
        return TimingCache(serialized_timing_cache)

    def set_timing_cache(self, cache, ignore_mismatch):
        vars(self)["cache"] = cache
        return not cache.content.replace(b"timed;", b"")

    def get_timing_cache(self):
        return self.cache


def builder_classes(gpu, flavour):
    """Builder and OnnxParser for one flavour. Builds take turns, so these share what the latest one was given."""
    latest = {}

    class OnnxParser(Wrapper):
        def __init__(self, network, logger):
            super().__init__(real.OnnxParser(network, logger))

        def parse(self, model):
            latest.update(graph=model, profile=None)
            return self.wrapped.parse(model)

    class Builder(Wrapper):
        def __init__(self, logger):
            if "Builder" in gpu.refused:
                raise TypeError("pybind11::init(): factory function returned nullptr")
            super().__init__(real.Builder(logger))
            latest["logger"] = logger

        def create_builder_config(self):
            config = self.wrapped.create_builder_config()
            return RegularConfig(config) if flavour == "tensorrt" else config

        def create_optimization_profile(self):
            latest["profile"] = self.wrapped.create_optimization_profile()
            return latest["profile"]

        def build_serialized_network(self, network, config):
            if "build_serialized_network" in gpu.refused:
                return latest["logger"].log(real.ILogger.Severity.ERROR, "out of memory")
            if flavour == "tensorrt-rtx" and self.wrapped.build_serialized_network(network, config) is None:
                return None
            inputs = list(map(network.get_input, range(network.num_inputs)))
            outputs = list(map(network.get_output, range(network.num_outputs)))
            tensors = {each.name: describe(each, True, latest["profile"]) for each in inputs}
            tensors |= {each.name: describe(each, False, None) for each in outputs}
            layers = [network.get_layer(index).type.name for index in range(network.num_layers)]
            detailed = config.profiling_verbosity == real.ProfilingVerbosity.DETAILED
            return pickle.dumps(Plan(flavour, latest["graph"], tensors, layers, detailed))

    def describe(tensor, is_input, profile):
        limits = None
        if is_input and (tensor.is_shape_tensor or -1 in tuple(tensor.shape)):
            stated = profile and (profile.get_shape_input if tensor.is_shape_tensor else profile.get_shape)(tensor.name)
            gpu.require(stated, f"the profile has no range for {tensor.name}")
            limits = (tuple(stated[0]), tuple(stated[2]))
        return Tensor(tensor.dtype.name, tuple(tensor.shape), is_input, tensor.is_shape_tensor, limits)

    return {"Builder": Builder, "OnnxParser": OnnxParser}
