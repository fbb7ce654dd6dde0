"""Programs that were written against earlier releases keep working. Never shorten the lists that these tests read."""

import importlib
import json
from dataclasses import replace
from pathlib import Path

import onnx
import pytest
import torch

import swin_deploy
from swin_deploy.values import results
from swin_deploy.values.measures import sqnr
from swin_deploy.values.options import Batch, CalibrationOptions
from tests.models import eager, load, noise, run_graph, small_swin
from tests.processes import LEAN, python

HERE = Path(__file__).parent


def test_every_released_name_still_imports():
    for module, names in json.loads((HERE / "released-names.json").read_text()).items():
        found = importlib.import_module(module)
        assert [name for name in names.split() if not hasattr(found, name)] == [], module


def test_every_released_module_still_imports():
    names = (HERE / "released-modules.txt").read_text().split()
    assert all(importlib.import_module(name) for name in names if not name.endswith(("__main__", "triton_images")))


def test_an_old_path_gives_the_same_module():
    assert importlib.import_module("swin_deploy.results") is results
    assert results.__spec__.name == "swin_deploy.values.results"
    code = "import swin_deploy as s; from swin_deploy import spec; print(s.results.Status, spec.INPUT_NAME)"
    assert python(code).stdout == f"{results.Status} pixel_values\n"


def test_the_gates_released_names_need_no_torch():
    code = "from swin_deploy.parity.gate import MIN_SQNR, bundle_paths, compare_with_eager; print(MIN_SQNR['int8'])"
    assert python(LEAN + code).stdout == "15.0\n"


@pytest.mark.parametrize(("kind", "least"), [("float", 100), ("bias column", 100), ("fused", 25), ("qdq", 20)])
def test_writing_a_graph_step_by_step(kind, least, photos):
    from swin_deploy.calibration.calibrate import calibrate
    from swin_deploy.calibration.qdq import QdqLayers
    from swin_deploy.exporters.bias_column import BiasColumnLayers
    from swin_deploy.exporters.fused import FusedLayers
    from swin_deploy.exporters.graph import emit, signature_of
    from swin_deploy.exporters.layers import FloatLayers
    from swin_deploy.exporters.simplify import simplify
    from swin_deploy.static.model import pin

    model = small_swin()
    checkpoint = load(model)
    static = pin(checkpoint.spec, checkpoint.weights, (32, 32))
    signature = signature_of(static, Batch(2, 2, 2), "logits", "float32")
    options = CalibrationOptions.take({"calibration_data": photos / "0"})
    layers = {
        "float": lambda: FloatLayers(static, "slices"),
        "bias column": lambda: BiasColumnLayers(static, "gather"),
        "fused": lambda: FusedLayers(static, False),
        "qdq": lambda: QdqLayers(static, "gather", calibrate(checkpoint, signature, options)),
    }[kind]()
    graph = simplify(emit(layers, signature))
    onnx.checker.check_model(graph, full_check=True)
    x = noise((32, 32))
    assert sqnr(eager(model, x), run_graph(graph, x)["logits"]) >= least


def test_a_static_swin_is_written_as_the_caller_changed_it():
    from swin_deploy.exporters.graph import emit, signature_of
    from swin_deploy.exporters.layers import FloatLayers
    from swin_deploy.static.model import pin

    model = small_swin()
    checkpoint = load(model)
    static = pin(checkpoint.spec, checkpoint.weights, (32, 32))
    changed = {name: 0 * static.weights[name] for name in ("stage1.block1.position_bias", "head.bias")}
    static = replace(static, weights=static.weights | changed)
    model.layers[0].blocks[0].attn.relative_position_bias_table.data.zero_()
    model.head.fc.bias.data.zero_()
    graph = emit(FloatLayers(static, "gather"), signature_of(static, Batch(2, 2, 2), "logits", "float32"))
    x = noise((32, 32))
    assert sqnr(eager(model, x), run_graph(graph, x)["logits"]) >= 100


def test_converting_a_graph_to_fp16(bundles):
    from swin_deploy.exporters.fp16 import to_fp16
    from swin_deploy.images.feed import Feed
    from swin_deploy.runners.probes import measure_peaks

    bundle = bundles()
    graph = onnx.load(bundle.path / "model.onnx")
    feed = Feed.of(None, bundle.manifest.signature, bundle.manifest.preprocessing)
    halved, kept = to_fp16(graph, measure_peaks(graph, onnx.TensorProto.FLOAT, [feed]))
    x = noise((32, 32))
    assert kept == []
    assert halved.ByteSize() < 0.7 * graph.ByteSize()
    assert 45 < sqnr(run_graph(graph, x)["logits"], run_graph(halved, x)["logits"]) < 90


def test_simulating_and_comparing_a_checkpoint(bundles, checkpoint_file):
    from swin_deploy.calibration.simulate import Simulator
    from swin_deploy.images.feed import Feed
    from swin_deploy.parity.blocks import compare_blocks

    checkpoint = load(checkpoint_file)
    x = noise((32, 32), 1)
    assert sqnr(eager(small_swin(), x), Simulator(checkpoint, True).run(x, {})["logits"]) >= 100
    bundle = bundles("int8")
    feed = Feed.of(None, bundle.manifest.signature, bundle.manifest.preprocessing)
    blocks, _ = compare_blocks(bundle, checkpoint, feed, 10, True)
    assert [block.name for block in blocks][:2] == ["stem", "stage1.block1"]
    assert sum(block.cost for block in blocks) == pytest.approx(100)


def test_a_bare_swin_is_stored_in_the_oldest_format_that_describes_it(tmp_path):
    torch.manual_seed(0)
    assert swin_deploy.export(small_swin(), tmp_path, precision="int8").manifest.format_version == 1
