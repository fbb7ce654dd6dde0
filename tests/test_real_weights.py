"""The real Swin-T: the README's export from end to end, and what TensorRT makes of it."""

import itertools
import json
import re
import shutil
from pathlib import Path

import pytest
import skimage.data
from PIL import Image

import swin_deploy
from swin_deploy.bundle.signature import Batch
from swin_deploy.bundle.store import Bundle, open_bundle
from swin_deploy.calibration.tuning_images import ImageSets
from swin_deploy.exporters.simplify import save
from swin_deploy.exporters.tensorrt import Target, build_engine
from swin_deploy.images.feed import Feed
from swin_deploy.making.model.assembly import write_graph
from swin_deploy.making.options import DEFAULT_MODEL
from swin_deploy.making.parity.parts.check import check_parts
from swin_deploy.making.pipeline.graphs import write_graphs
from swin_deploy.making.pipeline.request import parse_request
from tests.faults import spoiled, targets
from tests.models import FUSED_INT8, as_proto, load, model_of
from tests.processes import MAIN, python

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("readme")
    python(MAIN, "export", "--size", 224, "--precision", "int8", cwd=folder)
    return folder / "bundle"


def test_the_readme_export(bundle, photos, cli):
    manifest = swin_deploy.load(bundle).manifest
    fp32, *int8 = (s.sqnr for s in manifest.parity.stages if s.status != "not run" and s.check != "blocks")
    assert manifest.parity.reference.startswith("transformers")
    assert fp32 >= 90
    assert min(int8) >= 24
    assert (bundle / "model.onnx").stat().st_size <= 36e6
    assert manifest.labels[281] == "tabby, tabby cat"
    assert len(json.loads(cli("predict", bundle, photos / "0/0.png", "--json").stdout)[0]["classes"]) == 5


def test_int8_keeps_the_quality_that_the_readme_states(bundle, tmp_path):
    """The README's photographs may not be copied, so these are crops of those that scikit-image ships.

    They are of no ImageNet class, so their top-1 is a near tie and only SQNR can be held to the README's.
    """
    names = ("astronaut", "chelsea", "coffee", "rocket", "camera", "coins")
    for name, corner in itertools.product(names, (0, 3)):
        pixels = getattr(skimage.data, name)()[:, :: 1 - 2 * (corner // 2)]
        Image.fromarray(pixels[:, : pixels.shape[1] * (8 - corner) // 8]).save(tmp_path / f"{name}{corner}.png")
    stages = {s.path: s for s in swin_deploy.verify(bundle, tmp_path).stages if s.check == "outputs" and s.sqnr}
    readme = (Path(__file__).parents[1] / "README.md").read_text("utf-8")
    for path, row in (("graph", "swin-deploy INT8, in a stock session"), ("kernels", r"\*\*swin-deploy INT8\*\*")):
        stated = float(re.search(rf"^\| {row} .*?([\d.]+)\W*$", readme, re.MULTILINE)[1])
        assert path not in stages or stages[path].sqnr >= stated - 1.5


@pytest.mark.parametrize(
    "faults", [("dropped mask", "swapped merge order"), ("shift off by one",), ("transposed bias",)]
)
def test_a_fault_in_any_block_of_the_int8_graph_is_named(faults, bundle, tmp_path):
    """Blocks are judged apart, so one graph can carry a fault in every block that can have it."""
    model = model_of(load(DEFAULT_MODEL), (224, 224), batch=Batch())
    faulty = model
    for fault in faults:
        faulty = spoiled(faulty, fault, targets(fault, model))
    names = [
        part.name for part, written in zip(model.submodules, faulty.submodules, strict=True) if written is not part
    ]
    save(write_graph(faulty, FUSED_INT8), tmp_path / "model.onnx")
    stages = check_parts(Bundle(tmp_path, open_bundle(bundle).manifest), model, None)
    assert {stage.faulty for stage in stages if stage.status != "not run"} == {tuple(names)}


def test_masks_do_not_blow_up_the_file():
    models = (model_of(load(DEFAULT_MODEL), size, batch=Batch()) for size in ((224, 224), (800, 1344)))
    small, large = (as_proto(write_graph(model, FUSED_INT8)).ByteSize() for model in models)
    assert large <= 1.25 * small


@pytest.mark.thorough
@pytest.mark.parametrize(("precision", "batch"), [("fp16", Batch()), ("int8", Batch(1, 8, 32))])
def test_tensorrt_fuses_all_attention_and_multiplies_in_int8(precision, batch, photos, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    model = model_of(load(DEFAULT_MODEL), (224, 224), batch=batch)
    two = shutil.copytree(photos / "0", tmp_path / "two", ignore=shutil.ignore_patterns("[69].png"))
    options = {"backend": "tensorrt", "precision": precision, "calibration_data": two}
    if precision == "int8":  # The scales do not matter here, only that all 51 layers are quantised.
        options |= {"calibration_method": "max", "calibration_sqnr": -99}
    request = parse_request(options)
    images = ImageSets.of(Feed.of(None, model.signature, model.preprocessing), two)
    save(write_graphs(model, request, images).final, tmp_path / "model.onnx")
    _, engine = build_engine(tmp_path / "model.onnx", model.signature, Target("tensorrt-rtx", "8.0"), request.engine)
    assert (engine.fused_attentions, engine.int8_multiplies) == (12, 51 if precision == "int8" else 0)
