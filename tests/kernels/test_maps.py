"""Each algorithm for maps and volumes, alone in a graph, at the shapes that choose it and that leave it ragged."""

import numpy as np
import onnx
import pytest
import torch
from onnx.helper import make_attribute, make_graph, make_model, make_node, make_opsetid, make_tensor_value_info

from swin_deploy.exporters.packing import integer_weights, pack_linear
from swin_deploy.kernels.contract import DOMAIN, OPERATORS, PANEL
from swin_deploy.serving.runners.onnxruntime import open_session
from swin_deploy.support.sqnr import sqnr
from tests.kernels.cases import needs_kernels

pytestmark = needs_kernels


def run_node(operator, x, *constants, threads=1, **settings):
    names = [f"constant{index}" for index in range(len(constants))]
    settings = {"version": 1, "size": 0, "epsilon": 1e-5, "slope": 1.0} | settings
    results = OPERATORS[operator].results
    node = make_node(operator, ["x", *names], results, domain=DOMAIN)
    node.attribute.extend(make_attribute(*entry) for entry in settings.items())
    ends = [[make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in end] for end in (["x"], results)]
    graph = make_graph([node], "one", *ends, list(map(onnx.numpy_helper.from_array, constants, names)))
    model = make_model(graph, opset_imports=[make_opsetid("", 17), make_opsetid(DOMAIN, 1)], ir_version=8)
    session = open_session(model.SerializeToString(), threads=threads, fused=True, optimise=False)
    session.run(None, {"x": x})  # The first run counts the threads.
    outputs = session.run(None, {"x": x})
    return outputs if outputs[1:] else outputs[0]


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def stored(prefix, weight, bias):
    """A layer's tensors, and the weights that they stand for."""
    outputs, inputs = weight.shape
    if not prefix:
        packed = pack_linear(weight, bias)
        integers, scale = integer_weights(weight)
        return [packed.weight, packed.scale, packed.bias, packed.sums], (integers * scale[:, None])[:outputs, :inputs]
    weight = weight.astype(np.float16 if prefix == "Half" else np.float32)
    missing = -outputs % PANEL
    panels = np.pad(weight, [(0, missing), (0, 0)]).reshape(-1, PANEL, inputs).swapaxes(1, 2)
    return [np.ascontiguousarray(panels), np.pad(bias, (0, missing))], weight.astype(np.float32)


# The map's sides, the channels of x and of a joined map, the outputs, and each axis's (side, stride, pad).
SAME = (3, 1, 1)
CONVOLUTIONS = {
    "Winograd, a lone vector": ((21, 22), (41, 0), 21, [SAME] * 2),
    "Winograd, joined over two groups": ((19, 23), (190, 203), 50, [SAME] * 2),
    "Winograd, blocks of a volume": ((31, 9, 30), (7, 17), 17, [SAME] * 3),
    "Winograd, a small volume": ((5, 9, 10), (70, 0), 100, [SAME] * 3),
    "Winograd, slices with a stride": ((12, 9, 10), (16, 0), 16, [(5, 2, 1), SAME, SAME]),
    "Winograd or AMX, each slice alone": ((3, 12, 13), (17, 0), 18, [(1, 1, 0), SAME, SAME]),
    "direct": ((9, 301), (3, 0), 70, [(7, 2, 3)] * 2),
    "direct, joined volumes": ((5, 6, 9), (1, 2), 48, [SAME] * 3),
    "gathered, joined": ((7, 9), (21, 5), 35, [(3, 2, 1)] * 2),
    "gathered, thin patches": ((5, 9, 14), (3, 0), 96, [(2, 2, 0), (4, 4, 0), (4, 4, 0)]),
    "gathered, one voxel": ((3, 7, 9), (21, 19), 35, [(1, 1, 0)] * 3),
}


LIMITS = [("", 35), ("Half", 58), ("Float", 110)]


def convolution(prefix, whole, outputs, axes):
    """A seeded layer's tensors, its settings, and what it makes of a map in PyTorch."""
    filter_sides, strides, pads = zip(*axes, strict=True)
    weight = noise(outputs, *filter_sides[-2:], *filter_sides[:-2], whole.shape[-1])
    tensors, matrix = stored(prefix, weight.reshape(outputs, -1), noise(outputs))
    filters = torch.from_numpy(matrix.reshape(weight.shape)).movedim((1, 2, -1), (-2, -1, 1))
    convolve = torch.nn.functional.conv2d if len(axes) == 2 else torch.nn.functional.conv3d
    planes = convolve(torch.from_numpy(whole).movedim(-1, 1), filters, torch.from_numpy(noise(outputs)), strides, pads)
    names = ["side", "stride", "pad", "depth_side", "depth_stride", "depth_pad"]
    settings = {"outputs": outputs, "shuffle": 1} | dict(zip(names, axes[-1] + axes[0], strict=True))
    return tensors, settings, planes.movedim(1, -1).numpy()


def sloped(x, slope):
    return np.where(x < 0, slope * x, x)


def factors_for(x):
    return noise(len(x), 3, *[1] * (x.ndim - 3), x.shape[-1])


def rescaled(x, factors):
    mean, scale, bias = np.split(factors, 3, 1)
    return (x - mean) * scale + bias


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize(("prefix", "limit"), LIMITS)
def test_a_convolution_matches_pytorch_with_the_same_bits_on_any_threads(name, prefix, limit, every_isa):
    sides, (channels, more), outputs, axes = CONVOLUTIONS[name]
    whole = noise(2, *sides, channels + more)
    tensors, settings, y = convolution(prefix, whole, outputs, axes)
    residual = noise(*y.shape)
    settings |= {"adds": 1, "slope": 0.25}
    x, joined = map(np.ascontiguousarray, np.split(whole, [channels], -1))
    operator, inputs = ("JoinedConvolution", [joined, residual]) if more else ("Convolution", [residual])
    for isa in every_isa():
        alone, shared = (run_node(prefix + operator, x, *tensors, *inputs, threads=n, **settings) for n in (1, 5))
        assert sqnr(sloped(y + residual, 0.25), alone) >= limit, isa
        np.testing.assert_array_equal(alone, shared, isa)


def assert_rescales_and_measures(case, prefix, limit, every_isa):
    sides, (channels, more), outputs, axes = case
    x, joined = noise(2, *sides, channels), noise(2, *sides, more)
    factors = factors_for(x)
    whole = np.concatenate([sloped(rescaled(x, factors), np.float32(0.25)), joined], -1)
    tensors, settings, wanted = convolution(prefix, whole, outputs, axes)
    gain, bias = noise(2, outputs)
    groups = 2 if outputs % 2 == 0 else outputs
    settings |= {"adds": 0, "joins": int(more > 0), "rescales": 1, "groups": groups}

    def run(images, threads):
        inputs = [joined[images], noise(1), factors[images], np.float32([0.25]), gain, bias]
        return run_node(f"{prefix}MeasuringConvolution", x[images], *tensors, *inputs, threads=threads, **settings)

    for isa in every_isa():
        y, found = run(slice(None), threads=1)
        assert sqnr(wanted, y) >= limit, isa
        normed = torch.group_norm(torch.from_numpy(y).double().movedim(-1, 1), groups).movedim(1, -1).numpy()
        assert sqnr(normed * gain + bias, rescaled(y, found)) >= 120, isa
        np.testing.assert_equal(run(slice(1, 2), threads=5), [y[1:], found[1:]], isa)


@pytest.mark.parametrize(
    "name",
    ["Winograd, a lone vector", "Winograd or AMX, each slice alone", "direct, joined volumes", "gathered, one voxel"],
)
def test_a_convolution_rescales_its_input_and_measures_its_result(name, every_isa):
    assert_rescales_and_measures(CONVOLUTIONS[name], *LIMITS[0], every_isa)


# From 65,536 pixels on, a result is measured while it is written.
LARGE_CONVOLUTIONS = {
    "Winograd, large": ((257, 258), (17, 3), 18, [SAME] * 2),
    "Winograd, a large volume": ((37, 41, 45), (17, 0), 17, [SAME] * 3),
    "direct, large": ((37, 41, 45), (1, 0), 50, [SAME] * 3),
    "gathered, large": ((257, 258), (17, 19), 100, [(1, 1, 0)] * 2),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", CONVOLUTIONS | LARGE_CONVOLUTIONS)
@pytest.mark.parametrize(("prefix", "limit"), LIMITS)
def test_every_algorithm_rescales_and_measures(name, prefix, limit, every_isa):
    assert_rescales_and_measures((CONVOLUTIONS | LARGE_CONVOLUTIONS)[name], prefix, limit, every_isa)


def test_factors_that_do_not_fit_are_refused():
    x = noise(2, 3, 4, 5)
    with pytest.raises(Exception, match="the factors have the wrong shape"):
        run_node("Rescale", x, factors_for(x[:1]), noise(1), noise(1), adds=0, rescales_residual=0)


@pytest.mark.parametrize(("prefix", "limit"), [("", 75), ("Half", 110)])
def test_a_convolution_to_planes_matches_pytorch_across_its_patches(prefix, limit, every_isa):
    x = noise(2, 19, 203, 19)
    tensors, _, y = convolution(prefix, x, 9, [SAME] * 2)
    for isa in every_isa():
        planes = run_node(f"{prefix}ConvolutionToPlanes", x, *tensors, threads=3, outputs=9, side=3, slope=0.25)
        assert sqnr(np.moveaxis(sloped(y, 0.25), -1, 1), planes) >= limit, isa


@pytest.mark.parametrize("prefix", ["", "Float"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_convolution_to_planes_turns_no_nan_or_infinity_into_a_number(prefix, bad, every_isa):
    x = noise(2, 5, 20, 19)
    tensors, _, y = convolution(prefix, x, 3, [SAME] * 2)
    x[0, 2, 9, 4] = bad
    for isa in every_isa():
        planes = run_node(f"{prefix}ConvolutionToPlanes", x, *tensors, outputs=3, side=3)
        assert not np.isfinite(planes[0, :, 1:4, 8:11]).any(), isa
        assert sqnr(np.moveaxis(y[1], -1, 0), planes[1]) >= 75, isa


@pytest.mark.parametrize("prefix", ["", "Half", "Float"])
def test_a_thin_layer_does_not_round_its_input(prefix, every_isa):
    x, residual = noise(2, 13, 11, 48), noise(2, 13, 11, 14)
    tensors, matrix = stored(prefix, noise(14, 48), noise(14))
    settings = {"outputs": 14, "adds": 1, "slope": 0.0, "activation": 0, "norm": 0}
    for isa in every_isa():
        y = run_node(f"{prefix}Linear", x, *tensors, residual, noise(1), noise(1), **settings)
        assert sqnr(np.maximum(x @ matrix.T + noise(14) + residual, 0), y) >= 120, isa


@pytest.mark.parametrize(
    ("shape", "order"),
    [
        ((2, 17, 19, 21), (0, 3, 1, 2)),
        ((2, 70, 5, 61), (0, 2, 3, 1)),
        ((67, 1, 3, 300), (2, 1, 0, 3)),
        ((2, 3, 4, 5, 6, 7), (4, 2, 5, 0, 3, 1)),
        ((1, 9, 1), (2, 1, 0)),
        ((1, 1), (1, 0)),
        ((1, 512, 496, 17), (0, 3, 1, 2)),  # This one is streamed past the cache.
    ],
)
def test_a_transpose_is_numpys(shape, order, every_isa):
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    digits = int("".join(str(axis + 1) for axis in order))
    for isa in every_isa():
        assert np.array_equal(run_node("Transposition", x, order=digits, threads=3), x.transpose(order)), isa


@pytest.mark.parametrize("digits", [12, 1234, 113, 120])
def test_an_order_that_does_not_fit_is_refused(digits):
    with pytest.raises(Exception, match="the order does not fit x"):
        run_node("Transposition", noise(2, 3, 4), order=digits)


@pytest.mark.parametrize("classes", [1, 12, 37])
def test_a_short_softmax_keeps_tiny_shares_zeros_and_nans(classes, every_isa):
    x = 12 * noise(3, 50, classes)
    x[0, 0, 0], x[0, 1], x[1, 2, -1], x[2, 3, 0] = -np.inf, -np.inf, np.nan, np.inf
    wanted = torch.from_numpy(x).softmax(-1).numpy()
    for isa in every_isa():
        np.testing.assert_allclose(run_node("ShortSoftmax", x), wanted, rtol=2e-5, atol=1e-37, err_msg=isa)


def test_a_group_norm_loses_no_digits_to_a_large_mean_or_a_first_outlier(every_isa):
    x = noise(2, 30, 31, 21) + np.float32(1000)
    x[1, 0, 0] = -500
    wanted = torch.group_norm(torch.from_numpy(x).double().movedim(-1, 1), 7).movedim(1, -1).numpy()
    vectors = [np.ones(21, np.float32), np.zeros(21, np.float32)]
    for isa in every_isa():
        y = run_node("GroupNorm", x, *vectors, noise(1), adds=0, groups=7)
        np.testing.assert_allclose(y, wanted, atol=1e-4, rtol=1e-5, err_msg=isa)
