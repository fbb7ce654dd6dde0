"""A fault in a whole model's graph is found, whether it lies in a replaced block or in the traced nodes."""

import shutil

import onnx
import pytest

import swin_deploy
from swin_deploy.bundle.store import Bundle, seal
from tests.networks import Headed, seeded


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return swin_deploy.export(seeded(Headed), tmp_path_factory.mktemp("whole"), outputs="model", precision="int8")


def with_changed_tensor(bundle, folder, name, change):
    """A copy with one tensor changed and hashes that match, so that only the numbers can show the fault."""
    shutil.copytree(bundle, folder)
    model = onnx.load(folder / "model.onnx")
    (tensor,) = (tensor for tensor in model.graph.initializer if tensor.name.endswith(name))
    tensor.CopyFrom(onnx.numpy_helper.from_array(change(onnx.numpy_helper.to_array(tensor)), tensor.name))
    onnx.save(model, folder / "model.onnx")
    seal(Bundle(folder, bundle.manifest))
    return folder


def test_a_dropped_mask_names_its_block(bundle, tmp_path):
    faulty = with_changed_tensor(bundle, tmp_path / "faulty", "layers.0.blocks.1.masks", lambda masks: 0 * masks)
    report = swin_deploy.verify(faulty, model=seeded(Headed), min_sqnr=0)
    assert {stage.faulty for stage in report.failures} == {("swin.layers.0.blocks.1",)}


@pytest.mark.slow
def test_a_wrong_weight_in_the_traced_nodes_fails_and_blames_no_block(bundle, tmp_path):
    faulty = with_changed_tensor(bundle, tmp_path / "faulty", "head.2.weight", lambda weight: -weight)
    assert not swin_deploy.verify(faulty).passed
    report = swin_deploy.verify(faulty, model=seeded(Headed))
    assert "outputs" in {stage.check for stage in report.failures}
    assert not any(name.startswith("swin.") for stage in report.stages for name in stage.faulty)
