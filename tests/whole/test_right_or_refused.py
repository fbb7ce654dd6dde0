"""Small models composed at random from awkward ingredients are exported rightly, or refused."""

import random

import pytest
import torch
import torch.nn.functional as F

from swin_deploy import GateError, InputError
from tests.whole.test_decisions import Clamping
from tests.whole.tiny import Tiny, assert_right, export


def remembering(self, image, y):
    self.last = (y + getattr(self, "last", y)) / 2
    return self.last


def counting(self, image, y):
    self.calls = getattr(self, "calls", 0) + 1
    return y


def per_image(tensor):
    return tensor.mean((1, 2, 3), keepdim=True)


# Each maps [batch, rows, columns, 4] to the same.
HARMLESS = [
    lambda self, image, y: y * (y > per_image(y)),
    lambda self, image, y: y.gather(-1, y.argsort(-1)),
    lambda self, image, y: torch.where(per_image(image) > 2, -y, y),
    lambda self, image, y: y + (-image.shape[2] // 5),
    lambda self, image, y: y + self.kept["block"][..., :4],
    lambda self, image, y: y + self.kept["mlp"][..., :4],
    lambda self, image, y: y.softmax(-1) * image.data.amax((1, 2, 3), keepdim=True),
    lambda self, image, y: F.interpolate(F.adaptive_avg_pool2d(y, (3, 3)), y.shape[2:]),
    counting,
]
AWKWARD = [
    remembering,
    lambda self, image, y: y - y.mean(),
    lambda self, image, y: -y if image.mean() > 2 else y,
    lambda self, image, y: y * (1 + len(y[per_image(image).flatten() < -1.9])),
    lambda self, image, y: y * (2 if y.shape[0] > 3 else 1),
    lambda self, image, y: y * max(image.mean().item(), 2),
]


def composed(steps, clamps):
    def finish(self, image, y):
        for step in steps:
            y = step(self, image, y)
        return y

    model = Tiny(finish)
    model.kept = {}
    model.block.register_forward_hook(lambda _, args, output: model.kept.update(block=output))
    model.block.mlp.register_forward_hook(lambda _, args, output: model.kept.update(mlp=output))
    if clamps:
        model.block.__class__ = Clamping
        model.stem.weight.data *= 4
    return model


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_right_or_refused(seed, tmp_path):
    choose = random.Random(seed)
    awkward = choose.sample(AWKWARD, seed % 2)
    steps = [*choose.sample(HARMLESS, 3), *awkward]
    choose.shuffle(steps)
    clamps = choose.random() < 0.3
    try:
        bundle = export(composed(steps, clamps), tmp_path, batch=choose.choice([1, "1:2:6"]))
    except (InputError, GateError):
        assert awkward
        assert list(tmp_path.iterdir()) == []
    else:
        assert_right(bundle, lambda: composed(steps, clamps))
