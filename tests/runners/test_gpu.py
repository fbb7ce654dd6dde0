"""Everything that needs an NVIDIA GPU."""

import importlib.util
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import swin_deploy
from swin_deploy.gpu.device import find_gpu, open_device
from swin_deploy.values.measures import sqnr
from tests.models import eager, hf_swin, noise, small_swin

pytestmark = pytest.mark.skipif(find_gpu() is None, reason="no NVIDIA GPU")


@pytest.fixture(params=["cuda-bindings", "pycuda"])
def binding(request, monkeypatch):
    if request.param == "pycuda" and not importlib.util.find_spec("pycuda"):
        pytest.skip("pycuda is not installed")
    monkeypatch.setenv("SWIN_DEPLOY_CUDA", request.param)
    return request.param


def test_memory_events_and_graphs(binding):
    device = open_device()
    with device.current():
        buffer, start, end = device.allocate((4, 1000), "float32"), device.event(), device.event()
        buffer.host[:] = 7
        device.record(start)
        device.upload(buffer, 4)
        device.record(end)
        device.synchronize()
        assert device.elapsed(start, end) >= 0
        buffer.host[:] = 0
        with device.graph(lambda: device.download(buffer, 2)) as replay:
            assert (replay is None) == (binding == "pycuda")
            replay() if replay else device.download(buffer, 2)
            device.synchronize()
        assert buffer.host[:, 0].tolist() == [7, 7, 0, 0]
    device.close()


@pytest.mark.parametrize(("precision", "limit"), [("fp32", 80), ("fp16", 40), ("int8", 18)])
def test_the_engine_is_gated_and_follows_changing_batches(precision, limit, binding, bundles, photos):
    bundle = bundles(precision, backend="tensorrt", calibration_data=photos if precision == "int8" else None)
    assert {stage.name: stage.status for stage in bundle.manifest.parity.stages}["TensorRT engine"] == "passed"
    x = noise((32, 32), 8)
    expected = eager(small_swin(), x)
    with swin_deploy.load(bundle) as runner, ThreadPoolExecutor(3) as threads:
        # Repeats of a size replay a CUDA graph, each time on other rows.
        for start, rows in ((0, 1), (1, 1), (2, 1), (3, 1), (0, 8), (0, 2), (2, 2), (4, 2), (7, 1)):
            part = slice(start, start + rows)
            assert sqnr(expected[part], runner.run(x[part])["logits"]) >= limit
        assert sqnr(expected, np.concatenate([y["logits"] for y in threads.map(runner.run, x[:, None])])) >= limit


def test_bench_times_with_and_without_copies(bundles, cli):
    result = json.loads(cli("bench", bundles("fp16", backend="tensorrt").path, "--seconds", 0, "--json").stdout)
    assert 0 < result["results"][0]["gpu_compute_p50"] <= result["results"][0]["gpu_with_copies_p50"]


@pytest.mark.skipif("CUDAExecutionProvider" not in onnxruntime.get_available_providers(), reason="no onnxruntime-gpu")
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_cuda_provider(precision, bundles):
    assert swin_deploy.verify(bundles(precision), provider="cuda").passed


def test_an_engine_follows_changing_sizes(binding, tmp_path):
    model = hf_swin(2, size=32, window=4, embed_dim=32, depths=[2, 2], num_heads=[2, 4])
    bundle = swin_deploy.export(model, tmp_path, size="32:48:70", batch="1:1:2", backend="tensorrt", precision="fp16")
    with swin_deploy.load(bundle) as runner:
        for size, rows in (((70, 70), 2), ((33, 61), 1), ((33, 61), 1), ((33, 61), 1), ((61, 33), 1), ((32, 32), 2)):
            x = noise(size, rows)
            assert sqnr(eager(model, x), runner.run(x)["logits"]) >= 40
