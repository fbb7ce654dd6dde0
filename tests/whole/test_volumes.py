"""Models that take videos and volumes."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.models.video.swin_transformer import ShiftedWindowAttention3d

import swin_deploy
from swin_deploy import InputError
from swin_deploy.support.sqnr import sqnr
from tests.models import eager, randomised

SIZE = (8, 12, 16)


class Segmenter(nn.Module):
    """With `attends` off, a voxel's class depends on its neighbours alone, so tiles must give the very same mask."""

    def __init__(self, attends):
        super().__init__()
        self.stem = nn.Conv3d(1, 16, 3, 1, 1)
        self.attention = ShiftedWindowAttention3d(16, [3, 4, 5], [1, 2, 2], 2) if attends else nn.Identity()
        self.head = nn.Linear(16, 3)
        randomised(self)

    def forward(self, volume):
        return self.head(self.attention(self.stem(volume).permute(0, 2, 3, 4, 1))).permute(0, 4, 1, 2, 3)


def scan(*shape):
    return np.random.RandomState(0).standard_normal(shape).astype("float32")


@pytest.fixture(scope="module")
def bundle(shared_folder):
    def export(folder):
        swin_deploy.export(Segmenter(attends=False), folder / "bundle", size=SIZE, batch="1:2:2", task="segmentation")

    return shared_folder("volumes", export) / "bundle"


@pytest.mark.slow
def test_shifted_and_padded_windows_of_three_axes(tmp_path):
    model = Segmenter(attends=True)
    bundle = swin_deploy.export(model, tmp_path / "bundle", size="8x12x16", batch="1:1:2")
    assert (bundle.manifest.whole.attentions, bundle.manifest.format_version) == (1, 5)
    assert not bundle.manifest.decoding  # Three scores a voxel may be classes or regions.
    x = scan(2, 1, *SIZE)
    for kernels in (False, True):
        np.testing.assert_allclose(
            swin_deploy.load(bundle, kernels=kernels).run(x)["output"], eager(model, x), atol=1e-5
        )


def test_a_large_volume_runs_in_tiles_and_is_saved(bundle, cli, tmp_path):
    volume = scan(13, 30, 21)
    np.save(tmp_path / "scan.npy", volume)
    shown = cli("predict", bundle, tmp_path / "scan.npy", "--overlap", 4, "--save", tmp_path / "masks", "--json")
    (saved,) = json.loads(shown.stdout)[0]["saved"]
    expected = eager(Segmenter(attends=False), volume[None, None]).argmax(1)[0]
    np.testing.assert_array_equal(np.load(saved), expected)


def test_the_regions_of_a_volume_overlap(cli, tmp_path):
    model = Segmenter(attends=False)
    bundle = swin_deploy.export(model, tmp_path / "bundle", size=SIZE, task="regions", labels=["core", "whole", "rim"])
    volume = scan(13, 30, 21)
    np.save(tmp_path / "scan.npy", volume)
    shown = cli("predict", bundle.path, tmp_path / "scan.npy", "--overlap", 4, "--save", tmp_path / "masks", "--json")
    expected = eager(model, volume[None, None])[0] > 0
    np.testing.assert_array_equal(np.load(tmp_path / "masks/scan.npy"), expected)
    shares = {entry["label"]: entry["share"] for entry in json.loads(shown.stdout)[0]["shares"]}
    assert shares == dict(zip(bundle.manifest.labels, expected.mean((1, 2, 3)), strict=True))


@pytest.mark.parametrize(
    "stored", [lambda x: x[None], lambda x: x[..., None], np.asfortranarray, np.float64, lambda x: x.astype(">f4")]
)
def test_a_volume_may_be_stored_in_any_usual_way(stored, bundle, tmp_path):
    volume = scan(*SIZE)
    np.save(tmp_path / "scan.npy", stored(volume))
    outputs = swin_deploy.load(bundle).predict(tmp_path / "scan.npy")
    np.testing.assert_allclose(outputs["output"], eager(Segmenter(attends=False), volume[None, None]), atol=1e-5)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros(SIZE, np.int16), "--full-scale"),
        (np.zeros((3, *SIZE)), "no first or last axis"),
        (np.zeros((4, 4)), "not that of one volume"),
        (np.array([{}]), "Cannot read"),
        (np.full(SIZE, np.nan), "NaN"),
    ],
)
def test_an_unclear_volume_is_refused(array, message, bundle, tmp_path):
    np.save(tmp_path / "scan.npy", array)
    with pytest.raises(InputError, match=message):
        swin_deploy.load(bundle).results(tmp_path / "scan.npy")


@pytest.mark.slow
def test_monai_can_call_the_runner(bundle):
    from monai.inferers import sliding_window_inference

    runner = swin_deploy.load(bundle)
    volume = torch.from_numpy(scan(1, 1, 11, 20, 17))
    ours = sliding_window_inference(volume, SIZE, 2, lambda x: torch.from_numpy(runner.run(x.numpy())["output"]))
    with torch.no_grad():
        torch.testing.assert_close(ours, sliding_window_inference(volume, SIZE, 2, Segmenter(attends=False)))


def test_a_volume_takes_no_range(tmp_path):
    with pytest.raises(InputError, match="one size"):
        swin_deploy.export(Segmenter(attends=False), tmp_path / "bundle", size="8x8x8:8x8x8:9x9x9")


def test_a_bundle_for_bytes_takes_no_floats(tmp_path):
    bundle = swin_deploy.export(
        Segmenter(attends=False), tmp_path / "bundle", size=SIZE, input_type="uint8", task="segmentation"
    )
    with pytest.raises(InputError, match="takes bytes"):
        swin_deploy.load(bundle).results(scan(*SIZE))


def test_triton_decodes_no_volumes(bundle, cli, tmp_path):
    assert "for pictures" in cli("triton", bundle, "--images", "--output", tmp_path / "models", status=2).output


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["onnxruntime", "tensorrt"])
def test_norms_of_a_large_volume_keep_their_digits(backend, tmp_path):
    norms = (nn.InstanceNorm3d(4, affine=True), nn.GroupNorm(2, 4))
    model = randomised(nn.Sequential(nn.Conv3d(1, 4, 1), *norms))
    options = {"backend": backend, "precision": "fp32", "engine": "none"} if backend == "tensorrt" else {}
    bundle = swin_deploy.export(model, tmp_path / "bundle", size=(48, 56, 64), batch="1:1:2", **options)
    x = np.kron(scan(2, 1, 6, 7, 8), np.ones((8, 8, 8), "float32")) + 3
    exact = model.double()(torch.from_numpy(x).double()).detach().numpy()
    assert sqnr(exact, swin_deploy.load(bundle, provider="cpu", kernels=False).run(x)["output"]) > 105
