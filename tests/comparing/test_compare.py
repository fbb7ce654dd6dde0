"""`compare`, and the report on bundles of different weights."""

import json
import os
import shutil
import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import yaml
from click.testing import CliRunner
from PIL import Image

import swin_deploy
from swin_deploy.bundle.signature import Batch, Port
from swin_deploy.bundle.sizes import SizeRange
from swin_deploy.bundle.store import Bundle, open_bundle, seal
from swin_deploy.cli import main
from swin_deploy.making.parity.routes import cpu_runner
from swin_deploy.measuring.comparing import comparison
from swin_deploy.measuring.comparing.interface import interface_changes
from swin_deploy.measuring.comparing.pair import Pair
from swin_deploy.measuring.timing.interleave import interleave
from swin_deploy.serving.runners.checks.candidates import run_batch
from swin_deploy.serving.runners.routes import STANDARD
from swin_deploy.serving.runners.samples import write_samples
from swin_deploy.tasks import DepthMap
from tests.comparing.conftest import OPTIONS
from tests.parity.test_verify import LEAN, MAIN
from tests.processes import python
from tests.trained.shapes import scene

STORED = Path(__file__).parents[1] / "bundle"


@pytest.fixture
def compare(cli, monkeypatch):
    monkeypatch.setattr(comparison, "interleave", partial(interleave, rounds=1))

    def run(*arguments, status=0):
        result = cli("compare", *arguments, "--seconds", 0, "--threads", 1, "--json", status=status)
        document = json.loads(result.stdout)
        assert document.get("verdict", document.get("error")) in result.stderr
        return document

    return run


def test_a_drop_fails_and_names_the_class_and_the_images(team, compare, cli, tmp_path):
    arguments = (team / "weak", team / "good", "--data", team / "images")
    found = compare(*arguments, "--junit", tmp_path / "out.xml", status=1)
    (top_1,) = found["accuracy"]
    assert (top_1["new"], top_1["old"]) == pytest.approx((200 / 3, 100))
    assert top_1["interval"][0] < top_1["difference"] < top_1["interval"][1] < 0
    assert [each["measure"] for each in found["lost_most"]] == ["accuracy_of_blue"]
    assert (found["answers"]["changed"], found["interface"]) == (10, [])
    assert {(each["old"][:4], each["new"][:5]) for each in found["answers"]["most_changed"]} == {("blue", "green")}
    assert 'failures="1"' in (tmp_path / "out.xml").read_text()
    assert "accuracy of blue" in cli("compare", *arguments, "--seconds", 0, "--max-drop", 34).stdout
    assert compare(team / "good", team / "weak", "--data", team / "images")["passed"]


def test_a_new_bundle_that_passes_at_chance_gets_a_warning(team, compare):
    found = compare(team / "shifted", team / "good", "--data", team / "images", "--max-drop", 100)
    assert "shifted is near chance" in found["notes"][-1]


def test_a_multi_label_bundle_with_every_label_on_fails(team, compare, edited):
    new, old = (edited(team / "good") for _ in range(2))
    for folder, shift in ((new, 100), (old, -2.5)):
        model = onnx.load(folder / "model.onnx")
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(shift), "shift"))
        last = next(node for node in model.graph.node if "logits" in node.output)
        last.output[0] = "unshifted"
        model.graph.node.append(onnx.helper.make_node("Add", ["unshifted", "shift"], ["logits"]))
        onnx.save(model, folder / "model.onnx")
        bundle = Bundle(folder, replace(open_bundle(team / "good").manifest, task="multi-label"))
        with cpu_runner(bundle, STANDARD) as runner:
            write_samples(bundle, partial(run_batch, runner))
        seal(bundle)
    assert "near chance" in compare(new, old, "--data", team / "images", status=1)["verdict"]


def test_it_needs_neither_torch_nor_onnx_and_a_bundle_equals_itself(team):
    quiet = "import swin_deploy.measuring.timing.interleave as timing; timing._fall_quiet = lambda: None\n"
    arguments = ("compare", team / "good", team / "good", "--data", team / "images", "--seconds", 0, "--json")
    found = json.loads(python(LEAN + "\n" + quiet + MAIN, *arguments).stdout)
    assert (found["answers"]["most_changed"], found["accuracy"][0]["difference"]) == ([], 0)
    assert found["speed"]["ratio"] > 0


def test_without_labels_accuracy_is_not_compared(team, compare):
    for data in ((), ("--data", team / "images/red")):
        found = compare(team / "shifted", team / "good", *data)
        assert "accuracy was not compared" in found["verdict"]
    assert found["answers"]["changed"] == 10


def test_labels_in_another_order_break_a_client_although_no_answer_changes(team, compare, edited):
    reordered = edited(team / "shifted", labels=("blue", "red", "green"))
    found = compare(reordered, team / "good", "--data", team / "images", status=1)
    assert "in another order" in found["verdict"]
    assert (found["answers"]["changed"], found["accuracy"][0]["new"]) == (0, 100)


def test_an_added_class_is_scored_on_both_sides(team, compare, edited):
    old = edited(team / "good", labels=("red", "green", "grey"))
    found = compare(edited(team / "shifted", labels=("blue", "red", "green")), old, "--data", team / "images", status=1)
    assert (found["accuracy"][0]["new"], found["accuracy"][0]["old"]) == pytest.approx((100, 200 / 3))


def test_embeddings_are_compared_as_tensors(team, compare, edited, tmp_path):
    old = swin_deploy.export(team / "good.pth", tmp_path / "old", **OPTIONS, outputs="embedding,features")
    new = edited(old, preprocessing=replace(old.manifest.preprocessing, resize="crop", crop_fraction=0.5))
    answers = compare(new, old.path, "--data", team / "images/red")["answers"]
    assert (answers["changed"], 0 < answers["measures"]["cosine_similarity"] < 99) == (10, True)


def test_an_image_that_only_the_new_bundle_fails_on_is_a_failure(team, compare, edited):
    settings = open_bundle(team / "good").manifest.preprocessing
    new = edited(team / "good", preprocessing=replace(settings, std=(1e-38,) * 3))
    found = compare(new, team / "good", "--data", team / "images", status=1)
    assert (found["checks"][1]["status"], "not finite" in found["verdict"]) == ("failed", True)


def test_another_task_is_a_verdict_and_not_an_error(team, compare, edited):
    found = compare(edited(team / "good", task="regression"), team / "good", "--data", team / "images", status=1)
    assert (found["interface"][0]["what"], found["answers"]) == ("task", None)


@pytest.mark.parametrize(("task", "measure"), [("regression", "relative_error"), ("multi-label", "agreement")])
def test_other_heads(task, measure, team, compare, edited):
    new, old = (edited(team / name, task=task) for name in ("shifted", "good"))
    answers = compare(new, old, "--data", team / "images/red")["answers"]
    assert (answers["changed"] > 0, next(iter(answers["measures"]))) == (True, measure)


def test_an_unreadable_image_is_refused_and_junit_says_so(team, compare, tmp_path):
    images = shutil.copytree(team / "images", tmp_path / "images")
    (images / "red/3.png").write_text("not an image")
    found = compare(team / "good", team / "good", "--data", images, "--junit", tmp_path / "out.xml", status=2)
    assert "3.png" in found["error"]
    assert 'failures="1"' in (tmp_path / "out.xml").read_text()


RANGE = SizeRange((32, 32), (32, 32), (64, 64))
TEXT = {"ids": Port("int64", (4,))}


@pytest.mark.parametrize(
    ("before", "after", "breaks"),
    [
        ({}, {"labels": ("red", "green", "navy")}, True),
        ({}, {"labels": ("red", "green", "blue", "grey")}, True),
        ({}, {"labels": ("red", "green")}, True),
        ({}, {"labels": ()}, True),
        ({"labels": ()}, {}, False),
        ({}, {"precision": "int8"}, False),
        ({}, {"mean": (0.5, 0.5, 0.5)}, True),
        ({"input_type": "uint8"}, {"input_type": "uint8", "mean": (0.5, 0.5, 0.5)}, False),
        ({}, {"interpolation": "nearest"}, False),
        ({}, {"input_type": "uint8"}, True),
        ({}, {"size": (64, 64)}, True),
        ({}, {"sizes": RANGE}, False),
        ({"sizes": RANGE}, {}, True),
        ({"sizes": RANGE}, {"sizes": replace(RANGE, multiple=32)}, True),
        ({}, {"batch": Batch(1, 1, 4)}, True),
        ({}, {"batch": Batch(1, 1, 16)}, False),
        ({}, {"outputs": {"logits": (3,), "embedding": (8,)}}, False),
        ({"outputs": {"logits": (3,), "embedding": (8,)}}, {}, True),
        ({}, {"outputs": {"logits": (4,)}}, True),
        ({"outputs": {"stage1": (8, 8, 8)}}, {"outputs": {"stage1": (8, 8, 8)}, "sizes": RANGE}, False),
        ({}, {"inputs": TEXT}, True),
        ({"inputs": TEXT}, {"inputs": {"ids": Port("int64", (5,))}}, True),
    ],
)
def test_what_breaks_a_client(before, after, breaks, team):
    manifest = open_bundle(team / "good").manifest

    def changed(value, changes):
        return replace(value, **{name: each for name, each in changes.items() if name in vars(value)})

    old, new = (
        replace(changed(manifest, c), **{s: changed(getattr(manifest, s), c) for s in ("signature", "preprocessing")})
        for c in (before, after)
    )
    assert interface_changes(new, old)[0].breaks == breaks


@pytest.mark.parametrize("folder", sorted(file.parent for file in STORED.rglob("manifest.json")), ids=lambda p: p.name)
def test_every_stored_bundle_equals_itself(folder, compare, photos, tmp_path):
    bundle = open_bundle(folder)
    arguments = [folder, folder, "--data", photos / "0", "--provider", "cpu"]
    if bundle.manifest.signature.inputs:
        with swin_deploy.load(bundle, provider="cpu") as runner:
            ports = bundle.manifest.signature.inputs
            np.savez(tmp_path / "a.npz", **{k: x[:1] if ports[k].batched else x for k, x in runner.examples.items()})
        arguments += ["--inputs", tmp_path / "a.npz"]
    answers = compare(*arguments)["answers"]
    assert (answers["images"], answers["changed"]) == (4, 0)


@pytest.mark.slow
def test_a_segmenter_with_other_preprocessing_and_with_swapped_labels(trained_bundles, scenes, compare, edited):
    old = trained_bundles("upernet")
    data = ("--data", scenes / "images", "--truth", scenes / "masks")
    background, disc, square = old.manifest.labels
    found = compare(edited(old, labels=(background, square, disc)), old.path, *data, "--tile", status=1)
    assert {each["measure"] for each in found["lost_most"]} == {f"iou_of_{disc}", f"iou_of_{square}"}
    assert all(each["interval"][1] < 0 for each in found["accuracy"])
    coarse = edited(old, preprocessing=replace(old.manifest.preprocessing, interpolation="nearest"))
    found = compare(coarse, old.path, *data, "--max-drop", 10)
    assert 90 < found["answers"]["measures"]["pixel_agreement"] < 100


def test_depth_is_scored_on_the_pixels_that_both_bundles_saw(team):
    runner = swin_deploy.load(team / "good")
    cropped, whole = np.array([[np.nan, 2, 3]]), np.array([[4, 5, np.nan]])
    sides = iter([[DepthMap(cropped)], [DepthMap(whole)]])
    images = SimpleNamespace(task=lambda runner: None, results=lambda runner, threshold: next(sides))
    ((new, old),) = Pair(runner, runner, images).results(images)
    np.testing.assert_equal([new.depth, old.depth], [[[np.nan, 2, np.nan]], [[np.nan, 5, np.nan]]])


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["mask_rcnn", "dpt", "matting", "swinir"])
def test_every_task_with_its_truth(name, trained_bundles, scenes, compare, edited, tmp_path):
    old = trained_bundles(name)
    data, truth = scenes / "images", scenes / "coco.json"
    if name != "mask_rcnn":
        data, truth = tmp_path / "images", tmp_path / "truth"
        data.mkdir()
        truth.mkdir()
        for seed in range(2):
            made = scene(seed)
            answers = {"dpt": Image.fromarray(made.depth), "matting": Image.fromarray(made.classes > 0).convert("L")}
            answers.get(name, made.image).save(truth / f"{seed}.tif")
            made.image.reduce(2 if name == "swinir" else 1).save(data / f"{seed}.png")
    settings = old.manifest.preprocessing
    spoilt = edited(old, preprocessing=replace(settings, std=tuple(-4 * each for each in settings.std)))
    found = compare(spoilt, old.path, "--data", data, "--truth", truth, status=1)
    assert [check["status"] for check in found["checks"]] == ["failed", "passed", "failed", "passed"]
    assert found["answers"]["changed"]
    assert all(each["interval"] for each in found["accuracy"])


@pytest.mark.slow
def test_the_report_compares_bundles_of_different_weights(team, cli, edited, tmp_path, monkeypatch):
    monkeypatch.setattr("swin_deploy.measuring.timing.bench.measure_footprint", lambda *_, **__: (0.1, 100.0))
    source = open_bundle(team / "good").manifest.source
    old = edited(team / "good", source=replace(source, name="gone.pth", sha256="0" * 64))
    page = tmp_path / "report.html"
    options = ("--model", team / "weak.pth", "--data", team / "images", "--seconds", 0, "--output", page)
    cli("report", team / "weak", old, *options)
    for part in ("must not replace", "66.67%", "accuracy of blue", "Old: <b>blue", "nor parity on any images"):
        assert part in page.read_text("utf-8")


def test_the_report_draws_both_masks(trained_bundles, scenes, cli, edited, tmp_path, monkeypatch):
    monkeypatch.setattr("swin_deploy.measuring.report.page.run_benchmark", lambda *arguments: None)
    manifest = trained_bundles("upernet").manifest
    background, disc, square = manifest.labels
    old = edited(trained_bundles("upernet"), source=replace(manifest.source, name="gone", sha256="0" * 64))
    new = edited(old, labels=(background, square, disc))
    data = ("--data", scenes / "images", "--truth", scenes / "masks")
    cli("report", new, old, *data, "--output", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert (page.count('alt="Old: '), page.count('alt="New: '), "IoU of disc" in page) == (4, 4, True)


@pytest.mark.slow
def test_the_workflows_commands(team, tmp_path, monkeypatch):
    """A first release, and then a model that lost a class."""
    workflow = yaml.safe_load((Path(__file__).parents[2] / ".github/workflows/parity.yml").read_text())
    steps = {step.get("name"): step.get("run") for step in workflow["jobs"]["gate"]["steps"]}
    summary = tmp_path / "summary.md"
    (tmp_path / "labels.json").write_text(json.dumps(OPTIONS["labels"]))
    options = "--size 32 --resize squash --mean 0 --std 1 --labels labels.json --batch 1:2:8"
    settings = {"MODEL": team / "weak.pth", "OPTIONS": options, "IMAGES": team / "images"}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("swin_deploy.measuring.report.page.run_benchmark", lambda *arguments: None)

    def shell(step, command, summary):
        environment = os.environ | workflow["env"] | settings | {"GITHUB_STEP_SUMMARY": summary}
        script = f"swin-deploy() {{ {command}; }}\n{steps[step]}"
        return subprocess.run(["bash", "-eo", "pipefail", "-c", script], env=environment).returncode

    def run(step):
        """The shell gives the arguments, the command runs in this process, and the shell gets its result."""
        Path("arguments").write_text("--version")
        shell(step, 'printf "%s\\n" "$@" > arguments', os.devnull)
        arguments = Path("arguments").read_text().splitlines()
        result = CliRunner().invoke(main, [*arguments, "--seconds=0"] if "compare" in arguments else arguments)
        Path("output").write_text(result.stdout, "utf-8")
        return shell(step, f"cat output; return {result.exit_code}", summary)

    assert (run("Export"), run("Compare with the last release")) == (0, 0)
    assert "first release" in summary.read_text()
    shutil.copytree(team / "good", tmp_path / "released")
    assert (run("Compare with the last release"), run("Write the report")) == (1, 0)
    for file in (summary, tmp_path / "report.html"):
        assert "bundle must not replace released" in file.read_text("utf-8")
