"""Real engines from TensorRT for RTX, which builds without a GPU."""

import json
import shutil
from dataclasses import replace

import pytest
import torch.nn.functional as F

import swin_deploy
from swin_deploy.bundle.builds import Engine
from swin_deploy.bundle.store import Bundle, seal
from swin_deploy.exporters.tensorrt import _check_still_fused, _count_layers
from swin_deploy.serving.gpu.device import find_gpu
from tests.models import hf_swin, small_swin
from tests.processes import LEAN, MAIN, python
from tests.whole.tiny import Tiny, export

pytest.importorskip("tensorrt_rtx")
RTX = {"backend": "tensorrt", "engine": "tensorrt-rtx", "compute_capability": "8.0"}
without_gpu = pytest.mark.skipif(find_gpu() is not None, reason="this is the behaviour without a GPU")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "version", "size", "options"),
    [
        ("int8", 1, 32, {"batch": "1:8:32", "workspace_mib": 256}),
        ("int8", 2, 32, {"opset": 19}),
        ("fp16", 2, (38, 52), {"outputs": "features", "input_type": "uint8"}),
        ("fp16", 1, (38, 52), {"lowering": "slices"}),
    ],
    ids=str,
)
def test_attention_fuses_and_int8_layers_multiply_in_int8(precision, version, size, options, photos, tmp_path):
    if precision == "int8":
        options = options | {"calibration_data": photos / "0"}
    manifest = swin_deploy.export(
        small_swin(version, size=size, num_heads=[2, 4]), tmp_path, precision=precision, **RTX, **options
    ).manifest
    assert manifest.engine.fused_attentions == 4
    assert manifest.engine.int8_multiplies == (manifest.calibration.int8_layers if precision == "int8" else 0)
    assert (tmp_path / "model.plan").stat().st_size > 100_000


@pytest.mark.slow
@without_gpu
def test_without_a_gpu_it_builds_for_the_a100_and_says_the_engine_was_not_run(bundles, cli):
    bundle = bundles("fp16", backend="tensorrt")
    engine = bundle.manifest.engine
    assert (engine.flavour, engine.compute_capability) == ("tensorrt-rtx", "8.0")
    assert "Not run: TensorRT engine" in cli("verify", bundle.path).stdout
    for arguments in (["bench"], ["verify", "--provider", "tensorrt"]):
        assert "No usable NVIDIA GPU" in cli(*arguments, bundle.path, status=3).stderr
    assert "CPU" in swin_deploy.load(bundle, provider="cpu").path


@pytest.mark.slow
def test_a_bundle_exported_without_tensorrt_is_built_later_without_torch(checkpoint_file, tmp_path, monkeypatch):
    monkeypatch.setattr("swin_deploy.making.pipeline.request.installed_flavours", list)
    bundle = swin_deploy.export(checkpoint_file, tmp_path, size=32, backend="tensorrt", precision="fp16")
    with pytest.raises(swin_deploy.UnavailableError, match="swin-deploy build"):
        swin_deploy.load(bundle)
    flags = ("--engine", "tensorrt-rtx", "--compute-capability", "8.6", "--json")
    manifest = json.loads(python(LEAN + MAIN, "build", tmp_path, *flags).stdout)
    assert manifest["engine"]["compute_capability"] == "8.6"
    assert "model.plan" in manifest["files"]
    assert swin_deploy.verify(bundle).passed


@pytest.mark.slow
def test_a_plan_that_does_not_fit_says_how_to_rebuild(bundles, tmp_path):
    manifest = bundles("fp16", **RTX).manifest
    folder = shutil.copytree(bundles("fp16", **RTX), tmp_path / "bundle")
    for change in ({"version": "1.0.0.1"}, {"flavour": "tensorrt"}):
        seal(Bundle(folder, replace(manifest, engine=replace(manifest.engine, **change))))
        with pytest.raises(swin_deploy.UnavailableError, match=r"was built by .*swin-deploy build"):
            swin_deploy.load(folder)


def test_refusals(bundles, cli):
    assert "--calibration-data" in cli("export", "--backend", "tensorrt", "--precision", "int8", status=2).stderr
    flags = ("--backend", "tensorrt", "--engine", "tensorrt-rtx", "--compute-capability", "6.1")
    assert "8.0" in cli("export", *flags, status=2).stderr
    assert "--backend tensorrt" in cli("build", bundles().path, status=2).stderr


@without_gpu
def test_on_its_own_gpu_an_engine_that_does_not_load_is_never_skipped(bundles, monkeypatch):
    bundle = bundles("fp16", **RTX)
    monkeypatch.setattr("swin_deploy.making.parity.routes.find_gpu", lambda: ("A100", "8.0"))
    with pytest.raises(swin_deploy.UnavailableError):
        swin_deploy.verify(bundle)


@pytest.mark.slow
def test_fp32_on_turing_is_refused_with_the_true_remedy(checkpoint_file, tmp_path, cli):
    flags = ("--backend", "tensorrt", "--engine", "tensorrt-rtx", "--compute-capability", "7.5", "--size", 32)
    arguments = ("export", "--model", checkpoint_file, "--output", tmp_path, *flags)
    assert "Use --precision fp16" in cli(*arguments, status=2).stderr
    cli(*arguments, "--precision", "fp16")
    model = small_swin()
    model.layers[0].blocks[1].mlp.fc2.weight.data *= 1e5
    with pytest.raises(swin_deploy.UnavailableError, match=r"stay in FP32.*--engine tensorrt"):
        swin_deploy.export(model, tmp_path, precision="fp16", **RTX | {"compute_capability": "7.5"})


def test_the_logger_outlives_whichever_object_was_given_it_first():
    code = """
import gc, tensorrt_rtx as trt
from swin_deploy.serving.gpu.flavours import recording_logger
trt.Builder(recording_logger(trt))
first = trt.Builder(recording_logger(trt))
second = trt.Builder(logger := recording_logger(trt))
del first
gc.collect()
second.build_serialized_network(second.create_network(0), second.create_builder_config())
print(logger.cause())
"""
    assert "output" in python(code).stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "options"), [("fp16", {"batch": "1:2:4", "outputs": "features"}), ("int8", {"opset": 19})]
)
def test_a_range_is_a_profile_in_which_attention_still_fuses(precision, options, photos, tmp_path):
    options = RTX | options | {"size": "32:40x50:70", "precision": precision, "calibration_data": photos / "0"}
    model = hf_swin(1 + (precision == "fp16"), size=32, window=4, embed_dim=32, depths=[2, 2], num_heads=[2, 4])
    assert swin_deploy.export(model, tmp_path, **options).manifest.engine.fused_attentions == 4


@pytest.mark.slow
def test_a_range_in_which_attention_does_not_fuse_is_refused(tmp_path):
    with pytest.raises(swin_deploy.InputError, match=r"fuses \d of 4 attentions.*one bundle for each size"):
        swin_deploy.export(small_swin(embed_dim=5), tmp_path, size="32:40x50:70", precision="fp16", **RTX)


def test_rtx_names_the_operator_that_it_lacks(tmp_path):
    with pytest.raises(swin_deploy.UnavailableError, match="RTX has no NonZero"):
        export(Tiny(lambda self, image, scores: scores[scores[..., 0] > 0]), tmp_path, precision="fp16", **RTX)


def test_another_attention_does_not_hide_a_block_that_is_not_fused(caplog):
    listing = "Name: _gemm_mha_v2, LayerType: kgen, Inputs: [], Outputs: [], Metadata: [ONNX Layer: traced/Softmax]"
    engine = Engine("tensorrt-rtx", "1.7", "8.0", **_count_layers(listing, ["block/Softmax_3"]))
    assert (engine.fused_attentions, engine.fused_in_blocks) == (1, 0)
    with pytest.raises(swin_deploy.InputError, match="fuses 0 of 1"):
        _check_still_fused(engine, 1)
    _check_still_fused(replace(engine, flavour="tensorrt"), 1)
    assert "Not every attention" in caplog.text


@pytest.mark.slow
def test_a_size_that_float32_would_round_otherwise_is_refused(tmp_path):
    def resizing(factor):
        return Tiny(lambda self, image, scores: F.interpolate(image, scale_factor=factor) + scores.mean())

    options = {"size": "24:32:48", "backend": "tensorrt", "engine": "none", "precision": "fp16"}
    with pytest.raises(swin_deploy.InputError, match="has no float64"):
        export(resizing(1.4), tmp_path, **options)
    export(resizing(1.25), tmp_path, **options)
