"""Planted faults must fail the gate at every precision, and sound models must pass it."""

from dataclasses import replace

import numpy as np
import pytest

import swin_deploy
from swin_deploy.pipeline import export as pipeline
from swin_deploy.static.model import pin
from tests.models import small_swin


def with_windows(static, **changes):
    blocks = static.stages[0]
    return replace(
        static,
        stages=((blocks[0], replace(blocks[1], windows=replace(blocks[1].windows, **changes))), *static.stages[1:]),
    )


def swapped_merge(static):
    weight = static.weights["stage1.merge.reduction.weight"]
    swapped = weight.reshape(len(weight), 4, -1)[:, [0, 2, 1, 3]].reshape(weight.shape)
    return replace(static, weights=static.weights | {"stage1.merge.reduction.weight": swapped})


FAULTS = {
    "wrong shift": lambda static: with_windows(static, shift=(1, 1)),
    "dropped mask": lambda static: with_windows(static, mask_value=0.0),
    "swapped merge order": swapped_merge,
}


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_and_nothing_is_published(fault, precision, checkpoint_file, tmp_path, monkeypatch, cli):
    monkeypatch.setattr(pipeline, "pin", lambda *arguments: FAULTS[fault](pin(*arguments)))
    options = ("--model", checkpoint_file, "--size", 32, "--precision", precision, "--output", tmp_path / "bundle")
    assert "Parity failed. FP32 graph" in cli("export", *options, status=1).stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_scaling_the_head_changes_no_verdict(precision, tmp_path, monkeypatch):
    model = small_swin()
    before = swin_deploy.export(model, tmp_path / "before", precision=precision).manifest.parity
    for parameter in model.head.fc.parameters():
        parameter.data *= 100
    after = swin_deploy.export(model, tmp_path / "after", precision=precision).manifest.parity
    scores = [[stage.sqnr for stage in report.stages if stage.sqnr] for report in (before, after)]
    np.testing.assert_allclose(*scores, atol=6)
    monkeypatch.setattr(pipeline, "pin", lambda *arguments: FAULTS["dropped mask"](pin(*arguments)))
    with pytest.raises(swin_deploy.GateError):
        swin_deploy.export(model, tmp_path / "faulty", precision=precision)


def test_the_gate_says_what_it_ran_on(bundles, photos):
    report = bundles("int8").manifest.parity
    assert report.data == "8 seeded synthetic images"
    assert report.reference.startswith("timm ")
    assert [stage.name for stage in report.stages] == [
        "FP32 graph, ONNX Runtime CPU",
        "INT8 graph, standard operators",
        "INT8 graph, fused kernels",
    ]
    assert bundles(check_data=photos).manifest.parity.data == f"12 images from {photos}"


def test_a_live_wrapper_that_computes_more_fails_the_gate(tmp_path):
    model = small_swin()
    model.register_forward_hook(lambda module, inputs, logits: logits.sigmoid())
    with pytest.raises(swin_deploy.GateError):
        swin_deploy.export(model, tmp_path)


def test_export_leaves_a_live_module_as_it_was(tmp_path):
    model = small_swin().train()
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    swin_deploy.export(model, tmp_path, precision="int8")
    assert model.training
    assert all(tensor.equal(before[key]) for key, tensor in model.state_dict().items())
