"""Both forms of the standard operators of a convolution of an enlarged map."""

import numpy as np
import onnx_ir as ir
import pytest
import torch

from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.integer import DequantisedLinears
from swin_deploy.exporters.layers import FloatLinears
from swin_deploy.making.parts.base import EXACT
from swin_deploy.making.parts.kinds.convolution import EnlargedConvolution
from swin_deploy.making.parts.kinds.resize import Sampling
from swin_deploy.serving.runners.onnxruntime import open_session
from swin_deploy.support.sqnr import sqnr


@pytest.mark.parametrize("sampling", Sampling)
@pytest.mark.parametrize(("pixels", "operator"), [(1, "MatMul"), (10_000, "Conv")])
@pytest.mark.parametrize(("linears", "least_db"), [(FloatLinears(), 110), (DequantisedLinears(), 35)])
def test_one_graph_is_right_at_every_size(sampling, pixels, operator, linears, least_db):
    random = np.random.default_rng(0)
    weight, bias = (random.standard_normal(shape, np.float32) for shape in [(19, 3, 3, 6), 19])
    part = EnlargedConvolution(name="part", work=pixels * weight.size, weight=weight, bias=bias, sampling=sampling)
    g = Graph()
    result = g.value(part.write(g, {"x": "x", "sides": "sides"}, linears))
    assert {node.op_type for node in g.nodes} & {"MatMul", "Conv"} == {operator}
    g.value("x").dtype = result.dtype = ir.DataType.FLOAT
    g.value("sides").dtype = ir.DataType.INT32
    g.value("x").shape = ir.Shape([None, None, None, 6])
    g.value("sides").shape = ir.Shape([2])
    inputs = [g.value("x"), g.value("sides")]
    graph = ir.Graph(inputs, [result], nodes=g.nodes, initializers=g.initializers(), opset_imports={"": 17}, name="g")
    session = open_session(ir.to_proto(ir.Model(graph, ir_version=8)).SerializeToString())
    for before, after in [((1, 1), (4, 3)), ((3, 5), (7, 16)), ((4, 2), (1, 9)), ((6, 6), (12, 12))]:
        feeds = {"x": random.standard_normal((2, *before, 6), np.float32), "sides": np.array(after, np.int32)}
        wanted = part.compute({name: torch.from_numpy(array) for name, array in feeds.items()}, EXACT)
        assert sqnr(wanted.numpy(), session.run(None, feeds)[0]) > least_db
