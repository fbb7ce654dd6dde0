"""No answer comes from an input that the user did not give, and a bundle holds none of theirs by accident."""

import numpy as np
import pytest
import torch

import swin_deploy
from swin_deploy import InputError
from tests.whole.tiny import Tiny, export

IMAGE = np.zeros((32, 32, 3), np.uint8)
PATIENT = np.float32([[0.3125, 71.5, -1.25, 4.75]])
SITE = np.float32([[1.5, 2.5, 3.5, 4.5]])


class Scorer(Tiny):
    def forward(self, image, patient, site):
        return super().forward(image) + patient + site


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    examples = {"patient": PATIENT, "site": SITE}
    folder = tmp_path_factory.mktemp("scorer")
    return export(Scorer(), folder, example_inputs=examples, fixed_inputs="site", labels=list("abcd"))


@pytest.mark.parametrize("method", ["predict", "results"])
def test_a_missing_input_is_an_error(method, bundle):
    with pytest.raises(InputError, match="needs patient"):
        getattr(swin_deploy.load(bundle), method)(IMAGE)


def test_a_fixed_input_may_be_left_out(bundle):
    runner = swin_deploy.load(bundle)
    pixel_values = runner.preprocess(IMAGE)
    with torch.no_grad():
        wanted = Scorer()(*map(torch.from_numpy, (pixel_values, 2 * PATIENT, SITE))).numpy()
    np.testing.assert_allclose(runner.predict(IMAGE, patient=2 * PATIENT)["output"], wanted, atol=1e-4)
    np.testing.assert_allclose(runner.run(pixel_values, patient=2 * PATIENT)["output"], wanted, atol=1e-4)


def test_the_bundle_stores_made_up_floats(bundle, photos):
    with np.load(bundle.path / "samples.npz") as file:
        assert not np.isin(file["input/patient"], PATIENT).any()
        np.testing.assert_array_equal(file["input/site"], SITE)
    assert swin_deploy.verify(bundle, photos, model=Scorer()).passed
    assert bundle.manifest.format_version == 6


def test_an_example_whose_rows_differ_cannot_be_fixed(tmp_path):
    examples = {"patient": np.concatenate([PATIENT, SITE]), "site": np.concatenate([SITE, SITE])}
    with pytest.raises(InputError, match="rows of patient differ"):
        export(Scorer(), tmp_path, batch=2, example_inputs=examples, fixed_inputs="patient")
