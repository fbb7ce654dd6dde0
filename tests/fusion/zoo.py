"""A model with every kind of traced part, in sizes that are awkward for a vector unit. Each branch is an output."""

import functools

import torch
from torch import nn
from torch.nn import functional as F
from torchvision.models.swin_transformer import SwinTransformerBlock
from torchvision.ops import deform_conv2d

import swin_deploy
from tests.models import randomised

SIZE = (42, 50)
WIDTH = 20


class Deformable(nn.Module):
    """Two heads sample three points on each of two levels. Some points fall outside."""

    def __init__(self):
        super().__init__()
        self.offsets = nn.Linear(WIDTH, 2 * 2 * 3 * 2)
        self.shares = nn.Linear(WIDTH, 2 * 2 * 3)

    def sides_of(self, level):
        return level.shape[2:]

    def forward(self, levels):
        tokens = torch.cat([level.flatten(2).transpose(1, 2) for level in levels], 1)
        images, count, _ = tokens.shape
        grids = 0.1 * self.offsets(tokens).view(images, count, 2, 2, 3, 2) + 0.8
        shares = self.shares(tokens).view(images, count, 2, 6).softmax(-1).view(images, count, 2, 2, 3)
        values = tokens.view(images, count, 2, WIDTH // 2).split(
            [level.shape[2] * level.shape[3] for level in levels], 1
        )
        samples = []
        for index, level in enumerate(levels):
            planes = values[index].flatten(2).transpose(1, 2).reshape(images * 2, WIDTH // 2, *self.sides_of(level))
            grid = grids[:, :, :, index].transpose(1, 2).flatten(0, 1)
            samples.append(F.grid_sample(planes, grid, align_corners=False))
        shares = shares.transpose(1, 2).reshape(images * 2, 1, count, 6)
        summed = (torch.stack(samples, -2).flatten(-2) * shares).sum(-1)
        return summed.view(images, WIDTH, count).transpose(1, 2).contiguous()


class WindowAttention(nn.Module):
    """Windows of 1x5 tokens, with layers and a bias that are stored as no Swin stores them."""

    def __init__(self):
        super().__init__()
        self.keys_and_values = nn.Linear(WIDTH, 2 * WIDTH)
        self.queries = nn.Linear(WIDTH, WIDTH, bias=False)
        self.offsets = nn.Parameter(torch.zeros(2, 5, 5))
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, tokens):
        windows = tokens[:, :35].reshape(-1, 5, WIDTH)
        keys, values = self.keys_and_values(windows).reshape(-1, 5, 2, 2, WIDTH // 2).permute(2, 0, 3, 1, 4)
        queries = self.queries(windows).reshape(-1, 5, 2, WIDTH // 2).transpose(1, 2)
        attended = (queries @ keys.mT / 3 + self.offsets).softmax(-1) @ values
        return self.out(attended.transpose(1, 2).flatten(2)).reshape(-1, 35, WIDTH)


class DeformableConvolution(nn.Module):
    """Two groups of offsets and two of weights, with unequal strides and a dilation."""

    def __init__(self):
        super().__init__()
        self.places = nn.Conv2d(WIDTH, 2 * 3 * 6, 1)
        self.filter = nn.Conv2d(WIDTH, 34, (2, 3), groups=2)

    def forward(self, x):
        offsets, shares = self.places(x[:, :, 1:, ::2]).split([24, 12], 1)
        geometry = {"stride": (1, 2), "padding": (0, 2), "dilation": (1, 2), "mask": shares.sigmoid()}
        return deform_conv2d(x, 2 * offsets, self.filter.weight, self.filter.bias, **geometry).relu()


class NormedBlock(nn.Module):
    """A residual block with a norm after each layer, and a GELU. It is given two maps to join."""

    def __init__(self, channels, outputs):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(channels, outputs, 3, 1, 1), nn.GroupNorm(3, outputs), nn.LeakyReLU(0.1))
        self.second = nn.Sequential(nn.Conv2d(outputs, outputs, 3, 1, 1), nn.GroupNorm(11, outputs))
        self.shortcut = nn.Sequential(nn.Conv2d(channels, outputs, 1), nn.InstanceNorm2d(outputs, affine=True))

    def forward(self, *maps):
        x = torch.cat(maps, 1)
        return F.gelu(self.second(self.first(x)) + self.shortcut(x))


class Zoo(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, WIDTH, 3, 2, 1)
        self.block = SwinTransformerBlock(WIDTH, 2, [4, 4], [2, 2])
        self.plain = nn.Sequential(nn.Conv2d(WIDTH, 35, 3, 1, 1, bias=False), nn.BatchNorm2d(35), nn.ReLU())
        self.residual = nn.Conv2d(WIDTH, WIDTH, 3, 1, 1)
        self.strided = nn.Conv2d(WIDTH, WIDTH, 5, 3, 1)
        self.shuffled = nn.Sequential(nn.Conv2d(WIDTH, 32, 3, 1, 1), nn.PixelShuffle(2))
        self.normed = nn.Sequential(nn.Conv2d(WIDTH, 39, 1), nn.GroupNorm(3, 39), nn.ReLU())
        self.deep = nn.Conv2d(WIDTH, 70, 3, 4, 1)
        self.over_concat = nn.Conv2d(WIDTH + 70, 37, 3, 1, 1)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 75), nn.GELU(), nn.Linear(75, WIDTH))
        self.norm = nn.LayerNorm(WIDTH)
        self.linear = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 67))
        self.deformable = Deformable()
        self.windows = WindowAttention()
        self.deformed = DeformableConvolution()
        self.cubic = nn.Sequential(nn.Conv3d(WIDTH, 17, 3, 1, 1), nn.InstanceNorm3d(17, affine=True), nn.LeakyReLU())
        self.transposed = nn.ConvTranspose3d(WIDTH, 16, 2, 2)
        self.lone_norm = nn.LayerNorm(2 * 67)
        self.joined = nn.Conv2d(2 * WIDTH, 18, 3, 1, 1)
        self.joined_pixels = nn.Conv2d(2 * WIDTH, 18, 1)
        self.normed_block = NormedBlock(WIDTH + 3, 33)
        randomised(self)
        # Two channels with like gains could be swapped in both a map and its factors, and that would be no fault.
        self.cubic[1].weight.data = torch.linspace(0.5, 1.5, 17)

    def forward(self, image):
        x = self.stem(image)
        sides = x.shape[2:]
        tokens = x.flatten(2).transpose(1, 2)
        small = self.strided(x)
        enlarged = F.interpolate(self.deep(x), sides, mode="bilinear")
        wide = self.linear(tokens)
        heads = tokens.unflatten(2, (2, WIDTH // 2)).transpose(1, 2)
        # The later half of the keys is hidden from every query.
        places = torch.arange(tokens.shape[1])
        mask = torch.zeros_like(tokens[:, None, None, :, 0]).masked_fill(2 * places > tokens.shape[1], -torch.inf)
        volume = torch.stack([x, x.flip(2), -x], 2)
        joined = torch.cat([x, x.tanh() * x], 1)
        return {
            "swin": self.block(x.permute(0, 2, 3, 1)),
            "plain": self.plain(x),
            "residual": F.leaky_relu(self.residual(x) + x, 0.2),
            "strided": small,
            "shuffled": self.shuffled(x),
            "normed": self.normed(x),
            "over_concat": self.over_concat(torch.cat([x, enlarged], 1)).relu(),
            "merged": F.interpolate(small, sides, mode="bilinear", align_corners=True) + x,
            "nearest": F.interpolate(small, sides) * x,
            "planes": F.interpolate(small, image.shape[2:], mode="bilinear"),
            "feed_forward": self.norm(self.mlp(tokens) + tokens),
            "layer_norm": self.lone_norm(torch.cat([wide, wide.abs()], -1)),
            "product": wide[:, :41] @ wide.transpose(1, 2),
            "attention": (heads[:, :, :19] @ heads.transpose(2, 3) / 30 + mask).softmax(-1) @ heads,
            "deformable": self.deformable([x, small]),
            "windows": self.windows(tokens),
            "deformed": self.deformed(x),
            "cubic": self.cubic(volume),
            "transposed": self.transposed(volume),
            "joined": self.joined(joined) + self.joined_pixels(joined),
            "normed_block": self.normed_block(x, image[:, :, ::2, ::2]),
        }


@functools.cache
def zoo():
    torch.manual_seed(0)
    return Zoo().eval()


def export_zoo(folder, precision, **options):
    options = {"outputs": "model", "size": SIZE, "batch": "1:2:3", "precision": precision} | options
    return swin_deploy.export(zoo(), folder, **options)


def eager(model, x):
    with torch.no_grad():
        return {name: y.numpy() for name, y in model(torch.from_numpy(x)).items()}
