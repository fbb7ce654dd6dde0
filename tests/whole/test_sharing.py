import numpy as np
from torch import nn

from swin_deploy.making.parts.kinds.linear import LinearPart
from swin_deploy.making.whole.tracing.sharing import sharing_weights


def test_a_part_shares_only_a_parameter_with_its_very_values():
    module = nn.Sequential(nn.Linear(100, 100), nn.Linear(100, 100))
    own = module[1].weight.detach().numpy()
    folded = own.copy()
    folded[-1, -1] += 1
    weights = {"same": own.copy(), "folded": folded}
    parts = {name: LinearPart(name=name, weight=weight, bias=None) for name, weight in weights.items()}
    shared = sharing_weights(parts, module)
    assert np.shares_memory(shared["same"].weight, own)
    assert shared["folded"].weight is folded
