"""What must hold on any GPU. Each test runs on the simulated one, and with `pytest -m gpu` on a real one."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import torch
from torchvision.ops import nms

import swin_deploy
from swin_deploy.serving.gpu.device import open_device
from swin_deploy.serving.gpu.flavours import installed_flavours
from swin_deploy.serving.triton import write_repository
from swin_deploy.support.sqnr import sqnr
from tests.models import eager, noise, small_swin
from tests.trained import models
from tests.trained.shapes import scene
from tests.whole.tiny import Tiny, export

RANGE = "32:40x50:70"
# Repeats of a batch size replay a CUDA graph, each time on other rows.
ROWS = [
    slice(start, start + count) for start, count in ((0, 1), (1, 1), (2, 1), (0, 8), (0, 2), (2, 2), (4, 2), (7, 1))
]


def test_memory_events_and_graphs(binding):
    device = open_device()
    with device.current():
        buffer = device.allocate((4, 1000), "float32")
        start, end = device.event(), device.event()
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
def test_the_engine_is_gated_and_follows_changing_batches(precision, limit, gpu, binding, engines, photos):
    if gpu and precision != "fp16":
        pytest.skip("the simulated GPU takes the same calls at every precision")
    bundle = engines(precision=precision, **{"calibration_data": photos} if precision == "int8" else {})
    assert [stage.status for stage in bundle.manifest.parity.stages if stage.path == "engine"] == ["passed"]
    x = noise((32, 32), 8)
    expected = eager(small_swin(), x)
    with swin_deploy.load(bundle) as runner, ThreadPoolExecutor(3) as threads:
        for rows in ROWS:
            assert sqnr(expected[rows], runner.run(x[rows])["logits"]) >= limit
        for rows, outputs in zip(ROWS, threads.map(runner.run, (x[rows] for rows in ROWS)), strict=True):
            assert sqnr(expected[rows], outputs["logits"]) >= limit


@pytest.mark.slow
def test_an_engine_follows_changing_sizes(binding, engines):
    bundle = engines(size=RANGE, outputs="features")
    graph = swin_deploy.load(bundle, provider="cpu")
    with swin_deploy.load(bundle) as runner:
        for index, size in enumerate([(70, 70), (33, 61), (33, 61), (33, 61), (61, 33), (32, 32)]):
            x = noise(size, 1 + index // 5) + index
            assert sqnr(graph.run(x)["stage2"], runner.run(x)["stage2"]) >= 40


class Counting(Tiny):
    """It takes a size and a float64, and returns a float64 and a size."""

    def forward(self, image, count, gain):
        scores = super().forward(image) * self.head.bias[:count].sum()
        return {"scores": scores.double() * gain, "following": count + 1}


def test_types_come_from_the_engine_and_sizes_stay_on_the_host(gpu, tmp_path):
    inputs = {"count": np.array(3), "gain": np.array(2.0)}
    bundle = export(Counting(), tmp_path, backend="tensorrt", example_inputs=inputs)
    assert "passed" in {stage.status for stage in bundle.manifest.parity.stages if stage.path == "engine"}
    with swin_deploy.load(bundle) as runner:
        for gain in (2.0, -0.5, 7.0):
            x = gain * noise((32, 32), 1)
            with torch.no_grad():
                expected = Counting()(torch.from_numpy(x), torch.tensor(3), gain)["scores"].numpy()
            outputs = runner.run(x, count=3, gain=gain)
            assert (outputs["scores"].dtype, outputs["following"]) == (np.float64, 4)
            assert sqnr(expected, outputs["scores"]) >= 80
        with pytest.raises(swin_deploy.InputError, match="count sets a size, so the engine takes only 3, not 2"):
            runner.run(x, count=2, gain=1.0)


class Searching(Tiny):
    """It takes a prompt of any length, and returns the scores of the boxes that suppress their neighbours."""

    def forward(self, image, prompt):
        scores = self.head(self.features(image)).flatten()
        corners = torch.arange(8.0)[:, None] * prompt.mean() + torch.tensor([0.0, 0, 2, 2])
        return {"found": scores[nms(corners, scores[:8].sigmoid(), 0.5)], "echo": prompt * scores[0]}


def test_inputs_and_results_of_any_length(gpu, tmp_path):
    if "tensorrt" not in installed_flavours():
        pytest.skip("only regular TensorRT has non-maximum suppression")
    options = {"example_inputs": {"prompt": np.full((1, 4), 0.3, np.float32)}, "input_lengths": "prompt=2:9"}
    bundle = export(Searching(), tmp_path, backend="tensorrt", engine="tensorrt", batch="1:1:3", **options)
    x = noise((32, 32), 2)
    with swin_deploy.load(bundle) as runner:
        for length, level in [(4, 0.3), (9, 0), (2, 5), (2, 5), (2, 0.1), (7, 0.1)]:
            prompt = np.full((2, length), level, np.float32)
            outputs = runner.run(x, prompt=prompt)
            for row in range(2):
                with torch.no_grad():
                    expected = Searching()(torch.from_numpy(x[row : row + 1]), torch.from_numpy(prompt[:1]))
                np.testing.assert_allclose(outputs["found"][row], expected["found"], atol=1e-3)
                np.testing.assert_allclose(outputs["echo"][row], expected["echo"][0], rtol=1e-3)


@pytest.mark.slow
def test_only_a_segmenters_small_scores_cross_the_bus(gpu, tmp_path, monkeypatch):
    source = models.source("upernet", tmp_path)
    options = {"task": "segmentation", "backend": "tensorrt", "precision": "fp16", "batch": "1:2:2"}
    bundle = swin_deploy.export(source, tmp_path / "bundle", **options)
    assert (bundle.manifest.format_version, bundle.manifest.engine.small_scores) == (7, (-1, 3, 16, 16))
    config = (write_repository(bundle, tmp_path / "triton") / "config.pbtxt").read_text()
    assert f'"{bundle.manifest.enlargement.scores}" data_type: TYPE_FP16 dims: [3, 16, 16]' in config

    images = [scene(seed, (90, 70)).image for seed in range(3)]
    wanted = swin_deploy.load(bundle, provider="cpu").results(images)
    with swin_deploy.load(bundle) as runner:
        values = []
        download = runner._device.download
        monkeypatch.setattr(runner._device, "download", lambda *what: (values.append(what[1]), download(*what)))
        for image, mask in zip(images, wanted, strict=True):
            assert (runner.results(image)[0].classes == mask.classes).mean() > 0.995
        assert {name: y.shape for name, y in runner.predict(images[0]).items()} == {"logits": (1, 3, 64, 64)}
    assert values == [3 * 16 * 16] * 3 + [3 * 64 * 64]


def test_predict_verify_and_bench(gpu, engines, photos, cli, in_child_processes):
    bundle = engines().path
    ours, graph = (json.loads(cli("predict", bundle, photos, "--json", *f).stdout) for f in ([], ["--provider", "cpu"]))
    best = [[row["classes"][0]["logit"] for row in rows] for rows in (ours, graph)]
    assert best[0] == pytest.approx(best[1], abs=0.05)
    with swin_deploy.load(bundle) as runner:
        assert runner.predict([row["image"] for row in ours])["logits"].max(axis=1) == pytest.approx(best[1], abs=0.05)
    stages = json.loads(cli("verify", bundle, "--json").stdout)["stages"]
    assert [stage["status"] for stage in stages if stage["path"] == "engine"] == ["passed"]
    if gpu:
        in_child_processes("swin_deploy.measuring.timing.footprint")
    (result,) = json.loads(cli("bench", bundle, "--seconds", 0, "--no-eager", "--json").stdout)["results"]
    assert 0 < result["gpu_compute_p50"] <= result["gpu_with_copies_p50"]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"precision": "fp16", "size": RANGE}], ids=str)
def test_the_cuda_provider(options, gpu, bundles):
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("onnxruntime-gpu is not installed")
    bundle = bundles(**options)
    assert swin_deploy.verify(bundle, provider="cuda").passed
    x = noise((32, 32))
    with swin_deploy.load(bundle, provider="cuda") as runner:
        assert "CUDA" in runner.path
        assert sqnr(eager(small_swin(), x), runner.run(x)["logits"]) >= 40
