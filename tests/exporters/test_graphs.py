"""What the exported files hold, and that they run with nothing of ours."""

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from PIL import Image

import swin_deploy
from swin_deploy.exporters.builder import FunctionBody, Graph
from swin_deploy.exporters.packing import pack_linear
from swin_deploy.images.preprocess import normalise
from swin_deploy.images.synthetic import dead_leaves
from swin_deploy.support.sqnr import sqnr
from tests.combinations import in_turn
from tests.models import eager, hf_swin, noise, small_swin

LIMITS = {"fp32": 90, "fp16": 45, "int8": 25}


@pytest.mark.slow
@pytest.mark.parametrize("precision", LIMITS)
def test_a_fixed_batch_file_is_static_opset_17_and_runs_in_a_stock_session(precision, bundles):
    path = bundles(precision, batch=1).path / "model.onnx"
    onnx.checker.check_model(path, full_check=True)
    model = onnx.inliner.inline_local_functions(onnx.load(path))
    kinds = [node.op_type for node in model.graph.node]
    assert {entry.domain: entry.version for entry in model.opset_import}[""] == 17
    assert {node.domain for node in model.graph.node} == {""}
    assert not {"Shape", "Range", "Where", "ScatterND"} & set(kinds)
    assert kinds.count("LayerNormalization") == 11
    x = noise((32, 32), 1)
    (logits,) = onnxruntime.InferenceSession(path).run(["logits"], {"pixel_values": x})
    assert logits.dtype == np.float32
    assert sqnr(eager(small_swin(), x), logits) >= LIMITS[precision]


def test_the_roll_is_slices_and_a_concat(bundles):
    nodes = onnx.load(bundles(lowering="slices").path / "model.onnx").graph.node
    kinds = [node.op_type for node in nodes if node.name.startswith("stage1.block2/")]
    assert (kinds.count("Slice"), kinds.count("Concat")) == (8, 4)


@pytest.mark.parametrize(("precision", "kernels"), [("fp32", False), ("int8", False), ("int8", True)])
@pytest.mark.parametrize("batch", [1, 2, 5])
def test_each_row_equals_its_solo_run(precision, kernels, batch, bundles):
    runner = swin_deploy.load(bundles(precision), kernels=kernels)
    x = noise((32, 32), batch) * np.arange(1, batch + 1, dtype=np.float32)[:, None, None, None]
    solo = np.concatenate([runner.run(row[None])["logits"] for row in x])
    np.testing.assert_allclose(runner.run(x)["logits"], solo, atol=1e-5)


def overflowing_swin():
    model = small_swin()
    model.layers[0].blocks[1].mlp.fc2.weight.data *= 1e5
    return model


@pytest.mark.slow
@pytest.mark.parametrize("lowering", ["gather", "slices"])
def test_what_would_overflow_stays_in_fp32(lowering, tmp_path):
    model, x = overflowing_swin(), noise((32, 32), 1)
    assert np.abs(eager(lambda pixels: model.layers[0](model.patch_embed(pixels)), x)).max() > 7e4
    bundle = swin_deploy.export(model, tmp_path, precision="fp16", lowering=lowering)
    assert "stage1.block2" in bundle.manifest.kept_in_fp32
    graph = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "model.onnx")).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    kinds = {node.output[0]: node.op_type for node in graph.node}
    assert types["stage1.block2"] == onnx.TensorProto.FLOAT
    if lowering == "slices":
        assert types["stage2.block2"] == onnx.TensorProto.FLOAT16
    else:
        assert (kinds["stage1.block2"], kinds["stage2.block2"]) == ("FloatMlp", "HalfMlp")
    assert sqnr(eager(model, x), run_in_true_fp16(tmp_path, x)) >= 45


@pytest.mark.slow
def test_the_gate_sees_an_overflow_that_the_cpu_hides(tmp_path, monkeypatch):
    model = overflowing_swin()
    model.layers[0].blocks[1].mlp.fc2.weight.data.clamp_(-6e4, 6e4)
    for module in ("fp16", "fp16_fused"):
        monkeypatch.setattr(f"swin_deploy.exporters.{module}.HIGHEST", np.inf)
    with pytest.raises(swin_deploy.GateError) as caught:
        swin_deploy.export(model, tmp_path, precision="fp16")
    assert "FP16 range" in [stage.name for stage in caught.value.report.failures]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_calibration_images_count_for_fp16_ranges(precision, tmp_path):
    """The stem's convolution overflows on a chequered image alone."""
    model, squares = small_swin(patch_size=16), np.indices((32, 32)).sum(0) % 2
    model.patch_embed.proj.weight.data[0] = torch.from_numpy(100.0 * squares[:16, :16] - 50)
    for folder, pixels in (("dull", 120 + squares), ("chequered", 255 * squares)):
        (tmp_path / folder).mkdir()
        for name in "ab":
            Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / folder / f"{name}.png")
    options = {"precision": precision, "backend": "tensorrt", "engine": "none", "resize": "squash", "min_sqnr": 0}
    options |= {"calibration_sqnr": -99} if precision == "int8" else {}
    for folder, status in (("dull", "failed"), ("chequered", "passed")):
        bundle = swin_deploy.export(model, tmp_path / "b", calibration_data=tmp_path / folder, **options)
        report = swin_deploy.verify(bundle, tmp_path / "chequered", model=model)
        assert [stage.status for stage in report.stages if stage.check == "range"] == [status]


def run_in_true_fp16(bundle, x):
    """ONNX's reference evaluator really computes in float16, so it overflows as a GPU would."""
    return ReferenceEvaluator(str(bundle / "model.onnx")).run(["logits"], {"pixel_values": x})[0]


@pytest.mark.slow
def test_v2_in_fp16_has_no_nan_on_padded_tokens(tmp_path):
    model, x = small_swin(2, size=(36, 44)), noise((36, 44), 1)
    swin_deploy.export(model, tmp_path, precision="fp16")
    assert sqnr(eager(model, x), run_in_true_fp16(tmp_path, x)) >= 40


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "version"), in_turn(LIMITS, [1, 2]))
def test_features_are_gated_one_by_one(precision, version, tmp_path):
    bundle = swin_deploy.export(small_swin(version, size=(38, 52)), tmp_path, precision=precision, outputs="features")
    assert bundle.manifest.signature.outputs == {"stage1": (32, 9, 13), "stage2": (64, 5, 7)}
    for stage in bundle.manifest.parity.stages:
        outputs = [name for name in stage.outputs if name != "stem" and "." not in name]
        assert stage.check == "range" or outputs == ["stage1", "stage2"]


@pytest.mark.slow
@pytest.mark.parametrize("precision", LIMITS)
def test_uint8_input_is_right_at_padded_borders(precision, tmp_path):
    model = hf_swin(task="Backbone", embed_dim=32, depths=[2, 2], num_heads=[1, 2], out_indices=[1, 2])
    bundle = swin_deploy.export(model, tmp_path, size=(33, 46), precision=precision, input_type="uint8")
    pixels = dead_leaves(7, (33, 46), 3)[None]
    expected = eager(lambda x: model(x).feature_maps[0], normalise(pixels, bundle.manifest.preprocessing))
    output = swin_deploy.load(bundle).run(pixels)["stage1"]
    assert sqnr(expected[:, :, -1], output[:, :, -1]) >= LIMITS[precision]
    assert sqnr(expected[..., -1], output[..., -1]) >= LIMITS[precision]


@pytest.mark.parametrize(
    "weight", [np.ones((3, 7)), np.zeros((1, 1)), np.random.RandomState(0).standard_t(3, (50, 999))]
)
def test_no_activation_can_overflow_an_int16_step(weight):
    packed = pack_linear(weight.astype(np.float32), None)
    # [panel, step, quad, output, pair, member]
    grouped = packed.weight.reshape(len(packed.weight), -1, 2, 16, 2, 2).astype(int)
    for one_sign in (grouped.clip(0), (-grouped).clip(0)):
        assert 255 * one_sign.sum(axis=5).max() < 2**15
        assert 186 * one_sign.sum(axis=(2, 5)).max() < 2**15
    matrix = packed.weight.swapaxes(1, 2).reshape(len(packed.scale), -1) * packed.scale[:, None]
    error = np.abs(matrix[: len(weight), : weight.shape[1]] - weight)
    assert (error <= 0.501 * packed.scale[: len(weight), None]).all()


@pytest.mark.parametrize("graph", [Graph, lambda: FunctionBody("block")])
def test_a_reused_initializer_name_is_an_error(graph):
    g = graph()
    g.parameter("earlier", np.ones(3))
    assert g.parameter("bias", np.ones(3)) == g.parameter("bias", np.ones(3))
    with pytest.raises(ValueError, match="named bias"):
        g.parameter("bias", np.zeros(3))
