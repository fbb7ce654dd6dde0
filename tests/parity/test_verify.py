import json
import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

import swin_deploy
from swin_deploy.bundle.store import Bundle, seal
from swin_deploy.exporters.integer import IntegerLinears
from swin_deploy.scoring.class_folders import classes_of
from swin_deploy.serving.runners import routes
from swin_deploy.serving.runners.checks.tally import Tally
from swin_deploy.support.sqnr import sqnr
from tests.models import randomised, saved, small_swin
from tests.processes import LEAN, MAIN, python


def with_fault(bundle, folder, tensor):
    """A copy whose graph has one tensor negated, with hashes that match, so that only the numbers can tell."""
    shutil.copytree(bundle, folder)
    model = onnx.load(folder / "model.onnx")
    (initializer,) = (item for item in model.graph.initializer if item.name.startswith(tensor))
    initializer.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(initializer), initializer.name))
    onnx.save(model, folder / "model.onnx")
    seal(Bundle(folder, bundle.manifest))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_verify_and_predict_need_neither_torch_nor_onnx(precision, bundles, photos):
    report = json.loads(python(LEAN + MAIN, "verify", bundles(precision).path, "--json").stdout)
    assert report["passed"]
    assert report["data"] == "4 samples stored in the bundle"
    assert len(json.loads(python(LEAN + MAIN, "predict", bundles(precision).path, photos, "--json").stdout)) == 12


def test_images_without_torch_is_a_missing_backend(bundles, photos):
    assert "pip install torch" in python(LEAN + MAIN, "verify", bundles().path, "--data", photos, status=3).stderr


def test_limits_come_from_flags_and_results_go_to_json_and_junit(bundles, photos, cli, tmp_path):
    arguments = ("verify", bundles("int8").path, "--data", photos, "--json", "--junit", tmp_path / "out.xml")
    report = json.loads(cli(*arguments, "--min-sqnr", 70, status=1).stdout)
    assert [stage["status"] for stage in report["stages"]] == ["passed"] * 6 + ["failed"] * 2
    suite = ElementTree.parse(tmp_path / "out.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), len(suite.findall("*/failure"))) == ("8", "2", 2)
    stage = json.loads(cli(*arguments, "--min-agreement", 50).stdout)["stages"][-1]
    assert [score["k"] for score in stage["accuracy"]] == [1, 5]


def test_a_missing_provider_leaves_no_green_junit_behind(bundles, cli, tmp_path):
    cli("verify", bundles().path, "--junit", tmp_path / "out.xml")
    unbuilt = bundles("fp16", backend="tensorrt", engine="none").path
    cli("verify", unbuilt, "--junit", tmp_path / "out.xml", "--provider", "tensorrt", status=3)
    assert ElementTree.parse(tmp_path / "out.xml").find("testsuite").get("failures") == "1"


def test_a_changed_file_is_a_failure_in_junit_too(own_bundle, cli, tmp_path):
    with (own_bundle / "samples.npz").open("ab") as file:
        file.write(b"\0")
    assert "samples.npz" in cli("verify", own_bundle, "--junit", tmp_path / "out.xml", status=2).stderr
    assert ElementTree.parse(tmp_path / "out.xml").find("*/*/failure") is not None


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("block", ["stage1.block2", "stage2.block1"])
def test_layers_names_the_faulty_block(precision, block, bundles, tmp_path, cli):
    tensor = f"{block}.fc2.{'scale' if precision == 'int8' else 'weight'}"
    faulty = with_fault(bundles(precision), tmp_path / "faulty", tensor)
    report = json.loads(cli("verify", faulty, "--layers", "--json", status=1).stdout)
    assert report["first_divergence"] == report["costliest"][0] == block
    assert [entry["name"] for entry in report["blocks"] if entry["diverges"]] == [block]


def test_layers_looks_at_the_path_that_failed(tmp_path, monkeypatch):
    sound = IntegerLinears.linear

    def faulty(self, g, x, layer):
        return g.op("Mul", sound(self, g, x, layer), 0.0 if layer.name == "stage2.block1.fc2" else 1.0)

    monkeypatch.setattr(IntegerLinears, "linear", faulty)  # The kernels do not run a function's body.
    source = saved(small_swin(), tmp_path / "a.pth")
    with monkeypatch.context() as patch:
        patch.setattr("swin_deploy.making.parity.stages.check_parts", lambda *arguments: [])
        bundle = swin_deploy.export(source, tmp_path / "bundle", size=32, precision="int8", min_sqnr=-20)
    report = swin_deploy.verify(bundle, layers=True, min_sqnr=20)
    assert report.first_divergence == "stage2.block1"
    assert "standard operators" in report.notes[-1]
    assert [stage.path for stage in report.stages if stage.faulty] == ["graph"]


def test_layers_finds_nothing_in_a_sound_features_bundle(bundles, cli):
    assert (
        "First block that diverges: none" in cli("verify", bundles("int8", outputs="features").path, "--layers").stdout
    )


@pytest.mark.slow
def test_a_moved_or_changed_checkpoint(tmp_path, photos):
    # Weights that another test has saved would be found in that test's file.
    source = saved(randomised(small_swin(), seed=103), tmp_path / "a.pth")
    bundle = swin_deploy.export(source, tmp_path / "bundle", size=32)
    moved = source.rename(tmp_path / "b.pth")
    with pytest.raises(swin_deploy.InputError, match="--model"):
        swin_deploy.verify(bundle, photos)
    assert swin_deploy.verify(bundle, photos, model=moved).passed
    with pytest.raises(swin_deploy.InputError, match="other weights"):
        swin_deploy.verify(bundle, photos, model=randomised(small_swin(), seed=1))


@pytest.mark.slow
def test_no_path_of_this_machine_ships(bundles, checkpoint_file, photos, tmp_path, cli, monkeypatch):
    folder = shutil.copytree(bundles(check_data=photos), tmp_path / "moved")
    monkeypatch.chdir(tmp_path)
    cli("report", "moved", "--data", photos, "--seconds", 0, "--output", "report.html")
    for path in (*folder.iterdir(), tmp_path / "report.html"):
        assert bytes(photos.parent) not in path.read_bytes()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    assert "--model" in cli("verify", "moved", "--data", photos, status=2).stderr
    shutil.copy(checkpoint_file, tmp_path)
    assert swin_deploy.verify("moved", photos).passed


@pytest.mark.parametrize("name", ["manifest.json", "model.onnx", "samples.npz", "model.plan", "../link.xml"])
def test_junit_never_overwrites_the_bundle(name, own_bundle, cli):
    (own_bundle.parent / "link.xml").symlink_to(own_bundle / "model.onnx")
    assert "would overwrite" in cli("verify", own_bundle, "--junit", own_bundle / name, status=2).stderr
    cli("verify", own_bundle, "--junit", own_bundle / "parity.xml")


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt, 130), (ZeroDivisionError, 70)])
def test_only_a_failed_gate_exits_with_1(error, status, bundles, tmp_path, cli, monkeypatch):
    def stop(*arguments):
        raise error

    cli("verify", bundles().path, "--junit", tmp_path / "out.xml")
    monkeypatch.setattr("swin_deploy.making.parity.verify.compare_with_samples", stop)
    cli("verify", bundles().path, "--junit", tmp_path / "out.xml", status=status)
    assert ElementTree.parse(tmp_path / "out.xml").find("*/*/failure") is not None


def test_junit_never_overwrites_what_a_bundle_links_to(own_bundle, cli, tmp_path):
    (own_bundle / "model.onnx").rename(tmp_path / "blob")
    (own_bundle / "model.onnx").symlink_to(tmp_path / "blob")
    for path in (own_bundle / "model.onnx", tmp_path / "blob"):
        assert "would overwrite" in cli("verify", own_bundle, "--junit", path, status=2).stderr


def test_measures():
    assert sqnr(np.array([[3.0, 4.0]]), np.array([[3.0, 4.5]])) == pytest.approx(20)
    assert sqnr(np.ones((1, 2)), np.array([[1, np.nan]])) < 0
    # Of 100 images of class 0, the bundle loses 10 and gains 2.
    reference, bundle = np.eye(6)[[0] * 90 + [1] * 10], np.eye(6)[[1] * 10 + [0] * 82 + [1] * 8]
    tally, runner_up = Tally(classify=True), 0.5 * np.eye(6)[0]
    tally.add(["x"] * 100, {"logits": reference + runner_up}, {"logits": bundle + runner_up})
    top1, top5 = tally.accuracy(dict.fromkeys(range(100), 0))
    assert (tally.agreement, top1.reference, top1.bundle, top5.bundle) == (88, 90, 82, 100)
    assert top1.interval == pytest.approx((-14.60, -1.08), abs=0.01)


@pytest.mark.parametrize(
    ("folders", "labels", "classes"),
    [
        (["2", "0", "002"], (), [2, 0, 2]),
        (["Great_White", "cafe\u0301"], ("café", "b", "great white, shark"), [2, 0]),
        (["1", "10"], ("1", "10", "2"), [0, 1]),
        (["n02000000", "n01000000", "n03000000"], ("a", "b", "c"), [1, 0, 2]),
        (["val/b", "val/a"], ("a", "b", "c"), [1, 0]),
        (["n02000000", "n01000000"], (), None),
        (["crane"], ("crane", "crane", "c"), None),
        (["1", "3"], (), None),
        (["1", ""], (), None),
    ],
)
def test_class_folders(folders, labels, classes):
    assert classes_of([Path("root", folder, "x.jpg") for folder in folders], Path("root"), 3, labels)[0] == classes


def test_a_new_row_on_the_cpu_is_opened_by_its_own_function(bundles, monkeypatch):
    def open_with_a_fault(bundle, **settings):
        runner = routes.STANDARD.open(bundle, **settings)
        run = runner._run
        runner._run = lambda **inputs: {name: -output for name, output in run(**inputs).items()}
        return runner

    bundle = bundles()
    new = replace(routes.STANDARD, name="new", provider="ours", open=open_with_a_fault)
    monkeypatch.setattr(routes, "ROUTES", (*routes.ROUTES, new))
    assert {stage.path for stage in swin_deploy.verify(bundle).stages if stage.status == "failed"} == {"new"}
