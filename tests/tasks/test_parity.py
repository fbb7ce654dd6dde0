"""Parity in each task's own units, against eager and against the truth."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import swin_deploy
from swin_deploy import InputError
from swin_deploy.bundle.decoding import Decoding
from swin_deploy.bundle.limits import Limits
from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.images.feed import Feed
from swin_deploy.images.placement import Placement
from swin_deploy.making.parity.task_check import TaskTally, task_of
from swin_deploy.making.parity.truth.answers import read_answers, truth_stage
from swin_deploy.scoring.boxes import TrueBoxes
from swin_deploy.scoring.options import TruthOptions
from swin_deploy.serving.runners.checks.candidates import Candidate
from swin_deploy.serving.runners.onnxruntime import OnnxRuntimeRunner
from swin_deploy.tasks import TASKS
from swin_deploy.tasks.options import Reading
from tests.trained.shapes import scene


def stages(report, check):
    return [stage for stage in report.stages if stage.check == check]


@pytest.mark.parametrize(
    ("name", "measure", "value"),
    [("upernet", "miou", 100), ("dpt", "relative_error", 0), ("matting", "alpha_error", 0)],
)
def test_the_gate_gives_the_tasks_figures(name, measure, value, trained_bundles):
    found = stages(trained_bundles(name).manifest.parity, "task")
    assert {stage.status for stage in found} == {"passed"}
    assert found[-1].measures[measure] == pytest.approx(value, abs=0.05)


@pytest.mark.slow
def test_nearest_neighbour_enlargement_passes_in_db_and_fails_in_psnr(trained_bundles, scenes, monkeypatch):
    bundle = trained_bundles("swin2sr", precision="int8")

    def enlarged(self, pixel_values):
        return {"reconstruction": pixel_values.repeat(2, axis=2).repeat(2, axis=3)}

    monkeypatch.setattr(OnnxRuntimeRunner, "_run", enlarged)
    monkeypatch.setattr("swin_deploy.making.parity.stages.check_parts", lambda *_: [])
    report = swin_deploy.verify(bundle, scenes / "images")
    assert all(stage.sqnr > 15 for stage in stages(report, "outputs"))
    assert {stage.status for stage in stages(report, "task")} == {"failed"}
    assert "below 40.0 dB" in stages(report, "task")[0].detail
    assert stages(swin_deploy.verify(bundle, scenes / "images", min_psnr=20), "task")[0].status == "passed"


def judged(name, decoding, reference, outputs):
    task = TASKS[name](decoding, (), Preprocessing("squash"), 0.5)
    measures = task.measures(task.compare(reference, outputs, Placement.filling((64, 64))))
    return measures, all(limit.is_met_by(measures[limit.measure]) for limit in task.limits(Limits()))


@pytest.mark.parametrize("factor", [1, 100])
def test_near_ties_between_classes_are_no_errors_but_a_lost_class_is(factor):
    decoding = Decoding("map", {"map": "y"}, classes=3)
    scores = np.zeros((3, 64, 64), np.float32)
    scores[0] = 5
    scores[1, :8] = 4.99
    scores[2, -4:, -4:] = 9
    tipped = scores + np.array([0, 0.02, 0], np.float32)[:, None, None]
    measures, passed = judged("segmentation", decoding, {"y": factor * scores}, {"y": factor * tipped})
    assert (measures["pixel_agreement"], passed) == (87.5, True)
    without_third = np.where(np.arange(3)[:, None, None] == 2, 0, scores)
    measures, passed = judged("segmentation", decoding, {"y": factor * scores}, {"y": factor * without_third})
    assert (measures["pixel_agreement"] > 99, passed) == (True, False)


@pytest.mark.parametrize(
    ("change", "matched"),
    [
        (lambda y: {key: value[::-1] for key, value in y.items()}, 100),
        (lambda y: y | {"scores": y["scores"] - 0.02}, 100),
        (lambda y: y | {"boxes": y["boxes"] + 5}, 0),
        (lambda y: y | {"labels": y["labels"] + 1}, 0),
        (lambda y: {key: value[1:] for key, value in y.items()}, 50),
    ],
)
def test_the_order_of_boxes_and_a_score_at_the_threshold_are_no_errors(change, matched):
    boxes = np.array([[0.0, 0, 20, 20], [30, 30, 50, 60]])
    reference = {"boxes": boxes, "scores": np.array([0.9, 0.51]), "labels": np.array([1, 2])}
    measures, passed = judged(
        "detection", Decoding("boxes", {key: key for key in reference}), reference, change(reference)
    )
    assert (measures["boxes_matched"], passed) == (matched, matched == 100)


def tallied(reference, *outputs):
    """The stage for a detector that gives these outputs for as many real images."""
    task = TASKS["detection"](Decoding("boxes", {key: key for key in reference}), (), Preprocessing("squash"), 0.5)
    tally = TaskTally(task)
    for number, found in enumerate(outputs):
        batch = SimpleNamespace(names=[str(number)], placements=[Placement.filling((64, 64))])
        tally.add(batch, *({key: np.array([value]) for key, value in side.items()} for side in (reference, found)))
    return tally.stage(Candidate("graph", "no runner", 0), Limits(), is_synthetic=False)


def test_images_with_every_box_matched_are_ranked_by_their_overlap():
    reference = {"boxes": [[0.0, 0, 40, 40]], "scores": [0.9], "labels": [1]}
    stage = tallied(reference, reference | {"scores": [0.8]}, reference | {"boxes": [[0.0, 0, 40, 41]]})
    assert [image.name for image in stage.worst_images] == ["1", "0"]


def test_real_images_in_which_nothing_is_found_are_not_called_synthetic():
    weak = {"boxes": [[0.0, 0, 40, 40]], "scores": [0.3], "labels": [1]}
    assert tallied(weak, weak).detail.endswith("a score of 0.5 or more. Give images of what the model knows")


@pytest.mark.slow
def test_miou_against_true_masks(trained_bundles, scenes, cli):
    bundle = trained_bundles("upernet")
    arguments = ("verify", bundle.path, "--data", scenes / "images", "--truth", scenes / "masks", "--json")
    document = json.loads(cli(*arguments, "--min-accuracy", 99.9, status=1).stdout)
    (stage,) = [stage for stage in document["stages"] if stage["status"] == "failed"]
    files = sorted((scenes / "images").rglob("*.png"))
    found = np.stack([result.classes for result in swin_deploy.load(bundle).results(files)])
    wanted = np.stack([Image.open(file) for file in sorted((scenes / "masks").rglob("*.png"))])
    ious = [((found == c) & (wanted == c)).sum() / ((found == c) | (wanted == c)).sum() for c in range(3)]
    assert stage["measures"]["miou"] == pytest.approx(100 * np.mean(ious))
    assert stage["reference_measures"] == pytest.approx(stage["measures"], abs=0.01)


def scored(bundle, images, truth, reduce_labels=False):
    """The stage of `verify --truth`, without the others. The bundle stands in for its reference."""
    feed = Feed.of(images, bundle.manifest.signature, bundle.manifest.preprocessing)
    answers = read_answers(
        bundle, feed, TruthOptions(truth=truth, reduce_labels=reduce_labels), Limits(), None, Reading()
    )
    with swin_deploy.load(bundle, threads=1) as runner:
        return truth_stage(answers, answers.compared(runner), runner.run_some, Candidate("graph", runner, 0), None)


@pytest.mark.slow
def test_ap_against_a_coco_file(trained_bundles, scenes):
    bundle = trained_bundles("mask_rcnn")
    stage = scored(bundle, scenes / "images", scenes / "coco.json")
    assert stage.status == "passed"
    assert min(stage.measures["mask_ap"], stage.measures["box_ap"]) > 60
    assert stages(bundle.manifest.parity, "task")[-1].measures["instances_matched"] == 100


def average_precision(bundle, scenes, folder, change):
    document = json.loads((scenes / "coco.json").read_text())
    change(document)
    (folder / "coco.json").write_text(json.dumps(document))
    files = sorted((scenes / "images").glob("*.png"))
    truth = TrueBoxes(task_of(bundle), files, folder / "coco.json")
    results = swin_deploy.load(bundle, threads=1).results(files)
    return truth.measures([truth.compare(position, result) for position, result in enumerate(results)])


@pytest.mark.parametrize("lists", [("annotations",), ("images", "categories"), ("annotations", "images", "categories")])
def test_numbers_that_are_written_as_text_give_the_same_ap(lists, trained_bundles, scenes, tmp_path):
    def as_text(document):
        for entry in (entry for name in lists for entry in document[name]):
            entry.update({key: str(value) for key, value in entry.items() if isinstance(value, int)})

    arguments = (trained_bundles("mask_rcnn"), scenes, tmp_path)
    assert average_precision(*arguments, as_text) == average_precision(*arguments, lambda document: None)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("annotations", {"bbox": [0, 0, float("nan"), 9]}, "Annotation 1 .* not finite"),
        ("annotations", {"category_id": 99}, "Annotation 1 .*99"),
        ("images", {"file_name": "train/a.png"}, "lists train/a.png, whose folders"),
    ],
)
def test_a_faulty_annotation_is_named(name, change, message, trained_bundles, scenes, tmp_path):
    with pytest.raises(InputError, match=message):
        average_precision(trained_bundles("mask_rcnn"), scenes, tmp_path, lambda coco: coco[name][0].update(change))


def test_psnr_against_original_pictures(trained_bundles, tmp_path):
    original = scene(0, (91, 80)).image
    small = original.crop((0, 0, 80, 90)).resize((40, 45), Image.BICUBIC)
    for name, image in (("original", original), ("small", small)):
        (tmp_path / name).mkdir()
        image.save(tmp_path / name / "a.png")
    bundle = trained_bundles("swinir")
    (stage,) = stages(swin_deploy.verify(bundle, tmp_path / "small", truth=tmp_path / "original"), "truth")
    error = swin_deploy.load(bundle).results(small)[0].pixels / 255 - np.asarray(original)[:90] / 255
    assert stage.measures["psnr"] == pytest.approx(-10 * np.log10(np.mean(error**2)), abs=0.01)
    assert stage.reference_measures["psnr"] == pytest.approx(stage.measures["psnr"], abs=0.01)


def test_answers_and_limits_that_do_not_fit_are_refused(trained_bundles, scenes, tmp_path):
    bundle = trained_bundles("upernet")
    masks = shutil.copytree(scenes / "masks", tmp_path / "masks")
    (masks / "b.png").unlink()
    for options, message in [
        ({"truth": masks}, "no files named b"),
        ({"truth": scenes / "images"}, "its own answer"),
        ({"truth": scenes / "coco.json"}, "not a folder"),
        ({"min_psnr": 30}, "does not apply to the task segmentation"),
        ({"reduce_labels": True}, "Give those with --truth"),
    ]:
        with pytest.raises(InputError, match=message):
            swin_deploy.verify(bundle, scenes / "images", **options)


@pytest.mark.slow
def test_the_report_shows_both_results_and_their_difference(trained_bundles, scenes, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "swin_deploy.measuring.timing.bench.measure_footprint", lambda *arguments, **options: (0.1, 100.0)
    )
    bundle = trained_bundles("swin2sr", precision="int8")
    cli("report", bundle.path, "--data", scenes / "images", "--seconds", 0, "--output", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert [page.count(f'alt="{caption}"') for caption in ("Eager PyTorch", "Bundle", "Difference")] == [4] * 3
    figures = [float(part.split()[0]) for part in page.split('class="result"><b>PSNR ')[1:]]
    assert figures == sorted(figures)


@pytest.mark.slow
def test_an_miou_near_chance_fails_and_names_the_flag_for_masks_that_count_from_one(trained_bundles, scenes, tmp_path):
    bundle = trained_bundles("upernet")

    def truth(name, change):
        for file in (scenes / "masks").rglob("*.png"):
            copy = tmp_path / name / file.relative_to(scenes / "masks")
            copy.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(change(np.asarray(Image.open(file)))).save(copy)
        return tmp_path / name

    images = scenes / "images"
    stage = scored(bundle, images, truth("shifted", lambda mask: (mask + 1) % 3))
    assert (stage.status, "near chance" in stage.detail) == ("failed", True)
    from_one = truth("from one", lambda mask: mask + 1)
    with pytest.raises(InputError, match="--reduce-labels"):
        scored(bundle, images, from_one)
    (stage,) = stages(swin_deploy.verify(bundle, images, truth=from_one, reduce_labels=True), "truth")
    assert (stage.status, stage.measures["miou"] > 80) == ("passed", True)
