"""A check that saw nothing has not passed, and no limit is fitted to the graph that it judges."""

import shutil

import numpy as np
import onnx
import pytest
from PIL import Image

import swin_deploy
from swin_deploy import GateError
from swin_deploy.bundle.store import Bundle, seal
from swin_deploy.images.synthetic import dead_leaves
from swin_deploy.serving.runners import routes
from swin_deploy.serving.runners.checks.tally import Tally
from tests.kernels.cases import needs_kernels
from tests.whole.test_decisions import bright
from tests.whole.tiny import Tiny, export


@pytest.fixture
def bright_photos(tmp_path):
    (tmp_path / "bright").mkdir()
    for index in range(3):
        pixels = dead_leaves(index, (32, 32), 3)
        pixels[: 8 + 4 * index] = 255
        Image.fromarray(pixels).save(tmp_path / f"bright/{index}.png")
    return tmp_path / "bright"


def test_an_output_that_is_always_empty_is_reported_as_not_checked(tmp_path):
    model = Tiny(lambda self, image, scores: {"scores": scores, "boxes": bright(image, scores)})
    report = export(model, tmp_path).manifest.parity
    skipped = [stage for stage in report.stages if stage.status == "not run" and "boxes" in stage.name]
    assert "--check-data" in skipped[0].detail
    assert "boxes" in report.verdict
    assert not any("boxes" in stage.outputs for stage in report.stages if stage.check == "outputs")


@pytest.mark.slow
def test_with_nothing_else_to_check_it_needs_images(bright_photos, tmp_path):
    model = Tiny(lambda self, image, scores: bright(image, scores))
    with pytest.raises(GateError, match=r"nothing could be checked.*--check-data"):
        export(model, tmp_path)
    stages = export(model, tmp_path, check_data=bright_photos).manifest.parity.stages
    assert next(stage.outputs["output"] for stage in stages if stage.check == "outputs") > 80


def test_variation_is_what_a_constant_cannot_raise():
    random = np.random.RandomState(0)
    signal, error = random.standard_normal((2, 50, 100))
    tally = Tally()
    tally.add(list(map(str, range(50))), {"y": 1000 + signal}, {"y": 1000 + signal + 0.1 * error})
    assert (tally.sqnr, tally.variations["y"]) == pytest.approx((80, 20), abs=0.3)


@pytest.mark.slow
def test_logits_that_are_a_constant_plus_noise_fail(tmp_path):
    model = Tiny()
    model.head.bias.data += 2000
    with pytest.raises(GateError, match=r"what varies between images in output(.|\n)*nearly the same for every image"):
        export(model, tmp_path, precision="fp16")
    assert export(model, tmp_path).manifest.parity.passed


def masked(self, image, scores):
    return {"mask": scores[..., 0] * (scores[..., 0] > scores[..., 0].mean((1, 2), keepdim=True))}


def transposed(bundle, folder):
    shutil.copytree(bundle, folder)
    model = onnx.load(folder / "model.onnx")
    (last,) = (node for node in model.graph.node if node.output == ["mask"])
    last.output[0] = "untransposed"
    model.graph.node.append(onnx.helper.make_node("Transpose", ["untransposed"], ["mask"], perm=[0, 2, 1]))
    onnx.save(model, folder / "model.onnx")
    seal(Bundle(folder, bundle.manifest))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_verify_sees_a_transposed_mask_and_honours_the_limit(precision, tmp_path):
    bundle = export(Tiny(masked), tmp_path, precision=precision)
    assert "Not run: INT8 graph, standard" not in swin_deploy.verify(bundle).verdict
    assert swin_deploy.verify(bundle).passed
    assert not swin_deploy.verify(bundle, min_sqnr=190).passed
    if precision == "fp32" or swin_deploy.load(bundle).kernels:
        assert not swin_deploy.verify(transposed(bundle, tmp_path / "faulty")).passed


@pytest.mark.slow
def test_with_other_rounding_a_mismatch_is_not_called_a_pass(tmp_path, monkeypatch):
    bundle = export(Tiny(masked), tmp_path, precision="int8")
    monkeypatch.setattr("onnxruntime.__version__", "1.99")
    stages = swin_deploy.verify(transposed(bundle, tmp_path / "faulty")).stages
    assert {stage.status for stage in stages if stage.check == "samples"} == {"not run"}
    assert "smoke check" in next(stage.name for stage in stages if stage.check == "unordered")


@pytest.mark.slow
@needs_kernels
def test_later_kernels_are_not_held_to_the_ties_of_earlier_ones(tmp_path, monkeypatch):
    bundle = export(Tiny(masked), tmp_path, precision="int8")
    monkeypatch.setattr(routes, "ROUNDING_REVISION", routes.ROUNDING_REVISION + 1)
    stages = swin_deploy.verify(transposed(bundle, tmp_path / "faulty")).stages
    statuses = {stage.path: stage.status for stage in stages if stage.check == "samples"}
    assert statuses == {"graph": "failed", "kernels": "not run"}


def test_the_samples_limit_has_a_floor(bundles, photos):
    manifest = bundles("int8", min_sqnr=30, check_data=photos).manifest
    assert 15 - 4 <= manifest.sample_min_sqnr <= 30
