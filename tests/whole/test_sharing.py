import numpy as np
import onnx_ir as ir
from torch import nn

from swin_deploy.making.model.model import Frame
from swin_deploy.making.parts.kinds.linear import LinearPart
from swin_deploy.making.whole.tracing.sharing import sharing_weights


def test_a_frame_shares_only_a_parameter_with_its_very_values():
    module = nn.Sequential(nn.Linear(100, 100), nn.Linear(100, 100))
    own = module[1].weight.detach().numpy()
    folded = own.copy()
    folded[-1, -1] += 1
    weights = {"same": own.copy(), "folded": folded}
    parts = {name: LinearPart(name=name, weight=weight, bias=None) for name, weight in weights.items()}
    values = [ir.val(name, const_value=ir.tensor(weight)) for name, weight in weights.items()]
    model = ir.Model(ir.Graph([], [], nodes=[], initializers=values), ir_version=8)
    shared = sharing_weights(Frame(model, parts), module)
    assert np.shares_memory(shared.parts["same"].weight, own)
    assert shared.parts["folded"].weight is folded
    assert [np.shares_memory(value.const_value.numpy(), own) for value in values] == [True, False]
