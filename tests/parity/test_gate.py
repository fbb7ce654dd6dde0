"""Planted faults must fail the gate at every precision, and sound models must pass it."""

import pickle
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest

import swin_deploy
from swin_deploy.bundle.store import Bundle, seal
from swin_deploy.kernels import instruction_set
from tests.faults import plant_in_every_graph
from tests.models import small_swin


def plant(monkeypatch, fault):
    plant_in_every_graph(monkeypatch, fault, ["stage1.merge" if "merge" in fault else "stage1.block2"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "precision"),
    [
        ("dropped mask", "int8"),
        ("shift off by one", "fp16"),
        ("transposed bias", "fp32"),
        ("swapped merge order", "int8"),
    ],
)
def test_a_fault_fails_and_nothing_is_published(fault, precision, checkpoint_file, tmp_path, monkeypatch, cli):
    plant(monkeypatch, fault)
    options = ("--model", checkpoint_file, "--size", 32, "--precision", precision, "--output", tmp_path / "bundle")
    message = cli("-q", "export", *options, "--min-sqnr", 15, status=1).stderr
    assert "Parity failed. FP32 graph, ONNX Runtime CPU: logits has" in message
    assert "guess" not in message
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_scaling_the_head_changes_no_verdict(precision, tmp_path, monkeypatch):
    model = small_swin()
    before = swin_deploy.export(model, tmp_path / "before", precision=precision).manifest.parity
    for parameter in model.head.fc.parameters():
        parameter.data *= 100
    after = swin_deploy.export(model, tmp_path / "after", precision=precision).manifest.parity
    scores = [
        [stage.sqnr for stage in report.stages if stage.sqnr and stage.check != "blocks"] for report in (before, after)
    ]
    np.testing.assert_allclose(*scores, atol=6)
    plant(monkeypatch, "dropped mask")
    with pytest.raises(swin_deploy.GateError):
        swin_deploy.export(model, tmp_path / "faulty", precision=precision)


def test_the_gate_says_what_it_ran_on(bundles, photos):
    report = bundles("int8").manifest.parity
    assert report.data == "8 seeded synthetic images"
    assert report.reference.startswith("timm ")
    assert [stage.name for stage in report.stages] == [
        "FP32 graph, ONNX Runtime CPU",
        "INT8 graph, standard operators, each block",
        "INT8 graph, fused kernels, each block",
        "INT8 graph, standard operators",
        "INT8 graph, fused kernels",
    ]
    assert bundles(check_data=photos).manifest.parity.data == f"12 images from {photos.name}"


def test_a_live_wrapper_that_computes_more_fails_the_gate(tmp_path):
    model = small_swin()
    model.register_forward_hook(lambda module, inputs, logits: logits.sigmoid())
    with pytest.raises(swin_deploy.GateError, match="computes more than a Swin") as caught:
        swin_deploy.export(model, tmp_path, min_sqnr=-20)
    assert "guess" not in str(caught.value)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy), copy.report) == (type(caught.value), str(caught.value), caught.value.report)


def test_verify_holds_an_fp32_graph_to_80_db_whatever_the_limit(bundles, photos, tmp_path):
    bundle = bundles(min_sqnr=15)
    folder = shutil.copytree(bundle, tmp_path / "bundle")
    model = onnx.load(folder / "model.onnx")
    (bias,) = (tensor for tensor in model.graph.initializer if tensor.name == "head.bias")
    bias.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(bias) * 1.01, bias.name))
    onnx.save(model, folder / "model.onnx")
    seal(Bundle(folder, bundle.manifest))
    paths = ["graph", "kernels"][: 1 + bool(instruction_set())]
    assert [(s.check, s.path) for s in swin_deploy.verify(folder).failures] == [("samples", path) for path in paths]
    failures = swin_deploy.verify(folder, photos, min_sqnr=1).failures
    assert {(s.check, s.path) for s in failures} == {(c, p) for c in ("samples", "blocks", "outputs") for p in paths}


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "batch"), [("fp16", "1024"), ("fp32", "512:1024:1024")])
def test_the_gates_batches_do_not_follow_the_bundles(precision, batch, tmp_path, monkeypatch):
    rows, run = [], onnxruntime.InferenceSession.run

    def counted(session, names, inputs):
        rows.append(len(inputs["pixel_values"]))
        return run(session, names, inputs)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", counted)
    bundle = swin_deploy.export(small_swin(size=64), tmp_path, precision=precision, batch=batch)
    assert swin_deploy.verify(bundle).passed
    assert max(rows) == 5
    assert "To bound memory" in bundle.manifest.parity.notes[0]
    assert swin_deploy.load(bundle).run(np.zeros((1024, 3, 64, 64), "float32"))["logits"].shape == (1024, 10)


def test_export_leaves_a_live_module_as_it_was(tmp_path):
    model = small_swin().train()
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    swin_deploy.export(model, tmp_path, precision="int8")
    assert model.training
    assert all(tensor.equal(before[key]) for key, tensor in model.state_dict().items())
