"""Which fused operators each precision's bundle gets, and that the gate runs both of its paths."""

import math

import onnx
import onnx.inliner
import pytest

import swin_deploy
from swin_deploy.kernels import DOMAIN
from tests.kernels.cases import needs_kernels
from tests.models import hf_swin, small_swin, timm_swin


def operators(bundle):
    return {node.op_type for node in onnx.load(bundle.path / "model.onnx").graph.node if node.domain == DOMAIN}


@needs_kernels
@pytest.mark.parametrize(("precision", "prefix", "least"), [("fp32", "Float", 110), ("fp16", "Half", 55)])
def test_the_gate_runs_both_paths(precision, prefix, least, bundles):
    bundle = bundles(precision)
    assert operators(bundle) == {
        "Embed",
        f"{prefix}Attention",
        f"Shifted{prefix}Attention",
        f"{prefix}Mlp",
        f"{prefix}Merge",
    }
    stages = {(stage.check, stage.path): stage for stage in bundle.manifest.parity.stages}
    assert {stages[check, path].status for check in ("blocks", "outputs") for path in ("graph", "kernels")} == {
        "passed"
    }
    assert stages["outputs", "kernels"].sqnr >= least


def test_a_stock_session_multiplies_the_fp16_graph_in_fp16(bundles):
    flat = onnx.inliner.inline_local_functions(onnx.load(bundles("fp16").path / "model.onnx"))
    graph = onnx.shape_inference.infer_shapes(flat, strict_mode=True).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    products = [types[node.output[0]] for node in graph.node if node.op_type == "MatMul"]
    assert (len(products), set(products)) == (4 * 8 + 2, {onnx.TensorProto.FLOAT16})


def test_a_half_block_that_would_overflow_inside_keeps_fp32(tmp_path):
    model = small_swin()
    mlp = model.layers[0].blocks[1].mlp
    mlp.fc1.weight.data *= 1e4
    mlp.fc2.weight.data /= 1e2
    bundle = swin_deploy.export(model, tmp_path, size=32, precision="fp16")
    assert {"FloatMlp", "HalfMlp"} <= operators(bundle)
    assert {name.split("/")[0] for name in bundle.manifest.kept_in_fp32} == {"stage1.block2"}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_slices_give_plain_nodes_and_one_path(precision, bundles):
    bundle = bundles(precision, lowering="slices")
    assert (operators(bundle), bundle.manifest.format_version) == (set(), 1)
    assert "kernels" not in {stage.path for stage in swin_deploy.verify(bundle).stages}


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "widened"), [(10, False), (100, True)])
def test_v2_passes_the_int8_gate_at_its_largest_logit_scale(scale, widened, tmp_path):
    model = timm_swin(2, 64, 4, embed_dim=32, depths=[2, 2, 2], num_heads=[1, 2, 4])
    for name, parameter in model.named_parameters():
        if "logit_scale" in name:
            parameter.data.fill_(math.log(scale))
    bundle = swin_deploy.export(model, tmp_path, precision="int8", batch="1:2:4")
    assert ("stage1.block1 attention" in bundle.manifest.kept_in_16_bits) == widened
    assert "Mlp" in operators(bundle)
    assert min(s.sqnr for s in bundle.manifest.parity.stages if s.check == "outputs" and s.sqnr) >= 19
    assert swin_deploy.verify(bundle, model=model).passed


@pytest.mark.slow
def test_an_mlp_that_is_not_fused_is_widened_too(tmp_path):
    model = hf_swin(2, 64, 4, embed_dim=32, depths=[2, 2, 2], num_heads=[1, 2, 4], hidden_act="relu")
    for name, parameter in model.named_parameters():
        if "logit_scale" in name:
            parameter.data.fill_(math.log(100))
    bundle = swin_deploy.export(model, tmp_path, precision="int8", outputs="features", input_type="uint8")
    assert "stage1.block1 mlp" in bundle.manifest.kept_in_16_bits
