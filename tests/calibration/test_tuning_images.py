"""No image that an export tunes on is one that its gate judges."""

import math
import shutil

import numpy as np
import pytest

import swin_deploy
from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.bundle.signature import Batch, Signature
from swin_deploy.calibration.tuning_images import ImageSets
from swin_deploy.images.feed import Feed
from tests.models import small_swin
from tests.networks import Headed
from tests.whole.tiny import export


def image_sets(check_data, calibration_data):
    judged = Feed.of(check_data, Signature("float32", 3, (32, 32), Batch(), {}), Preprocessing("squash"))
    return ImageSets.of(judged, calibration_data)


def pixels(feed):
    return {np.asarray(feed.pixels(index)).tobytes() for index in range(len(feed.items))}


@pytest.mark.parametrize(
    ("check", "calibration", "counts"),
    [(None, None, (8, 8)), (".", ".", (6, 6)), (".", "0", (8, 4)), ("0", ".", (4, 8)), ("0", "1", (4, 4))],
)
def test_the_sets_share_no_image(check, calibration, counts, photos, tmp_path):
    copy = shutil.copytree(photos, tmp_path / "copy")
    images = image_sets(check and photos / check, calibration and copy / calibration)
    assert (len(images.judged.items), len(images.tuning.items)) == counts
    assert pixels(images.judged).isdisjoint(pixels(images.tuning) | pixels(images.synthetic))


@pytest.mark.slow
def test_sharp_attention_is_widened_even_if_every_output_follows_a_selection(tmp_path):
    class Masked(Headed):
        def forward(self, x):
            scores = super().forward(x)
            return scores * (scores > -100)

    model = Masked(small_swin(2, num_classes=0)).eval()
    for name, parameter in model.named_parameters():
        if "logit_scale" in name:
            parameter.data.fill_(math.log(100))
    manifest = export(model, tmp_path, precision="int8", min_sqnr=20).manifest
    wide = {layer for part in manifest.plan for layer, arithmetic in part.layers.items() if arithmetic == "fp16"}
    assert "swin.layers.0.blocks.0.qkv" in wide
    assert "swin.layers.0.blocks.0 attention" in manifest.kept_in_16_bits
    assert swin_deploy.load(tmp_path / "bundle").manifest.plan == manifest.plan
