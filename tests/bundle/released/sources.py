"""The seeded models that the bundles in this folder were exported from, and the options of each export.

Commit 1de9cfe wrote the bundle of format 4, and f7a94b8 the others. They stand for what users have on disk, so never
export them again.
"""

import math

import torch
from torch import nn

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
