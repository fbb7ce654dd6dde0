"""Which layers of a trace keep 16 bits."""

import numpy as np

from swin_deploy.calibration.search import cheap_layers
from swin_deploy.making.parts.kinds.linear import LinearPart


def layer(name, side, rows):
    weight = np.broadcast_to(np.float32(0), (side, side))
    return LinearPart(name=name, work=rows * weight.size, weight=weight, bias=None)


def test_a_very_large_layer_with_little_work_keeps_16_bits_only_in_a_wider_plan():
    parts = [layer("small", 64, 10), layer("heavy", 4096, 1), layer("busy", 256, 10**6)]
    assert cheap_layers(parts) == {"small.layer"}
    assert cheap_layers(parts, 0.1) == {"small.layer", "heavy.layer"}
