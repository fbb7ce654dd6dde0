"""A model with the kinds of part that need a graph of one shape, or a large map."""

import functools

import torch
from torch import nn
from torch.nn import functional as F

import swin_deploy
from tests.models import randomised

SIZE = (28, 42)
WIDTH = 20


class Hybrid(nn.Module):
    """HAT's overlapping cross-attention and channel attention, and a roll by zero as Video Swin has."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, WIDTH, 2, 2)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.offsets = nn.Parameter(torch.zeros(2, 49, 81))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mixing = nn.Conv2d(WIDTH, 115, 3, 1, 1)
        randomised(self)

    def forward(self, image):
        planes = self.stem(image).roll((0, 3), (2, 3))
        query, key, value = self.qkv(planes.permute(0, 2, 3, 1)).permute(0, 3, 1, 2).chunk(3, 1)

        def windows(x, side):
            unfolded = F.unfold(x, side, stride=7, padding=(side - 7) // 2)
            return unfolded.unflatten(1, (2, WIDTH // 2, side * side)).permute(0, 4, 1, 3, 2).flatten(0, 1)

        scores = (windows(query, 7) * 0.3) @ windows(key, 9).mT + self.offsets
        attended = (scores.softmax(-1) @ windows(value, 9)).transpose(1, 2)
        tokens = self.out(attended.reshape(-1, 2, 3, 7, 7, WIDTH).transpose(2, 3).reshape(-1, 14 * 21, WIDTH))
        mixed = self.mixing(planes)
        gated = (mixed * F.adaptive_avg_pool2d(mixed, 1).sigmoid()).flatten(2).transpose(1, 2) * 0.25
        return {"attended": tokens, "gated": gated, "sum": self.mixing(-planes).flatten(2).transpose(1, 2) + gated}


@functools.cache
def hybrid():
    torch.manual_seed(0)
    return Hybrid().eval()


def export_hybrid(folder, precision):
    return swin_deploy.export(hybrid(), folder, outputs="model", size=SIZE, batch="2:2:2", precision=precision)
