"""`swin-deploy portable`, and its file in stock runtimes."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import swin_deploy
from swin_deploy.images.synthetic import dead_leaves
from swin_deploy.making.portable import assembly
from swin_deploy.making.portable.agreement import limits_for, measures_of
from swin_deploy.tasks.options import ResultOptions
from tests.conftest import LABELS
from tests.processes import python
from tests.trained.shapes import scene, write_scenes

RELEASED = Path(__file__).parents[1] / "bundle/released"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "portable.onnx"


@pytest.fixture
def runtimes(openvino, file):
    """A function from a picture to the file's outputs, for each runtime."""

    def opened():
        session = onnxruntime.InferenceSession(file)
        names = [output.name for output in session.get_outputs()]
        compiled = openvino.compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        return [
            lambda image: dict(zip(names, session.run(None, {"image": image}), strict=True)),
            lambda image: {port.any_name: array for port, array in compiled(image).items()},
        ]

    return opened


def test_a_classifier_in_both_runtimes(bundles, cli, file, runtimes):
    bundle = bundles("int8")
    assert "5 pictures" in cli("portable", bundle.path, "--output", file).stdout
    model = onnx.load(file)
    onnx.checker.check_model(model, full_check=True)
    assert (len(model.functions), [entry.domain for entry in model.opset_import]) == (0, [""])
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert (metadata["task"], json.loads(metadata["labels"])) == ("single-label", LABELS)
    image = dead_leaves(9, (75, 41), 3)
    (wanted,) = swin_deploy.load(bundle, kernels=False).results(image)
    for run, tolerance in zip(runtimes(), (1e-6, 0.02), strict=True):
        np.testing.assert_allclose(run(image)["probabilities"], wanted.probabilities, atol=tolerance)


def thorough(name):
    return pytest.param(name, marks=pytest.mark.thorough)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["upernet", *map(thorough, ("swin2sr", "dpt", "matting", "mask_rcnn", "mask2former", "grounding_dino"))],
)
def test_a_trained_model_in_both_runtimes(name, trained_bundles, cli, file, runtimes, tmp_path):
    bundle = trained_bundles(name)
    cli("portable", bundle.path, "--output", file, "--check-data", write_scenes(tmp_path / "scenes", [5]))
    runner = swin_deploy.load(bundle)
    task = runner.finisher(1, ResultOptions(), {}).task
    seed = 1 if name == "grounding_dino" else 7  # Its prompt names a disc.
    sizes = [(23, 30) if task.name == "image" else (100, 130)]
    if name == "mask_rcnn":
        sizes.append((98, 222))  # At its first image, torchvision would guess other strides for this shape.
    for run in runtimes():
        for image in (scene(seed, size).pixels for size in sizes):
            measures = measures_of(task, runner.results(image)[0], run(image))
            assert all(limit.is_met_by(measures[limit.measure]) for limit in limits_for(bundle.manifest, task))
        if task.name == "image":
            with pytest.raises(Exception, match="never shrinks"):
                run(np.zeros((40, 20, 3), np.uint8))


@pytest.mark.thorough
def test_a_detectors_graphs_declare_the_shapes_that_they_give(trained_bundles, cli, file):
    bundle = trained_bundles("mask_rcnn")
    cli("portable", bundle.path, "--output", file)
    for image in (scene(7, (100, 130)).pixels, np.full((70, 60, 3), 150, np.uint8)):
        pixel_values = swin_deploy.load(bundle).preprocess(image)
        for path, feeds in ((file, {"image": image}), (bundle.path / "model.onnx", {"pixel_values": pixel_values})):
            graph = onnx.load(path).graph
            arrays = [*feeds.values(), *onnxruntime.InferenceSession(path).run(None, feeds)]
            named = {}
            for value, array in zip([*graph.input, *graph.output], arrays, strict=True):
                for axis, length in zip(value.type.tensor_type.shape.dim, array.shape, strict=True):
                    assert length == (named.setdefault(axis.dim_param, length) if axis.dim_param else axis.dim_value)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["fp32-multi-label", "int8-range", "fp16-segmenter", "tensorrt-int8-segmenter"])
def test_a_released_bundle_needs_no_torch(name, file):
    script = "import sys; sys.modules['torch'] = None; from swin_deploy.cli import main; main()"
    assert "Wrote" in python(script, "portable", RELEASED / name, "--output", file).stdout


@pytest.mark.thorough
def test_a_prompt_and_a_threshold_are_fixed_in_the_file(trained_bundles, cli, file):
    bundle = trained_bundles("grounding_dino")
    cli("portable", bundle.path, "--output", file, "--prompt", "a square.", "--threshold", 0.1)
    session = onnxruntime.InferenceSession(file)
    image = scene(7, (100, 130)).pixels
    (wanted,) = swin_deploy.load(bundle).results(image, prompt="a square.", threshold=0.1)
    assert wanted.detections
    assert session.run(["scores"], {"image": image})[0] == pytest.approx([x.score for x in wanted.detections], abs=1e-4)
    assert session.get_modelmeta().custom_metadata_map["labels"] == '["a square"]'


def test_a_file_that_disagrees_is_not_published(cli, file, monkeypatch):
    def with_another_crop(g, image, manifest):
        return right(g, image, replace(manifest, preprocessing=replace(manifest.preprocessing, crop_fraction=0.8)))

    right = assembly.model_input
    monkeypatch.setattr(assembly, "model_input", with_another_crop)
    file.write_text("earlier")
    assert (
        "differs from the bundle" in cli("portable", RELEASED / "fp32-multi-label", "--output", file, status=1).stderr
    )
    assert [path.read_text() for path in file.parent.iterdir()] == ["earlier"]


def test_refusals(own_bundle, cli, file):
    for arguments, cause in [
        ((own_bundle, "--output", own_bundle / "model.onnx"), "overwrite a file of the bundle"),
        ((own_bundle, "--output", file.with_suffix(".jpg")), "ends in .onnx"),
        ((own_bundle, "--output", file, "--threshold", 0.3), "--threshold is for"),
        ((RELEASED / "int8-whole", "--output", file), "only raw outputs"),
    ]:
        assert cause in cli("portable", *arguments, status=2).stderr
    assert not file.exists()
