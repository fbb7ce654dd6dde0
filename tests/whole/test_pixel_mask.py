"""A model that takes a `pixel_mask` is told where we have padded an image."""

import numpy as np
import pytest
import torch
import transformers

import swin_deploy
from swin_deploy.images.synthetic import dead_leaves
from tests.models import randomised
from tests.whole.tiny import Tiny, export


class Counting(Tiny):
    def forward(self, pixel_values, pixel_mask=None):
        if pixel_mask is None:
            pixel_mask = torch.ones_like(pixel_values[:, 0])
        return {"scores": super().forward(pixel_values), "area": pixel_mask.float().sum((1, 2))}


@pytest.mark.slow
@pytest.mark.parametrize(("input_type", "mean"), [("float32", 0.0), ("uint8", 0.45)])
def test_only_the_padding_is_masked(input_type, mean, tmp_path):
    bundle = export(Counting(), tmp_path, resize="fit", mean=mean, std=0.5, input_type=input_type, batch="1:2:4")
    pictures = [np.full((*size, 3), round(255 * mean), np.uint8) for size in ((20, 32), (32, 9), (32, 32))]
    for picture in pictures:
        picture[:4, :4] = 200
    assert swin_deploy.load(bundle).predict(pictures)["area"].tolist() == [20 * 32, 32 * 9, 32 * 32]


@pytest.mark.slow
def test_a_detr_gets_the_mask_that_its_processor_gives(photos, tmp_path):
    swin = transformers.SwinConfig(embed_dim=16, depths=[2], num_heads=[2], window_size=4, out_features=["stage1"])
    widths = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "encoder_layers": 1, "decoder_layers": 1}
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    config = transformers.DetrConfig(backbone_config=swin, num_queries=5, num_labels=3, **widths, **heads)
    model = randomised(transformers.DetrForObjectDetection(config))
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 48, "longest_edge": 48})
    model.save_pretrained(tmp_path / "detr")
    processor.save_pretrained(tmp_path / "detr")
    bundle = export(tmp_path / "detr", tmp_path, size=48)

    picture = dead_leaves(3, (28, 48), 3).astype(np.uint8)
    with torch.no_grad():
        expected = model(**processor(picture, pad_size={"height": 48, "width": 48}, return_tensors="pt"))
    np.testing.assert_allclose(swin_deploy.load(bundle).predict(picture)["logits"], expected.logits, atol=1e-4)
    stages = swin_deploy.verify(bundle, data=photos / "0", model=tmp_path / "detr")
    assert stages.passed
