"""One quick pass over the whole product. CI runs it at the lowest declared version of every dependency."""

import json
from pathlib import Path

import numpy as np
import pytest

import swin_deploy
from swin_deploy.images.decode import read_image
from swin_deploy.support.sqnr import sqnr
from tests.models import eager, hf_swin, noise, small_swin, torchvision_swin
from tests.whole.tiny import Tiny, export

pytestmark = pytest.mark.slow

SMALL = {"size": 32, "window": 4, "embed_dim": 32, "depths": [2, 2], "num_heads": [1, 2]}


@pytest.mark.parametrize("task", ["ForImageClassification", "Backbone"])
@pytest.mark.parametrize("version", [1, 2])
def test_a_transformers_folder_has_transformers_as_its_reference(version, task, tmp_path):
    model = hf_swin(version, task=task, **SMALL)
    model.save_pretrained(tmp_path / "source")
    for source, name in ((tmp_path / "source", "transformers"), (model, "the live")):
        assert swin_deploy.export(source, tmp_path / "bundle").manifest.parity.reference.startswith(name)


@pytest.mark.parametrize("build", [small_swin, torchvision_swin])
def test_the_other_libraries(build, tmp_path):
    model = build()
    x = noise((32, 32), 1)
    assert sqnr(eager(model, x), swin_deploy.load(swin_deploy.export(model, tmp_path, size=32)).run(x)["logits"]) >= 90


def test_an_fp16_bundle_verifies(bundles, photos, cli):
    assert json.loads(cli("verify", bundles("fp16").path, "--data", photos, "--layers", "--json").stdout)["passed"]


def test_every_command(bundles, photos, cli, tmp_path):
    bundle = bundles("int8").path
    assert json.loads(cli("verify", bundle, "--data", photos, "--layers", "--json").stdout)["passed"]
    assert len(json.loads(cli("predict", bundle, photos, "--json").stdout)) == 12
    cli("triton", bundle, "--output", tmp_path / "models")
    cli("report", bundle, "--seconds", 0, "--output", tmp_path / "report.html")
    assert "int8" in cli("inspect", bundle).stdout
    assert "onnxruntime" in cli("doctor").stdout


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_range_of_sizes(precision, tmp_path):
    bundle = swin_deploy.export(hf_swin(**SMALL), tmp_path, size="32:40x50:70", precision=precision)
    assert swin_deploy.verify(bundle).passed


def test_calibration(bundles, photos):
    options = {"backend": "tensorrt", "engine": "none", "calibration_data": photos}
    assert bundles("int8", **options).manifest.calibration.int8_layers == 17


def test_an_adapter_and_a_tiff(tmp_path):
    cases = Path(__file__).parent / "cases"
    runner = swin_deploy.load(swin_deploy.export(cases / "adapter-beside-base", tmp_path, batch=2))
    expected = np.array(json.loads((cases / "logits.json").read_text())["adapter-beside-base"])
    assert sqnr(expected, runner.run(noise((224, 224)))["logits"]) >= 80
    assert read_image(cases / "four-bands.tif", 4).shape == (64, 64, 4)


def test_a_whole_model(tmp_path):
    def finish(self, image, scores):
        return {"scores": scores * (2 if image.shape[2] > 100 else 1), "best": scores.argmax(-1)}

    bundle = export(Tiny(finish), tmp_path, size="20:32:40", batch="1:2:3", precision="int8")
    assert swin_deploy.verify(bundle, model=Tiny(finish)).passed
