"""A verdict says what was proven, and synthetic images alone refuse no model that suits the user's."""

import shutil

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from PIL import Image
from torch import nn

import swin_deploy
from swin_deploy import GateError
from swin_deploy.bundle.store import Bundle, open_bundle, seal
from tests.processes import LEAN, MAIN, python
from tests.whole.tiny import Tiny, export

PLAIN_PIXELS = {"mean": 0, "std": 1}


def write_red_photos(folder):
    folder.mkdir(exist_ok=True)
    for index in range(4):
        noise = np.random.RandomState(index).randint(0, 16, (32, 32, 3), np.uint8)
        Image.fromarray(noise + np.uint8([235, 0, 0])).save(folder / f"{index}.png")
    return folder


@pytest.fixture(scope="module")
def red_photos(tmp_path_factory):
    return write_red_photos(tmp_path_factory.mktemp("red"))


def redness(image):
    return image[:, 0].amin() - image[:, 1:].amax()


def red_detector(self, image, scores):
    """It finds boxes only in nearly pure red, which synthetic images lack."""
    means = scores.mean((0, 1, 2))
    boxes = torch.tensor([[2.0, 4, 10, 20], [8, 8, 30, 30], [0, 0, 31.5, 31.5]]) + means
    found = {"boxes": boxes, "scores": 0.7 + means[:3].tanh() / 10, "labels": torch.arange(3)}
    keep = (redness(image) > 0.7).expand(3)
    return {name: value[keep] for name, value in found.items()}


@pytest.fixture(scope="module")
def detector(tmp_path_factory, red_photos):
    folder = tmp_path_factory.mktemp("detector")
    return export(Tiny(red_detector), folder, task="detection", check_data=red_photos, **PLAIN_PIXELS)


def resealed(bundle, folder):
    shutil.copytree(bundle, folder)
    return Bundle(folder, bundle.manifest)


def test_a_detector_with_no_box_on_the_samples_is_checked_before_its_threshold(detector, tmp_path):
    output = python(LEAN + MAIN, "verify", detector.path).stdout
    assert "Parity passed" in output
    assert "not run" not in output.lower()
    faulty = resealed(detector, tmp_path / "faulty")
    model = onnx.load(faulty.path / "model.onnx")
    constants = [node.attribute[0].t for node in model.graph.node if node.op_type == "Constant"]
    (boxes,) = (tensor for tensor in (*model.graph.initializer, *constants) if tensor.dims == [3, 4])
    boxes.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(boxes) + 1, boxes.name))
    onnx.save(model, faulty.path / "model.onnx")
    seal(faulty)
    assert "boxes" in swin_deploy.verify(faulty).failures[0].detail


def test_samples_that_show_nothing_do_not_pass(detector, tmp_path):
    blind = resealed(detector, tmp_path / "blind")
    with np.load(blind.path / "samples.npz") as file:
        kept = {name: file[name] for name in file if not name.startswith("scores/")}
    np.savez(blind.path / "samples.npz", **kept)
    seal(blind)
    report = swin_deploy.verify(blind)
    assert not report.passed
    assert "--data" in report.verdict


def test_images_with_no_box_are_checked_before_the_threshold_too(detector, photos):
    report = swin_deploy.verify(detector, photos, model=Tiny(red_detector))
    assert {stage.status for stage in report.stages} == {"passed"}


def with_features(self, image, scores):
    masks = image[:, :1][redness(image)[None] > 0.7]
    return red_detector(self, image, scores) | {"features": scores, "masks": masks}


def test_a_task_whose_outputs_went_unchecked_is_not_called_passed(tmp_path, cli, monkeypatch):
    bundle = export(Tiny(with_features), tmp_path, task="instances", **PLAIN_PIXELS)
    assert bundle.manifest.parity.unproven == ("masks",)
    assert "Parity passed" not in bundle.manifest.parity.verdict
    cli("verify", bundle.path, "--junit", tmp_path / "parity.xml")
    assert '<skipped message="No check failed, but parity is not proven' in (tmp_path / "parity.xml").read_text()
    monkeypatch.setattr("swin_deploy.measuring.timing.bench.measure_footprint", lambda *_, **__: (0.1, 100.0))
    cli("report", bundle.path, "--seconds", 0, "--output", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "Parity not proven</h1>" in page
    assert "Parity passed" not in page


def test_a_number_may_stand_for_every_images_input(tmp_path, photos):
    class Aged(Tiny):
        def forward(self, image, age):
            return self.head(self.features(image)).permute(0, 3, 1, 2) * age[:, None, None, None]

    options = {"example_inputs": {"age": np.float32([63.5])}, "per_image_inputs": "age"}
    bundle = export(Aged(), tmp_path, task="segmentation", **options)
    with np.load(bundle.path / "samples.npz") as file:
        assert file["input/age"] != 63.5
    runner = swin_deploy.load(bundle)
    with pytest.raises(swin_deploy.InputError, match="needs age"):
        runner.results(photos / "0/0.png")
    number, array = (runner.results(photos / "0/0.png", age=age)[0].classes for age in (-2.0, np.float32([-2])))
    np.testing.assert_array_equal(number, array)


class OnlyForRed(Tiny):
    """Sound on red images. On all others, `offset` drowns its features."""

    def __init__(self, offset):
        super().__init__()
        self.offset = offset
        self.norm = nn.LayerNorm(16)

    def forward(self, image):
        shift = torch.where(image[:, 0].amin((1, 2)) > 0.8, 0.0, self.offset)[:, None, None, None]
        return self.head(self.norm(self.features(image) + shift)).mean((1, 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("offset", "options"),
    [
        (torch.nan, {"precision": "int8"}),
        (1e6, {"size": "24:32:40", "batch": "1:1:2"}),
        (1e4, {"precision": "fp16"}),
    ],
)
def test_synthetic_images_alone_refuse_no_model(offset, options, red_photos, tmp_path):
    with pytest.raises(GateError):
        export(OnlyForRed(offset), tmp_path, **options, **PLAIN_PIXELS)
    bundle = export(OnlyForRed(offset), tmp_path, check_data=red_photos, **options, **PLAIN_PIXELS)
    assert swin_deploy.verify(bundle, red_photos, model=OnlyForRed(offset)).verdict.startswith("Parity passed")
    assert swin_deploy.verify(bundle).passed is not bool(np.isnan(offset))
    assert open_bundle(bundle).manifest.format_version == (6 if bundle.manifest.samples_from_graph else 5)


@pytest.mark.slow
def test_with_tile_every_tile_is_judged(trained_bundles, tmp_path):
    Image.fromarray(np.random.RandomState(0).randint(0, 256, (70, 150, 3), np.uint8)).save(tmp_path / "a.png")
    report = swin_deploy.verify(trained_bundles("upernet"), tmp_path, tile=True)
    assert "tiles of 1 images" in report.data
    judged = [stage for stage in report.stages if stage.check in ("outputs", "task")]
    assert judged
    assert all("a.png, tile at" in image.name for stage in judged for image in stage.worst_images)


def test_a_wrong_trace_is_refused_although_only_synthetic_images_show_it(red_photos, tmp_path):
    def differs_when_traced(self, image, scores):
        offset = 5.0 if torch.jit.is_tracing() else 0.0
        return scores.mean((1, 2)) + offset * (0.5 - image[:, 0].amin((1, 2))).relu()[:, None]

    with pytest.raises(GateError):
        export(Tiny(differs_when_traced), tmp_path, check_data=red_photos, **PLAIN_PIXELS)


@pytest.mark.slow
def test_true_regions_are_scored_plane_by_plane(tmp_path):
    model = Tiny(lambda self, image, scores: 40 * (image - 0.5) + 1e-3 * scores.mean())
    bundle = export(model, tmp_path, task="regions", output_scale="logits", **PLAIN_PIXELS)
    planes = np.random.RandomState(0).rand(3, 32, 32) > 0.5
    for name in ("images", "right", "wrong"):
        (tmp_path / name).mkdir()
    Image.fromarray(np.uint8(255) * planes.transpose(1, 2, 0)).save(tmp_path / "images/caf\u00e9.png")
    np.save(tmp_path / "right/cafe\u0301.npy", planes)
    np.save(tmp_path / "wrong/caf\u00e9.npy", np.roll(planes, 1, axis=0))
    right, wrong = (
        swin_deploy.verify(bundle, tmp_path / "images", model=model, truth=tmp_path / name)
        for name in ("right", "wrong")
    )
    assert next(stage.measures["miou"] for stage in right.stages if stage.check == "truth") == 100
    assert "near chance" in wrong.verdict


def test_junit_never_replaces_a_file_of_another_kind(bundles, cli, tmp_path):
    (tmp_path / "coco.json").write_text("{}")
    assert "another kind" in cli("verify", bundles().path, "--junit", tmp_path / "coco.json", status=2).stderr
    assert (tmp_path / "coco.json").read_text() == "{}"
