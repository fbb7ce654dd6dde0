import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import swin_deploy
from swin_deploy.bundle.signature import Batch, Signature
from swin_deploy.calibration.calibrate import calibrate_model
from swin_deploy.calibration.clipping import choose_range
from swin_deploy.calibration.qdq import QdqLinears
from swin_deploy.calibration.simulate import Simulation
from swin_deploy.calibration.statistics import Extremes, Histogram
from swin_deploy.errors import InputError
from swin_deploy.images.feed import Feed
from swin_deploy.making.options import CalibrationOptions
from swin_deploy.making.parts.writing import Style
from swin_deploy.support.sqnr import sqnr
from tests.models import graph_of, load, model_of, randomised, run_graph, small_swin

INT8 = {"backend": "tensorrt", "precision": "int8", "engine": "none"}


def signature(size=(32, 32)):
    return Signature("float32", 3, size, Batch(), {"logits": (10,)})


def calibrated(checkpoint, photos, size=(32, 32), **options):
    model = model_of(checkpoint, size, batch=Batch())
    return calibrate_model(
        model, CalibrationOptions.take(options), Feed.of(photos, model.signature, model.preprocessing)
    )


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
def test_the_graph_computes_what_calibration_simulated(version, photos):
    """With few INT8 layers at a time, no rounding flip hides a wrong fold of smoothing, shift or correction."""
    checkpoint = load(small_swin(version, size=(36, 44)))
    result = calibrated(checkpoint, photos, (36, 44))
    loaded = model_of(checkpoint, (36, 44))
    model = Simulation(loaded.submodules, loaded.surroundings)
    x = next(Feed.of(photos, signature((36, 44)), checkpoint.spec.preprocessing).singles(""))
    for kinds in (("qkv",), ("proj",), ("fc1",), ("fc2",), ("reduction",), ("qkv", "proj")):
        chosen = [
            name
            for name in result.layers
            if name.endswith(kinds) and name.startswith(("stage1.block2", "stage1.merge"))
        ]
        graph = graph_of(checkpoint, (36, 44), style=Style(QdqLinears({name: result.layers[name] for name in chosen})))
        simulated = model.run(x.eager_input, {name: model.quantised(name, result.layers[name]) for name in chosen})
        exact = model.run(x.eager_input, {})["logits"]
        assert (
            sqnr(simulated["logits"], run_graph(graph, x.eager_input)["logits"]) > sqnr(exact, simulated["logits"]) + 6
        )


@pytest.mark.slow
@pytest.mark.parametrize("opset", [17, 19])
def test_qdq_is_symmetric_with_per_channel_weights(opset, bundles, photos):
    model = onnx.load(bundles(**INT8, opset=opset, calibration_data=photos).path / "model.onnx")
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    nodes = [node for node in model.graph.node if node.op_type == "DequantizeLinear"]
    assert model.opset_import[0].version == opset
    assert len(nodes) == 17 + 25
    for data, scale, zero in (node.input for node in nodes):
        assert constants[zero].dtype == np.int8
        assert not constants[zero].any()
        assert constants[scale].dtype == (np.float32 if opset == 17 else np.float16)
        assert constants[scale].shape == (constants[data].shape[1:] if data in constants else ())


@pytest.mark.slow
@pytest.mark.parametrize("method", ["max", "percentile", "entropy", "search"])
def test_every_method_gives_a_good_model(method, photos):
    result = calibrated(load(small_swin()), photos, calibration_method=method)
    assert result.held_out_sqnr >= 25
    assert not result.fp16_layers


def histogram_of(values, gradient=None):
    extremes = Extremes()
    extremes.add(values)
    histogram = Histogram(extremes, np.ones(1, np.float32))
    histogram.add(values, gradient)
    return histogram


def test_ranges():
    values = torch.randn(200_000, 1, generator=torch.Generator().manual_seed(0))
    values[0] = 40
    limits = {m: 127 * choose_range(histogram_of(values), m, False)[0] for m in ("max", "percentile", "entropy")}
    assert limits["max"] == pytest.approx(40, rel=0.01)
    assert limits["percentile"] == pytest.approx(3.9, rel=0.05)
    assert 3 < limits["entropy"] < 8
    # The search clips the outlier only if the outputs do not depend on it.
    gradient = torch.ones_like(values)
    for weight, low, high in ((0, 3, 5), (100, 38, 41)):
        gradient[0] = weight
        assert low < 127 * choose_range(histogram_of(values, gradient), "search", False)[0] < high


def test_gelu_uses_the_whole_range():
    values = torch.nn.functional.gelu(torch.linspace(-6, 6, 10001))[:, None]
    scale, shift = choose_range(histogram_of(values), "max", True)
    integers = (values / scale).round() - shift
    assert -128 <= integers.min() <= -127
    assert 125 <= integers.max() <= 127


@pytest.mark.slow
def test_fallback_keeps_the_fewest_layers_that_meet_the_limit(photos):
    model = small_swin()
    # One huge, constant channel that the layer ignores spoils its input scale, beyond what smoothing can mend.
    block = model.layers[1].blocks[0]
    block.norm2.bias.data[0], block.mlp.fc1.weight.data[:, 0] = 3e4, 0
    checkpoint = load(model)
    loose = calibrated(checkpoint, photos, calibration_sqnr=0, calibration_method="max")
    strict = calibrated(checkpoint, photos, calibration_sqnr=loose.held_out_sqnr + 3, calibration_method="max")
    assert (loose.fp16_layers, strict.fp16_layers) == ((), ("stage2.block1.fc1",))
    with pytest.raises(swin_deploy.GateError, match="--calibration-sqnr"):
        calibrated(checkpoint, photos, calibration_sqnr=150)


@pytest.mark.slow
def test_the_cache_is_reused_and_refused_for_anything_else(photos, tmp_path):
    path = tmp_path / "scales.json"
    first = swin_deploy.export(small_swin(), tmp_path / "a", **INT8, calibration_data=photos, calibration_cache=path)
    again = swin_deploy.export(small_swin(), tmp_path / "b", **INT8, calibration_cache=path)
    assert first.manifest.files["model.onnx"] == again.manifest.files["model.onnx"]
    stored = path.read_text()
    for model, options, cause in (
        (randomised(small_swin(), seed=1), {}, "another model"),
        (small_swin(), {"size": 64}, "another size"),
        (small_swin(), {"calibration_method": "max"}, "made with --calibration-method search"),
    ):
        with pytest.raises(InputError, match=cause):
            swin_deploy.export(
                model, tmp_path / "c", **INT8, calibration_cache=path, calibration_data=photos, **options
            )
    assert path.read_text() == stored
    for text, cause in (
        (stored[:500], "Cannot parse"),
        (json.dumps(json.loads(stored) | {"fp16_layers": ["no such layer"]}), "damaged"),
        (stored.replace('"shift": 0', '"shift": 999'), "damaged"),
        (json.dumps(json.loads(stored) | {"format_version": 2}), "newer"),
    ):
        path.write_text(text)
        with pytest.raises(InputError, match=cause):
            swin_deploy.export(small_swin(), tmp_path / "c", **INT8, calibration_cache=path)


@pytest.mark.slow
def test_a_cache_stored_in_format_1_still_opens(tmp_path):
    """Never regenerate this fixture: it stands for what users have on disk."""
    tests = Path(__file__).parents[1]
    path = shutil.copy(tests / "calibration/format-1.json", tmp_path)
    bundle = swin_deploy.export(tests / "vectors/mmdet.pth", tmp_path / "b", size=64, **INT8, calibration_cache=path)
    assert bundle.manifest.calibration.images == 12
