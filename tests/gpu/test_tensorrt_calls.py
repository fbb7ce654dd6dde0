"""How we use the two flavours of TensorRT, and what we say when a call fails. These need the simulated GPU."""

import os
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest

import swin_deploy
from swin_deploy.bundle.signature import Port
from swin_deploy.bundle.store import TOKENIZER, open_bundle, read_tokenizer, seal
from swin_deploy.exporters.tensorrt import Target, build_engine
from swin_deploy.making.options import EngineOptions
from swin_deploy.serving.gpu.device import open_device
from swin_deploy.serving.runners import open_unchecked
from swin_deploy.serving.runners.routes import choose_route
from swin_deploy.serving.runners.tensorrt import TensorRTRunner
from swin_deploy.serving.triton_config import model_config
from swin_deploy.support.user_cache import cache_file
from tests.models import noise
from tests.whole.tiny import Tiny, export

X = noise((32, 32), 1)


@pytest.fixture
def unbuilt(bundles, tmp_path):
    return shutil.copytree(bundles("fp16", backend="tensorrt", engine="none"), tmp_path / "bundle")


@pytest.mark.slow
@pytest.mark.parametrize("flavour", ["tensorrt", "tensorrt-rtx"])
@pytest.mark.parametrize(("wanted", "capture_fails"), [(True, False), (True, True), (False, False)])
def test_cuda_graphs_are_used_where_they_can_be(flavour, wanted, capture_fails, simulated, engines):
    bundle = engines(flavour)
    simulated.counts.clear()
    simulated.refused = {"cudaStreamEndCapture"} if capture_fails else set()
    with TensorRTRunner(bundle, cuda_graphs=wanted) as runner:
        first, *later = (runner.run(X)["logits"] for _ in range(3))
        np.testing.assert_array_equal(later, [first, first])
        assert runner.replays_graph == (wanted and not capture_fails)
        assert simulated.counts["graph launches"] == (2 if runner.replays_graph and flavour == "tensorrt" else 0)


def test_rtx_keeps_its_compiled_kernels_for_the_next_load(simulated, engines):
    bundle = engines("tensorrt-rtx")

    def compilations():
        simulated.counts.clear()
        with open_unchecked(bundle) as runner:
            runner.run(noise((32, 32), 7))
        return simulated.counts["compilations"]

    assert [compilations(), compilations()] == [1, 0]
    (file,) = cache_file("rtx-kernels", "").parent.iterdir()
    file.write_text("damaged")
    assert [compilations(), compilations()] == [1, 0]


class Prompted(Tiny):
    def forward(self, image, prompt):
        return super().forward(image) * prompt.mean(1, keepdim=True)


@pytest.mark.parametrize(("lengths", "strategy"), [(None, "EAGER"), ("prompt=2:9", "LAZY")])
def test_rtx_waits_for_its_kernels_only_where_shapes_are_few(lengths, strategy, simulated, tmp_path):
    options = {"example_inputs": {"prompt": np.ones((1, 4), np.float32)}, "input_lengths": lengths}
    bundle = export(Prompted(), tmp_path, backend="tensorrt", engine="tensorrt-rtx", **options)
    with TensorRTRunner(bundle) as runner:
        assert runner._context._config.dynamic_shapes_kernel_specialization_strategy.name == strategy


def test_a_build_keeps_the_tokenizer(simulated, unbuilt):
    (unbuilt / TOKENIZER).write_text("{}")
    seal(open_bundle(unbuilt))
    swin_deploy.build(unbuilt)
    assert read_tokenizer(open_bundle(unbuilt)) == "{}"


def test_regular_tensorrt_lists_its_layers_and_keeps_its_timings(simulated, unbuilt, tmp_path):
    cache = tmp_path / "timings"
    for _ in range(2):
        engine = swin_deploy.build(unbuilt, timing_cache=cache).manifest.engine
    assert (engine.flavour, engine.fused_attentions) == ("tensorrt", 4)
    assert cache.read_text() == "timed;timed;"
    cache.write_text("something else")
    with pytest.raises(swin_deploy.InputError, match="not a timing cache"):
        swin_deploy.build(unbuilt, timing_cache=cache)
    with pytest.raises(swin_deploy.InputError, match="Cannot read the timing cache"):
        swin_deploy.build(unbuilt, timing_cache=tmp_path)


@pytest.mark.parametrize(
    ("call", "message"),
    [("Builder", "TensorRT did not start"), ("deserialize_cuda_engine", "does not load on the Simulated GPU")],
)
def test_a_build_that_fails_names_the_cause(call, message, simulated, unbuilt):
    simulated.refused = {call}
    with pytest.raises(swin_deploy.UnavailableError, match=message):
        swin_deploy.build(unbuilt)


def test_a_range_whose_layers_cannot_be_listed_is_not_called_fused(simulated, engines, caplog):
    bundle = engines(size="32:40x50:70", outputs="features")
    assert bundle.manifest.engine.fused_attentions == 4
    simulated.refused = {"deserialize_cuda_engine"}
    target = Target("tensorrt", "8.0")
    _, engine = build_engine(bundle.path / "model.onnx", bundle.manifest.signature, target, EngineOptions())
    assert engine.fused_attentions is None
    assert "did not list its layers" in caplog.text


def test_what_stops_a_build_with_rtx(simulated, bundles, tmp_path, caplog, monkeypatch):
    bundle = bundles("fp16", backend="tensorrt", engine="none")
    (tmp_path / "junk.onnx").write_bytes(b"not a graph")
    arguments = (bundle.manifest.signature, Target("tensorrt-rtx", "8.0"), EngineOptions(timing_cache=tmp_path / "t"))
    with pytest.raises(swin_deploy.UnavailableError, match="could not parse the graph"):
        build_engine(tmp_path / "junk.onnx", *arguments)
    simulated.refused = {"build_serialized_network"}
    with pytest.raises(swin_deploy.UnavailableError, match=r"out of memory\. Check --workspace-mib"):
        build_engine(bundle.path / "model.onnx", *arguments)
    assert "--timing-cache is not used" in caplog.text
    monkeypatch.setattr("swin_deploy.exporters.tensorrt.installed_flavours", list)
    with pytest.raises(swin_deploy.UnavailableError, match="No TensorRT is installed"):
        swin_deploy.build(bundle)


def test_regular_tensorrt_builds_and_runs_only_for_the_gpu_at_hand(simulated, engines, unbuilt, monkeypatch):
    bundle = engines()
    simulated.capability = (9, 0)
    with pytest.raises(swin_deploy.UnavailableError, match=r"the Simulated GPU has 9\.0\. Run `swin-deploy build`"):
        swin_deploy.load(bundle)
    with pytest.raises(swin_deploy.UnavailableError, match=r"target capability 8\.0, and here the GPU is Simulated"):
        swin_deploy.build(unbuilt, engine="tensorrt", compute_capability="8.0")
    monkeypatch.setattr(sys.modules["tensorrt"], "__version__", "10.8.0")
    with pytest.raises(swin_deploy.UnavailableError, match="too old"):
        swin_deploy.build(unbuilt)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("cudaMalloc", "out of memory. Check the GPU's free memory"),
        ("create_execution_context", "could not create an execution context: .*planted"),
    ],
)
@pytest.mark.parametrize("library", ["cuda-bindings", "pycuda"])
def test_a_load_that_fails_frees_the_gpu_and_names_the_cause(library, call, message, simulated, engines, monkeypatch):
    bundle = engines()
    monkeypatch.setenv("SWIN_DEPLOY_CUDA", library)
    simulated.refused = {call}
    with pytest.raises(swin_deploy.UnavailableError, match=message):
        swin_deploy.load(bundle)
    assert {"device memory", "execution context"}.isdisjoint(kind for kind, _ in simulated.live.values())


@pytest.mark.parametrize("call", ["set_input_shape", "execute_async_v3"])
def test_a_runner_goes_on_after_a_failed_run(call, simulated, engines):
    with open_unchecked(engines()) as runner:
        expected = runner.run(X)["logits"]
        simulated.refused = {call}
        with pytest.raises(swin_deploy.UnavailableError, match=f"{call}: a planted failure"):
            runner.run(noise((32, 32), 3) + 1)
        simulated.refused = set()
        np.testing.assert_array_equal(runner.run(X)["logits"], expected)


def test_a_closed_runner_and_a_forked_one_refuse_to_run(simulated, engines, monkeypatch):
    runner = open_unchecked(engines())
    with monkeypatch.context() as forked:
        forked.setattr(os, "getpid", lambda: 0)
        with pytest.raises(swin_deploy.UnavailableError, match="does not survive a fork"):
            runner.run(X)
        runner.close()
        _, release, arguments, _ = runner._release.peek()
        release(*arguments)  # As the child's exit would.
    assert runner.run(X)["logits"].shape == (1, 10)
    runner.close()
    with pytest.raises(swin_deploy.InputError, match="closed"):
        runner.run(X)


@pytest.mark.parametrize("library", ["cuda-bindings", "pycuda"])
def test_without_a_gpu_each_library_says_so(library, simulated, monkeypatch):
    monkeypatch.setenv("SWIN_DEPLOY_CUDA", library)
    simulated.present = False
    with pytest.raises(
        swin_deploy.UnavailableError, match=r"No usable NVIDIA GPU was found \(.*no CUDA-capable[^.]*\)"
    ):
        open_device()


def test_wrong_choices_of_provider_and_library(simulated, bundles, monkeypatch):
    with pytest.raises(swin_deploy.InputError, match="--backend tensorrt"):
        swin_deploy.load(bundles(), provider="tensorrt")
    with pytest.raises(swin_deploy.InputError, match="INT8 graph is for CPUs"):
        swin_deploy.load(bundles("int8"), provider="cuda")
    simulated.refused = {"CUDA provider"}
    for simulated.present in (True, False):
        with pytest.raises(swin_deploy.UnavailableError, match="onnxruntime-gpu"):
            swin_deploy.load(bundles(), provider="cuda")
    monkeypatch.setenv("SWIN_DEPLOY_CUDA", "opencl")
    with pytest.raises(swin_deploy.InputError, match="cuda-bindings or pycuda"):
        open_device()


def test_triton_is_told_that_an_engines_float64_is_float32(bundles):
    manifest = bundles("fp16", backend="tensorrt", engine="none").manifest
    manifest = replace(manifest, signature=replace(manifest.signature, inputs={"gain": Port("float64", (1,))}))
    engine, cuda = (choose_route(manifest.recipe, provider) for provider in ("tensorrt", "cuda"))
    assert '"gain" data_type: TYPE_FP32' in model_config(manifest, "swin", engine, None, 0, None)
    assert '"gain" data_type: TYPE_FP64' in model_config(manifest, "swin", cuda, None, 0, None)
