"""Q/DQ on the convolutions and linear layers around a whole model's Swin."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torchvision.models.swin_transformer import SwinTransformerBlock

import swin_deploy
from swin_deploy import GateError, InputError
from swin_deploy.bundle.store import Bundle, seal
from swin_deploy.calibration.qdq import QdqLinears
from swin_deploy.making.parity.headroom import room_to
from swin_deploy.serving.gpu.flavours import installed_flavours
from swin_deploy.tasks.base import Limit

INT8 = {"outputs": "model", "size": 16, "backend": "tensorrt", "precision": "int8", "engine": "none"}
CONVOLUTION = "model/neck/neck.0/Conv"


class Decoder(nn.Module):
    """One Swin block, and around it one layer of each sort that the pass must tell apart."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Conv2d(3, 32, 2, 2)
        self.block = SwinTransformerBlock(32, 2, [4, 4], [0, 0], mlp_ratio=1)
        self.neck = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())
        self.offsets = nn.Linear(32, 16)
        self.mix = nn.Linear(32, 48)
        self.rows = nn.Linear(48, 32)
        self.fragile = nn.Linear(32, 32)
        self.tiny = nn.Linear(32, 16)
        # One huge channel, which the layer ignores, leaves the others less than a step.
        self.register_buffer("outlier", 1000 * torch.eye(32)[0])
        self.fragile.weight.data[:, 0] = 0
        self.eval()

    def forward(self, x):
        tokens = self.block(self.stem(x).permute(0, 2, 3, 1))
        planes = self.neck(tokens.permute(0, 3, 1, 2))
        grid = 0.1 * self.offsets(tokens).reshape(1, 64, 8, 2)
        return {
            "sampled": nn.functional.grid_sample(planes, grid, align_corners=False),
            "rows": self.rows(self.mix(tokens).reshape(64, 48)),
            "fragile": self.fragile(tokens + self.outlier),
            "pooled": self.tiny(tokens.mean((1, 2))),
        }


@pytest.fixture(scope="module")
def calibrated(photos, tmp_path_factory):
    """A bundle, and the calibration cache that its export wrote."""
    folder = tmp_path_factory.mktemp("traced")
    options = INT8 | {"engine": "auto", "calibration_data": photos / "0", "calibration_cache": folder / "cache.json"}
    return swin_deploy.export(Decoder(), folder / "bundle", **options), folder / "cache.json"


def test_only_the_layers_that_can_afford_it_are_in_int8(calibrated, photos):
    bundle, _ = calibrated
    manifest = bundle.manifest
    planned = {part.name: (part.kind, part.arithmetic) for part in manifest.plan if part.name.startswith("model/")}
    assert planned == {
        CONVOLUTION: ("convolution", "int8"),
        "model/mix/MatMul": ("linear", "int8"),
        "model/rows/Gemm": ("linear", "int8"),
    }
    assert manifest.calibration.fp16_layers == ("model/fragile/MatMul",)
    report = swin_deploy.verify(bundle.path, photos / "1", model=Decoder(), layers=True)
    assert report.passed


@pytest.mark.skipif("tensorrt-rtx" not in installed_flavours(), reason="TensorRT for RTX is not installed")
def test_tensorrt_multiplies_each_of_them_in_int8(calibrated):
    bundle, _ = calibrated
    assert bundle.manifest.engine.int8_multiplies == bundle.manifest.calibration.int8_layers == 4 + 3


def test_the_cache_alone_rebuilds_the_graph(calibrated, tmp_path):
    bundle, cache = calibrated
    again = swin_deploy.export(Decoder(), tmp_path, calibration_cache=cache, **INT8)
    assert onnx.load(again.path / "model.onnx") == onnx.load(bundle.path / "model.onnx")


def test_a_cache_with_an_impossible_scale_is_refused(calibrated, tmp_path):
    document = json.loads(calibrated[1].read_text())
    document["traced_scales"][CONVOLUTION] = 0
    (tmp_path / "cache.json").write_text(json.dumps(document))
    with pytest.raises(InputError, match="damaged"):
        swin_deploy.export(Decoder(), tmp_path / "bundle", calibration_cache=tmp_path / "cache.json", **INT8)


def test_the_gate_names_layers_with_a_wrong_scale_or_weight(calibrated, tmp_path, monkeypatch):
    sound = QdqLinears.operands

    def with_faults(self, g, x, name, weight, axis):
        if name == "model/rows/Gemm":
            self = QdqLinears({name: replace(self._scales[name], scale=3 * self._scales[name].scale)})
        if name == CONVOLUTION:
            weight = weight.copy()
            weight.flat[np.abs(weight[0]).argmax()] *= -1
        return sound(self, g, x, name, weight, axis)

    monkeypatch.setattr(QdqLinears, "operands", with_faults)
    with pytest.raises(GateError, match=f"does not compute {CONVOLUTION}") as caught:
        swin_deploy.export(Decoder(), tmp_path / "bundle", calibration_cache=calibrated[1], **INT8)
    # The faults are too small for any other stage to see.
    (failure,) = caught.value.report.failures
    assert failure.faulty == (CONVOLUTION, "model/rows/Gemm")


def test_verify_runs_the_gates_stages_and_names_a_wrong_layer(calibrated, photos, tmp_path):
    bundle, _ = calibrated
    faulty = Bundle(shutil.copytree(bundle, tmp_path / "faulty"), bundle.manifest)
    model = onnx.load(faulty.path / "model.onnx")
    (stored,) = (tensor for tensor in model.graph.initializer if tensor.name == f"{CONVOLUTION}.int8")
    weights = onnx.numpy_helper.to_array(stored).copy()
    weights.flat[np.abs(weights[0]).argmax()] *= -1
    stored.CopyFrom(onnx.numpy_helper.from_array(weights, stored.name))
    onnx.save(model, faulty.path / "model.onnx")
    seal(faulty)
    report = swin_deploy.verify(faulty, photos / "1", model=Decoder())
    assert [stage.faulty for stage in report.failures] == [(CONVOLUTION,)]
    against_the_model = [stage.name for stage in report.stages if stage.check not in ("files", "samples")]
    assert against_the_model == [stage.name for stage in bundle.manifest.parity.stages]


@pytest.mark.parametrize(
    ("limit", "figure"),
    [
        (Limit("pixel_agreement", 99), 99.5),
        (Limit("alpha_error", 1, at_most=True), 0.5),
        (Limit("psnr", 40), 46),
    ],
)
def test_half_the_allowed_error_is_6_db_of_room_in_any_unit(limit, figure):
    assert room_to(limit, figure) == pytest.approx(6, abs=0.1)
