"""The block check: a fault in the shipped graph alone fails and names its block, and rounding never does."""

import json
import shutil

import numpy as np
import onnx
import pytest
import torch

import swin_deploy
from swin_deploy.bundle.store import Bundle, seal
from swin_deploy.kernels import instruction_set
from tests.combinations import in_turn
from tests.faults import FAULTS, plant_in_shipped_graph
from tests.models import hf_swin, randomised, small_swin

BUILDS = {
    "fp16": {"precision": "fp16"},
    "int8": {"precision": "int8"},
    "qdq": {"precision": "int8", "backend": "tensorrt", "engine": "none", "calibration_method": "max"},
}


def options_of(build, photos):
    return BUILDS[build] | ({"calibration_data": photos / "0", "calibration_sqnr": 0} if build == "qdq" else {})


def assert_export_names(name, model, folder, **options):
    with pytest.raises(swin_deploy.GateError, match=f"each block: {name} ") as caught:
        swin_deploy.export(model, folder / "bundle", min_sqnr=0, **options)
    first, *others = (stage for stage in caught.value.report.stages if stage.status != "not run")
    assert (first.check, first.status) == ("model", "passed")
    assert {stage.faulty for stage in others if stage.check == "blocks"} == {(name,)}
    assert not list(folder.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "build", "version"), in_turn([*FAULTS, "dropped mask", "transposed bias"], BUILDS, [1, 2])
)
def test_a_fault_in_the_shipped_graph_alone(version, fault, build, photos, tmp_path, monkeypatch):
    name = "stage1.merge" if "merge" in fault else "stage2.block2"
    plant_in_shipped_graph(monkeypatch, fault, [name])
    assert_export_names(name, small_swin(version, size=(44, 52)), tmp_path, **options_of(build, photos))


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["dropped mask"])
def test_a_large_image_does_not_dilute_a_fault(fault, tmp_path, monkeypatch):
    name = "stage1.merge" if "merge" in fault else "stage1.block2"
    plant_in_shipped_graph(monkeypatch, fault, [name])
    monkeypatch.setattr("swin_deploy.images.feed.SYNTHETIC_COUNT", 1)
    monkeypatch.setattr("swin_deploy.serving.runners.samples._COUNT", 1)
    model = small_swin(size=(800, 1344), window=7, embed_dim=16, depths=[2, 1])
    assert_export_names(name, model, tmp_path, precision="int8")


@pytest.mark.slow
@pytest.mark.parametrize(("build", "tensor"), [("int8", "masks"), ("qdq", "offsets")])
def test_verify_finds_a_mask_that_was_lost_after_export(build, tensor, bundles, photos, tmp_path, cli):
    bundle = bundles(**options_of(build, photos))
    assert swin_deploy.verify(bundle, photos).passed
    folder = shutil.copytree(bundle, tmp_path / "bundle")
    model = onnx.load(folder / "model.onnx")
    (stored,) = (t for t in model.graph.initializer if t.name.startswith(f"stage1.block2.{tensor}"))
    array = onnx.numpy_helper.to_array(stored)
    stored.CopyFrom(onnx.numpy_helper.from_array(np.where(array < -50, array + 100, array), stored.name))
    onnx.save(model, folder / "model.onnx")
    seal(Bundle(folder, bundle.manifest))
    report = json.loads(cli("verify", folder, "--data", photos, "--min-sqnr", 0, "--json", status=1).stdout)
    assert report["first_divergence"] == "stage1.block2"


def sharp_v2():
    model = small_swin(2, size=(70, 90), window=8)
    for name, parameter in model.named_parameters():
        if "logit_scale" in name:
            parameter.data.fill_(5)
    return model


def with_outliers():
    model = small_swin(size=(70, 90), window=7)
    model.patch_embed.norm.bias.data[3] = 300
    model.layers[0].blocks[1].norm1.weight.data[5] = 40
    return model


def idle_blocks():
    model = small_swin(2)
    for name, parameter in model.named_parameters():
        if ".norm1." in name or ".norm2." in name:
            torch.nn.init.constant_(parameter, 1e-6 * ("blocks.1" in name))
    return model


def offset_stem():
    model = small_swin()
    model.patch_embed.proj.bias.data += 25
    return model


HONEST = {
    "offset stem": offset_stem,
    "sharp V2": sharp_v2,
    "outliers": with_outliers,
    "idle blocks": idle_blocks,
    "tiny": lambda: small_swin(embed_dim=5, window=2, size=(9, 14), patch_size=2),
    "relu": lambda: hf_swin(size=60, window=5, hidden_act="relu", depths=[2, 2], num_heads=[1, 2]),
}


@pytest.mark.slow
@pytest.mark.parametrize(("model", "build"), in_turn(HONEST, ["fp16"]) + in_turn(HONEST, ["int8", "int8", "qdq"]))
def test_rounding_alone_never_fails(model, build, photos, tmp_path):
    options = options_of(build, photos) | {"min_sqnr": -50, "outputs": "features", "batch": 2}
    stages = swin_deploy.export(HONEST[model](), tmp_path, **options).manifest.parity.stages
    passed = [stage.path for stage in stages if stage.check == "blocks" and stage.status == "passed"]
    assert passed == ["graph", "kernels"][: 1 + (build != "qdq" and bool(instruction_set()))]


def test_a_block_that_fp16_cannot_show_is_reported_as_not_checked(tmp_path):
    model = small_swin()
    for parameter in model.layers[0].blocks[1].attn.proj.parameters():
        parameter.data *= 1e-3
    stages = swin_deploy.export(model, tmp_path, precision="fp16", lowering="slices").manifest.parity.stages
    checked, unchecked = (stage for stage in stages if stage.check == "blocks")
    assert checked.min_sqnr > 30
    assert (unchecked.status, unchecked.name.endswith("stage1.block2")) == ("not run", True)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [23, 25, 46])
def test_a_lone_output_that_is_near_zero_on_one_image(seed, tmp_path):
    model = randomised(small_swin(num_classes=1, depths=[2, 1]), seed)
    assert swin_deploy.export(model, tmp_path, precision="fp16").manifest.parity.passed


def test_a_calibrated_bundle_that_stores_no_scales_says_so(bundles, photos, tmp_path):
    bundle = bundles(**options_of("qdq", photos))
    folder = shutil.copytree(bundle, tmp_path / "bundle")
    samples = dict(np.load(folder / "samples.npz"))
    np.savez(folder / "samples.npz", tiles=samples["tiles"], logits=samples["logits"])
    seal(Bundle(folder, bundle.manifest))
    assert [s.status for s in swin_deploy.verify(folder, photos).stages if s.check == "blocks"] == ["not run"]
