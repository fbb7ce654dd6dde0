"""A traced attention runs wholly in FP16, whatever its mask holds, and gives what it gave in FP32."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

from swin_deploy.exporters import metadata
from swin_deploy.exporters.fp16 import convert_to_fp16, out_of_range
from swin_deploy.exporters.fp16_attention import prepare_attentions

LOWEST = float(np.finfo(np.float32).min)
MASKINGS = {
    "added": "mask = Where(hidden, low, zero) masked = Add(mask, scaled)",
    "filled": "masked = Where(hidden, low, scaled)",
    "both": "mask = Where(hidden, low, zero) once = Add(scaled, mask) shown = Not(hidden)"
    "masked = Where(shown, once, low)",
}


def attention(masking, low):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        attention (float[2,4,8] q, float[2,8,6] k, float[2,6,8] v, bool[4,6] hidden) => (float[2,4,8] y) {{
            root = Constant<value = float {{2.8}}>()
            zero = Constant<value = float {{0}}>()
            scores = MatMul(q, k)
            scaled = Div(scores, root)
            {MASKINGS[masking]}
            weights = Softmax(masked)
            y = MatMul(weights, v)
        }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(low, np.float32), "low"))
    return model


def run(model, feeds, names=None):
    """ONNX's own evaluator really computes in FP16."""
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(names, feeds)


def converted(proto, feeds):
    names = [name for node in proto.graph.node for name in node.output]
    tensors = zip(names, run(proto, feeds, names), strict=True)
    peaks = {name: float(np.abs(tensor).max()) for name, tensor in tensors if tensor.dtype == np.float32}
    model = ir.from_proto(proto)
    for node in model.graph:
        metadata.set_origin(node, "traced")
    peaks = prepare_attentions(model, peaks)
    convert_to_fp16(model, peaks.keys(), out_of_range(model, peaks))
    (softmax,) = (node for node in model.graph if node.op_type == "Softmax")
    return ir.to_proto(model), softmax.outputs[0].dtype


def inputs(gain=1):
    random = np.random.default_rng(0)
    shapes = {"q": (2, 4, 8), "k": (2, 8, 6), "v": (2, 6, 8)}
    feeds = {name: gain * random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return feeds | {"hidden": np.zeros((4, 6), bool)}


@pytest.mark.parametrize("low", [-np.inf, LOWEST, -1e9, -1e4])
@pytest.mark.parametrize("masking", MASKINGS)
def test_a_mask_that_no_measured_input_showed_is_right_even_where_it_hides_a_whole_row(masking, low):
    model = attention(masking, low)
    half, element = converted(attention(masking, low), inputs())
    assert element == ir.DataType.FLOAT16
    feeds = inputs() | {"hidden": np.arange(6) < np.array([[0], [3], [5], [6]])}
    (wanted,) = run(model, feeds)
    assert np.isnan(wanted).any() == (low == -np.inf)
    np.testing.assert_allclose(run(half, feeds)[0], wanted, atol=5e-3)


def test_scores_that_could_outweigh_a_mask_in_fp16_stay_in_fp32():
    feeds = inputs(gain=40) | {"hidden": np.eye(4, 6, dtype=bool)}
    assert converted(attention("added", LOWEST), feeds)[1] == ir.DataType.FLOAT
