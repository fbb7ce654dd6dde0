"""The seeded models that the bundles in this folder were exported from, and the options of each export.

Commit 83e18a8 wrote those in `WITH_OUTPUTS` and the segmenter's cache, 1de9cfe `int8-whole-format-4`, and f7a94b8 the
others. They stand for what users have on disk, so never export them again.
"""

import math

import torch
from torch import nn
from torchvision.models.swin_transformer import ShiftedWindowAttention, SwinTransformerBlock

from swin_deploy.images.synthetic import dead_leaves
from tests.models import hf_swin, randomised, small_swin


def plain():
    return small_swin(embed_dim=16, depths=[2, 1])


def any_size():
    return hf_swin(size=32, window=4, embed_dim=16, depths=[2, 1], num_heads=[1, 2])


def sharp_v2():
    model = small_swin(2, embed_dim=16, depths=[2, 1])
    for name, parameter in model.named_parameters():
        if "logit_scale" in name:
            parameter.data.fill_(math.log(100))
    return model


class Ranking(nn.Module):
    """A whole model with a second input, a BatchNorm and an argmax."""

    def __init__(self):
        super().__init__()
        self.swin = small_swin(embed_dim=16, depths=[2, 1], num_classes=0)
        self.head = nn.Sequential(nn.BatchNorm1d(32), nn.Linear(32, 6))

    def forward(self, image, prior):
        scores = self.head(self.swin(image)) + prior
        return {"scores": scores, "best": scores.argmax(-1)}


def whole():
    return randomised(Ranking())


class Segmenter(nn.Module):
    """A Swin block, and around it a window attention, convolutions, a norm, an MLP and a resize."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 2, 2)
        self.block = SwinTransformerBlock(16, 2, [4, 4], [2, 2])
        self.attention = ShiftedWindowAttention(16, [4, 4], [2, 2], 2)
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
        self.neck = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.ReLU())
        self.classifier = nn.Conv2d(16, 3, 1)

    def forward(self, image):
        tokens = self.block(self.stem(image).permute(0, 2, 3, 1))
        tokens = tokens + self.mlp(self.attention(tokens))
        scores = self.classifier(self.neck(tokens.permute(0, 3, 1, 2)))
        return nn.functional.interpolate(scores, image.shape[2:], mode="bilinear")


def segmenter():
    torch.manual_seed(0)
    return randomised(Segmenter())


SEGMENTATION = {"task": "segmentation", "size": 32, "labels": ["sky", "road", "car"]}
WHOLE = {"outputs": "model", "size": 32, "example_inputs": {"prior": torch.linspace(-1, 1, 6)[None]}}
TENSORRT_INT8 = {"backend": "tensorrt", "engine": "none", "precision": "int8"}

# For each folder: the model, the export's options, and the format version that it was stored in.
EXPORTS = {
    "fp32-multi-label": (plain, {"task": "multi-label"}, 2),
    "fp16-embedding": (plain, {"precision": "fp16", "outputs": "logits,embedding", "batch": "1:2:4"}, 3),
    "int8-range": (any_size, {"precision": "int8", "size": "32:40x50:56", "batch": "1:1:2"}, 2),
    "int8-sharp-v2": (sharp_v2, {"precision": "int8", "task": "multi-label", "min_sqnr": 25}, 2),
    "int8-whole": (whole, WHOLE | {"precision": "int8", "batch": "1:2:4"}, 3),
    "tensorrt-int8-whole": (whole, WHOLE | TENSORRT_INT8, 3),
    "int8-whole-format-4": (whole, WHOLE | {"precision": "int8"}, 4),
}
# Each of these folders also has `outputs.npz`: what the release's standard operators gave for `PICTURE`.
WITH_OUTPUTS = {
    "fp32-segmenter": (segmenter, SEGMENTATION, 5),
    "fp16-segmenter": (segmenter, SEGMENTATION | {"precision": "fp16"}, 5),
    "int8-segmenter": (segmenter, SEGMENTATION | {"precision": "int8"}, 5),
    "tensorrt-int8-segmenter": (segmenter, SEGMENTATION | TENSORRT_INT8, 5),
    "tensorrt-fp16-format-4": (segmenter, TENSORRT_INT8 | {"precision": "fp16", "outputs": "model", "size": 32}, 4),
}
EXPORTS |= WITH_OUTPUTS
PICTURE = dead_leaves(77, (40, 52), 3)
