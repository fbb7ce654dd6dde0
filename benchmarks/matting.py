"""A matting model in BiRefNet's manner: one Swin at two scales, under a decoder of deformable convolutions."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import deform_conv2d


class DeformableBranch(nn.Module):
    """A modulated deformable convolution, with the two plain ones that give its offsets and its weights of samples."""

    def __init__(self, inputs: int, outputs: int, side: int) -> None:
        super().__init__()
        self.padding = side // 2
        self.offsets = nn.Conv2d(inputs, 2 * side * side, side, padding=self.padding)
        self.shares = nn.Conv2d(inputs, side * side, side, padding=self.padding)
        self.filter = nn.Conv2d(inputs, outputs, side, bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        shares = 2 * self.shares(x).sigmoid()
        y = deform_conv2d(x, self.offsets(x), self.filter.weight, padding=self.padding, mask=shares)
        return self.norm(y).relu()


class DecoderBlock(nn.Module):
    """Deformable branches of several sides, between two 3x3 convolutions."""

    def __init__(self, inputs: int, outputs: int, width: int, sides: tuple[int, ...]) -> None:
        super().__init__()
        self.narrow = nn.Sequential(nn.Conv2d(inputs, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
        self.branches = nn.ModuleList(DeformableBranch(width, 4 * width, side) for side in sides)
        self.mix = nn.Sequential(nn.Conv2d(4 * width * len(sides), width, 1), nn.BatchNorm2d(width), nn.ReLU())
        self.widen = nn.Sequential(nn.Conv2d(width, outputs, 3, padding=1), nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        x = self.narrow(x)
        return self.widen(self.mix(torch.cat([branch(x) for branch in self.branches], 1)))


class Matting(nn.Module):
    """`backbone` is a transformers backbone. The result is the logit of each pixel's alpha."""

    def __init__(self, backbone: nn.Module, width: int = 64, sides: tuple[int, ...] = (1, 3, 7)) -> None:
        super().__init__()
        self.backbone = backbone
        inputs = [2 * channels for channels in backbone.channels]
        outputs = [inputs[0] // 2, *inputs[:-1]]
        self.blocks = nn.ModuleList(DecoderBlock(*pair, width, sides) for pair in zip(inputs, outputs, strict=True))
        self.laterals = nn.ModuleList(nn.Conv2d(channels, channels, 1) for channels in inputs[:-1])
        self.head = nn.Conv2d(outputs[0], 1, 1)

    def forward(self, image: Tensor) -> Tensor:
        half = _resized(image, (image.shape[2] // 2, image.shape[3] // 2))
        scales = zip(self.backbone(image).feature_maps, self.backbone(half).feature_maps, strict=True)
        maps = [torch.cat([large, _resized(small, large.shape[2:])], 1) for large, small in scales]
        x = self.blocks[-1](maps[-1])
        for level in reversed(range(len(maps) - 1)):
            x = self.blocks[level](_resized(x, maps[level].shape[2:]) + self.laterals[level](maps[level]))
        return _resized(self.head(x), image.shape[2:])


def _resized(planes: Tensor, size: tuple[int, ...]) -> Tensor:
    return F.interpolate(planes, size, mode="bilinear", align_corners=True)
