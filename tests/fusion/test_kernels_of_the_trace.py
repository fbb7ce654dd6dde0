"""The kernels for the rest of a whole model keep the promises of those for the Swin."""

import shutil

import numpy as np
import onnx
import pytest

import swin_deploy
from swin_deploy.bundle.store import Bundle, seal
from swin_deploy.kernels import DOMAIN
from swin_deploy.support.sqnr import sqnr
from tests.fusion.zoo import SIZE, eager, export_zoo, zoo
from tests.kernels.cases import needs_kernels
from tests.models import noise

pytestmark = needs_kernels
# The least SQNR of any branch against PyTorch.
LIMITS = {"int8": 28, "fp16": 55, "fp32": 100}
OPERATORS = [
    *("Linear", "FeedForward", "Convolution", "EnlargedConvolution", "Product", "ResizeMap", "ResizePlanes"),
    *("GroupNorm", "DeformableAttention", "MaskedAttention", "WindowAttention", "DeformableConvolution"),
    *("LayerNorm", "JoinedConvolution", "Transposition", "ShortSoftmax"),
    *("MeasuringConvolution", "Rescale", "LoneGelu"),
]


def assert_matches(runner, x, limit):
    outputs = runner.run(x)
    levels = {name: sqnr(y, outputs[name]) for name, y in eager(zoo(), x).items()}
    assert min(levels.values()) >= limit, (runner.path, levels)


@pytest.mark.slow
@pytest.mark.parametrize("precision", LIMITS)
def test_every_kind_of_part_is_found(precision, zoo_bundles):
    nodes = onnx.load(zoo_bundles(precision).path / "model.onnx").graph.node
    fused = {node.op_type for node in nodes if node.domain == DOMAIN}
    assert [name for name in OPERATORS if not any(each.endswith(name) for each in fused)] == []
    assert not {"Conv", "ConvTranspose", "Resize", "GridSample", "DepthToSpace", "MatMul"} & {
        node.op_type for node in nodes
    }


@pytest.mark.slow
@pytest.mark.parametrize("precision", LIMITS)
def test_each_branch_matches_pytorch_on_every_path(precision, zoo_bundles, every_isa):
    x = noise(SIZE, 2)
    assert_matches(swin_deploy.load(zoo_bundles(precision), kernels=False), x, LIMITS[precision])
    for _ in every_isa():
        assert_matches(swin_deploy.load(zoo_bundles(precision)), x, LIMITS[precision])


@pytest.mark.slow
@pytest.mark.parametrize("precision", LIMITS)
def test_an_image_depends_on_neither_batch_mates_nor_threads_nor_their_nans(precision, zoo_bundles, every_isa):
    x = noise(SIZE, 3)
    x[0, 0, -1, -1], x[2, 1, 0, 0] = np.nan, np.inf
    for isa in every_isa():
        alone = swin_deploy.load(zoo_bundles(precision), threads=1).run(x[1:2])
        session = swin_deploy.load(zoo_bundles(precision), threads=3)._session
        together = session.run(list(alone), {"pixel_values": x})
        for name, y in zip(alone, together, strict=True):
            np.testing.assert_array_equal(y[1:2], alone[name], f"{name} on {isa}")
            assert np.isnan(y[0]).any() or name in ("strided", "merged", "nearest", "planes", "windows"), (name, isa)


@pytest.mark.slow
@pytest.mark.parametrize("precision", LIMITS)
def test_every_kernel_gives_equal_results_at_any_thread_count(precision, zoo_bundles):
    runners = (swin_deploy.load(zoo_bundles(precision), threads=n, spin=False) for n in (1, 3, 16, 64))
    alone, *others = (runner.run(noise(SIZE, 1)) for runner in runners)
    for outputs in others:
        np.testing.assert_equal(outputs, alone)


@pytest.mark.slow
def test_any_size_in_a_range(tmp_path):
    runner = swin_deploy.load(export_zoo(tmp_path / "range", "fp32", size="24:42:90", batch=1))
    for size in [(24, 24), (25, 89), (90, 31), (67, 66)]:
        assert_matches(runner, noise(size, 1), LIMITS["fp32"])


def one_output_doubled(array):
    array = array.copy()
    array[3] *= 2
    return array


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("tensor", "part"),
    [("plain.0.layer.scale", "plain.0"), ("mlp.0.fc2.scale", "mlp.0"), ("normed.1.norm.weight", "normed.1")],
)
def test_a_fault_in_one_channel_names_its_part(tensor, part, zoo_bundles, tmp_path):
    bundle = zoo_bundles("int8")
    folder = shutil.copytree(bundle, tmp_path / "faulty")
    model = onnx.load(folder / "model.onnx")
    (stored,) = (each for each in model.graph.initializer if each.name == tensor)
    stored.CopyFrom(onnx.numpy_helper.from_array(one_output_doubled(onnx.numpy_helper.to_array(stored)), tensor))
    onnx.save(model, folder / "model.onnx")
    seal(Bundle(folder, bundle.manifest))
    report = swin_deploy.verify(folder, model=zoo(), min_sqnr=0)
    assert {stage.faulty for stage in report.failures if stage.check == "blocks"} == {(part,)}


@pytest.mark.slow
def test_inspect_shows_the_plan_and_bench_the_profile(zoo_bundles, cli):
    path = str(zoo_bundles("int8").path)
    assert "deformable attention: 1 in fp32" in cli("inspect", path).stdout
    shown = cli("bench", path, "--profile", "--no-eager", "--seconds", "0.01").stdout
    assert "convolution, int8" in shown
    assert "The fused kernels take" in shown
