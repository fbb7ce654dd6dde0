"""A U-Net's last steps, with a GELU between two convolutions, channel attention, and a norm before the last."""

import torch
from torch import nn
from torch.nn import functional as F

import swin_deploy
from tests.models import randomised

# Large enough for every step to be fused.
SIZE = (66, 130)


class ThinHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 2, 2), nn.GELU(), nn.Conv2d(16, 16, 3, 1, 1))
        self.gate = nn.Linear(16, 16)
        self.enlarged = nn.Conv2d(16 + 3, 16, 3, 1, 1)
        self.normed = nn.Sequential(nn.GroupNorm(4, 16), nn.ReLU(), nn.Conv2d(16, 16, 3, 1, 1))
        self.scores = nn.Conv2d(16, 5, 3, 1, 1)
        randomised(self)

    def forward(self, image):
        x = self.stem(image)
        x = x + x * self.gate(x.mean((2, 3))).sigmoid()[:, :, None, None]
        x = self.enlarged(torch.cat([F.interpolate(x, scale_factor=2), image], 1)).tanh()
        return {"scores": self.scores(self.normed(x))}


def thin_head():
    torch.manual_seed(0)
    return ThinHead().eval()


def export_thin_head(folder, precision, size=SIZE, batch=2):
    return swin_deploy.export(thin_head(), folder, outputs="model", size=size, batch=batch, precision=precision)
