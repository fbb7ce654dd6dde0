"""The attention kernel by itself, on biases and masks of each structure that it treats differently."""

import numpy as np
import onnx
import pytest
import torch
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info

from swin_deploy.kernels import DOMAIN
from swin_deploy.kernels.contract import OPERATORS, PANEL
from swin_deploy.making.parts.base import EXACT
from swin_deploy.making.parts.kinds.window_attention import MeasuredAttention
from swin_deploy.making.swin.weights import Linear
from swin_deploy.serving.runners.onnxruntime import open_session
from swin_deploy.support.sqnr import sqnr
from tests.kernels.cases import needs_kernels

pytestmark = needs_kernels
HEADS, WIDTH = 2, 32
LIMITS = {"Float": 110, "Half": 60}


def relative_bias(window, random):
    places = np.indices(window).reshape(len(window), -1)
    table = random.normal(size=(HEADS, *(2 * side - 1 for side in window)))
    return table[:, *(places[:, :, None] - places[:, None])].astype(np.float32)


def shift_mask(window, value):
    regions = np.zeros(window, int)
    for axis, (side, places) in enumerate(zip(window, np.indices(window), strict=True)):
        regions += (places > side // 2) << axis
    return np.where(regions.reshape(-1, 1) == regions.ravel(), 0, value).astype(np.float32)


def attention(bias, mask, sharpness=1.0):
    """Two windows, of which the second is masked. Its weights are exact in float16."""
    random = np.random.default_rng(0)
    qkv, projection = (random.normal(0, 0.125, (rows, WIDTH)).astype(np.float16) for rows in (3 * WIDTH, WIDTH))
    qkv[:WIDTH] *= sharpness
    slots = np.arange(2 * len(mask), dtype=np.int32)
    geometry = {"gather": slots, "scatter": slots, "masks": np.stack([np.zeros_like(mask), mask]), "kinds": slots[:2]}
    layers = (Linear("", weight.astype(np.float32), None) for weight in (qkv, projection))
    return MeasuredAttention(name="", qkv=next(layers), projection=next(layers), position_bias=bias, geometry=geometry)


def session_of(part, prefix, fed=(), threads=1):
    """`fed` names the tensors that a run may replace."""
    by_head = part.qkv.weight.reshape(3, HEADS, -1, WIDTH).swapaxes(0, 1).reshape(-1, WIDTH)
    tensors = dict.fromkeys(OPERATORS[f"{prefix}WindowAttention"].tensors, np.zeros(1, np.float32))
    tensors |= part.geometry | {"position_bias": part.position_bias}
    for name, weight in (("qkv", by_head), ("proj", part.projection.weight)):
        panels = weight.reshape(-1, PANEL, WIDTH).swapaxes(1, 2)
        tensors[f"{name}.weight"] = panels.astype(np.float16 if prefix == "Half" else np.float32)
        tensors[f"{name}.bias"] = np.zeros(len(weight), np.float32)
    settings = {"version": 1, "size": 0, "epsilon": 0.0, "slope": 1.0, "adds": 0, "norm": 0}
    node = make_node(f"{prefix}WindowAttention", list(tensors), ["y"], domain=DOMAIN, **settings)
    y, *inputs = (make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in ("y", "x", *fed))
    constants = [onnx.numpy_helper.from_array(array, name) for name, array in tensors.items() if name != "x"]
    graph = make_graph([node], "attention", inputs, [y], constants)
    model = make_model(graph, opset_imports=[make_opsetid("", 17), make_opsetid(DOMAIN, 1)], ir_version=8)
    return open_session(model.SerializeToString(), threads=threads, fused=True)


def tokens_for(part):
    return np.random.default_rng(1).normal(size=(1, len(part.geometry["gather"]), WIDTH)).astype(np.float32)


def assert_matches(part, session, limit, **feeds):
    x = tokens_for(part)
    (y,) = session.run(None, {"x": x, **feeds})
    wanted = part.compute({"x": torch.from_numpy(x)}, EXACT).numpy()
    for window in np.split(np.arange(x.shape[1]), 2):
        assert sqnr(wanted[:, window], y[:, window]) >= limit


@pytest.mark.parametrize("prefix", LIMITS)
@pytest.mark.parametrize("window", [(7, 7), (3, 11), (13, 13), (3, 7, 7)], ids=str)
def test_each_structure_of_bias_and_mask(window, prefix, every_isa):
    random = np.random.default_rng(0)
    bias = relative_bias(window, random)
    almost_relative = bias.copy()
    almost_relative[-1, -1, -1] += 5
    leaky = shift_mask(window, -100)
    leaky[-1, 0] = 3
    first_keys_hidden = np.zeros_like(leaky)
    first_keys_hidden[: len(leaky) // 2] = -np.inf
    parts = [
        *(attention(bias, shift_mask(window, value)) for value in (-100, -np.inf, -2)),
        attention(almost_relative, leaky),
        attention(random.normal(size=bias.shape).astype(np.float32), first_keys_hidden),
    ]
    for _ in every_isa():
        for part in parts:
            assert_matches(part, session_of(part, prefix), LIMITS[prefix])


@pytest.mark.parametrize("source", ["product", "bias"])
def test_a_finite_mask_does_not_hide_a_key_whose_score_makes_up_for_it(source, every_isa):
    window = (9, 9)
    bias = relative_bias(window, np.random.default_rng(0)) * (50 if source == "bias" else 1)
    sharpness = 32 if source == "product" else 1
    part, hidden = (attention(bias, shift_mask(window, value), sharpness) for value in (-100, -np.inf))
    x = {"x": torch.from_numpy(tokens_for(part))}
    assert sqnr(part.compute(x, EXACT).numpy(), hidden.compute(x, EXACT).numpy()) < 30
    for _ in every_isa():
        assert_matches(part, session_of(part, "Float"), 90)


@pytest.mark.parametrize("name", ["position_bias", "masks"])
def test_a_bias_or_a_mask_that_changes_between_runs_is_read_again(name):
    window = (9, 9)
    bias, other_bias = (relative_bias(window, np.random.default_rng(seed)) for seed in (0, 1))
    mask = shift_mask(window, -100)
    first = attention(bias, mask)
    session = session_of(first, "Float", fed=[name])
    assert_matches(first, session, LIMITS["Float"])
    second = attention(other_bias, mask) if name == "position_bias" else attention(bias, mask[::-1, ::-1])
    fed = (second.geometry | {"position_bias": second.position_bias})[name]
    assert_matches(second, session, LIMITS["Float"], **{name: fed})


def test_open_sessions_that_differ_in_one_value_share_nothing():
    window = (6, 6)
    bias = relative_bias(window, np.random.default_rng(0))
    parts = [attention(bias.copy(), shift_mask(window, -100)) for _ in range(3)]
    parts[1].position_bias[0, 3, 4] += 5
    parts[2].projection.weight[5, 6] += 1
    for part, session in [(part, session_of(part, "Half")) for part in parts]:
        assert_matches(part, session, LIMITS["Half"])


@pytest.mark.parametrize("prefix", LIMITS)
def test_a_large_window_is_shared_among_threads_with_equal_results(prefix):
    window = (5, 7, 7)
    part = attention(relative_bias(window, np.random.default_rng(0)), shift_mask(window, -100))
    alone, *others = (session_of(part, prefix, threads=n).run(None, {"x": tokens_for(part)}) for n in (1, 3, 16, 64))
    for result in others:
        np.testing.assert_array_equal(result, alone)
