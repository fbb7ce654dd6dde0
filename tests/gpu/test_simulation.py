"""The simulated GPU has the real libraries' calls, and notices each fault that is planted in our code."""

import inspect
import re

import numpy as np
import pytest
from cuda.bindings import runtime

import swin_deploy
from swin_deploy.serving.gpu.context import Context
from swin_deploy.serving.gpu.device import BindingsDevice, Buffer, PycudaDevice
from swin_deploy.serving.runners import open_unchecked
from swin_deploy.serving.runners.tensorrt import TensorRTRunner
from tests.gpu.simulated.bindings import Bindings
from tests.gpu.simulated.machine import Fault
from tests.models import noise

real = pytest.importorskip("tensorrt_rtx")


@pytest.mark.parametrize("name", Bindings.functions())
def test_each_cuda_function_has_the_real_parameters(name):
    _, *ours = inspect.signature(getattr(Bindings, name)).parameters
    assert ours == list(inspect.signature(getattr(runtime, name)).parameters)


def test_each_tensorrt_member_has_the_real_name_and_parameters():
    from tests.gpu.simulated import tensorrt

    checked = []
    for kind in ("Runtime", "ICudaEngine", "EngineInspector", "IRuntimeConfig", "IRuntimeCache", "IExecutionContext"):
        for name, method in vars(getattr(tensorrt, kind)).items():
            if not name.startswith("_"):
                # pybind11 states the signature of each overload in the docstring.
                overloads = re.findall(rf"{name}\((.*)\) ->", getattr(getattr(real, kind), name).__doc__)
                theirs = [re.findall(r"(?:^|, )(\w+): ", overload) for overload in overloads]
                assert list(inspect.signature(method).parameters) in theirs, f"{kind}.{name}"
                checked.append(name)
    assert "execute_async_v3" in checked
    assert isinstance(real.IExecutionContext.nvtx_verbosity, property)
    assert isinstance(real.IRuntimeConfig.cuda_graph_strategy, property)
    assert isinstance(real.IRuntimeConfig.dynamic_shapes_kernel_specialization_strategy, property)


def freed_buffer(patch, runner):
    runner._device._cuda.cudaFree(runner._buffers["logits"].address)


def short_buffer(patch, runner):
    runner._context.bind("logits", runner._device.allocate((3,), "float32").address)


def wrong_input_type(patch, runner):
    buffer = runner._buffers["pixel_values"]
    runner._buffers["pixel_values"] = Buffer(buffer.host.view("float16"), buffer.address)


def wrong_output_type(patch, runner):
    buffer = runner._buffers["logits"]
    runner._buffers["logits"] = Buffer(buffer.host.view("float64"), buffer.address)
    patch.setattr(TensorRTRunner, "_reserve", lambda *arguments: None)


def no_synchronise(patch, runner):
    patch.setattr(BindingsDevice, "synchronize", lambda self: None)


def graph_with_old_addresses(patch, runner):
    for _ in range(2):
        runner.run(noise((32, 32)))
    runner._context.bind("logits", runner._device.allocate((80,), "float32").address)


def capture_before_any_run(patch, runner):
    runner._set_shapes({"pixel_values": (2, 3, 32, 32)})
    runner._repeats = 1


def detailed_profiling(patch, runner):
    runner._context._context.nvtx_verbosity = real.ProfilingVerbosity.DETAILED


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (freed_buffer, "device memory was freed"),
        (short_buffer, "too short"),
        (wrong_input_type, "pixel_values needs .* a wrong type"),
        (wrong_output_type, "bytes were read .* a wrong type"),
        (no_synchronise, "read before a synchronise"),
        (graph_with_old_addresses, "other addresses"),
        (capture_before_any_run, "captured before it had run"),
        (detailed_profiling, "detailed profiling"),
    ],
)
def test_a_planted_fault_is_found(plant, message, engines, monkeypatch):
    from tests.gpu.simulated import install

    install(monkeypatch)  # Not the fixture, which would also fail the test for the fault.
    bundle = engines()
    monkeypatch.setattr("swin_deploy.serving.runners.gpu._release", lambda *arguments: None)
    runner = open_unchecked(bundle)
    plant(monkeypatch, runner)
    with pytest.raises(Fault, match=message):
        runner.timed(noise((32, 32)))


def test_outputs_that_are_read_before_a_synchronise_are_poison(simulated, engines, monkeypatch):
    with open_unchecked(engines()) as runner, monkeypatch.context() as patch:
        no_synchronise(patch, runner)
        logits = runner.run(noise((32, 32)))["logits"]
        patch.undo()
        runner._device.synchronize()
    assert np.isnan(logits).all()


def test_a_shape_outside_the_profile_is_refused(simulated, engines):
    with open_unchecked(engines()) as runner, pytest.raises(swin_deploy.UnavailableError, match="outside the profile"):
        runner._context.set_shape("pixel_values", (9, 3, 32, 32))


def test_pycuda_needs_its_context(simulated):
    device = PycudaDevice()
    with pytest.raises(Fault, match="no context is current"):
        device.synchronize()
    simulated.faults.clear()


def test_a_runner_that_frees_nothing_is_seen(simulated, engines, monkeypatch):
    bundle = engines()
    monkeypatch.setattr(Context, "close", lambda self: None)
    with open_unchecked(bundle) as runner:
        runner.run(noise((32, 32)))
    assert [kind for kind, _ in simulated.live.values()] == ["execution context"]
