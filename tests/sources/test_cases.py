"""Checkpoints and files as users really have them, with the answers that their own code gave."""

import json
from pathlib import Path

import numpy as np
import pytest

import swin_deploy
from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.bundle.signature import Batch, Signature
from swin_deploy.images.feed import Feed
from swin_deploy.making.bare.reference import reference_for
from swin_deploy.making.sources.labels import read_labels
from swin_deploy.support.sqnr import sqnr
from tests.models import load, noise, run_fp32

CASES = Path(__file__).parents[1] / "cases"
LOGITS = json.loads((CASES / "logits.json").read_text())


@pytest.mark.parametrize("name", LOGITS)
def test_logits(name):
    checkpoint, x = load(CASES / name), noise((224, 224))
    for outputs in (run_fp32(checkpoint, x), reference_for(checkpoint, (224, 224), logits=True)(x)):
        assert sqnr(np.array(LOGITS[name]), outputs["logits"]) >= 80


@pytest.mark.slow
def test_verify_merges_the_adapter_beside_a_base_again(tmp_path, photos):
    bundle = swin_deploy.export(CASES / "adapter-beside-base", tmp_path, size=224, batch=2)
    logits = swin_deploy.load(bundle).run(noise((224, 224)))["logits"]
    assert sqnr(np.array(LOGITS["adapter-beside-base"]), logits) >= 80
    assert swin_deploy.verify(bundle, photos / "0").passed


def test_multi_label_gives_sigmoids(tmp_path, photos, cli):
    cli("export", "--model", CASES / "multi-label", "--output", tmp_path)
    assert json.loads((tmp_path / "manifest.json").read_text())["format_version"] == 2
    for entry in json.loads(cli("predict", tmp_path, photos / "0/0.png", "--json").stdout)[0]["classes"]:
        assert entry["probability"] == pytest.approx(1 / (1 + np.exp(-entry["logit"])))


def as_the_model_sees(name, channels, **settings):
    signature = Signature("float32", channels, (64, 64), Batch(), {})
    feed = Feed("", [CASES / name], signature, Preprocessing("squash", mean=(0,), std=(1,), **settings))
    return next(feed.singles("")).graph_input[0], feed.notes


def test_twelve_bits():
    tensor, notes = as_the_model_sees("twelve-bit.png", 3, full_scale=4095)
    np.testing.assert_allclose(4095 * tensor[2], np.arange(4096).reshape(64, 64), atol=1e-2)
    assert not notes
    tensor, (warning,) = as_the_model_sees("twelve-bit.png", 1)
    assert len(np.unique(tensor)) == 4096
    assert "4095, 6% of the full scale" in warning


def test_four_bands():
    y, x = np.indices((64, 64))
    np.testing.assert_allclose(255 * as_the_model_sees("four-bands.tif", 4)[0][3], (64 * x + y) // 16, atol=1e-3)


def test_indexed_labels():
    assert read_labels(CASES / "indexed-labels.csv") == ("cat", "dog", "bird")
