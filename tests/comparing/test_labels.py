"""An export on labelled images, and the measures of accuracy."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import swin_deploy
from swin_deploy import GateError, InputError
from swin_deploy.bundle.decoding import Decoding
from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.scoring.boxes import TrueBoxes
from swin_deploy.scoring.classes import TrueClasses
from swin_deploy.scoring.truth import Difference, Truth
from swin_deploy.tasks import TASKS, Classes, Detection, Detections
from swin_deploy.tasks.coco import result_of
from tests.comparing.conftest import OPTIONS
from tests.models import small_swin
from tests.trained import models as trained


def export(team, name, output, **options):
    return swin_deploy.export(team / f"{name}.pth", output, **OPTIONS, check_data=team / "images", **options)


def test_near_chance_fails_unless_it_is_expected(team, tmp_path):
    with pytest.raises(GateError, match="accuracy 0% is near chance"):
        export(team, "shifted", tmp_path / "bundle")
    assert not list(tmp_path.iterdir())
    seconds = export(team, "shifted", tmp_path / "bundle", min_accuracy=0).manifest.seconds
    assert {"Loading the checkpoint", "Scoring against the class folders"} <= seconds.keys()


@pytest.mark.parametrize("stray", ["cover.png", "unsorted/a.png"])
def test_a_stray_image_does_not_turn_the_labels_off(stray, team, tmp_path):
    images = shutil.copytree(team / "images", tmp_path / "images")
    (images / stray).parent.mkdir(exist_ok=True)
    shutil.copy(images / "red/0.png", images / stray)
    with pytest.raises(GateError, match="accuracy 0% is near chance"):
        swin_deploy.export(team / "shifted.pth", tmp_path / "bundle", **OPTIONS, check_data=images)


@pytest.mark.slow
def test_a_worse_bundle_replaces_only_a_damaged_one_or_by_consent(team, tmp_path):
    output = shutil.copytree(team / "good", tmp_path / "bundle")
    before = {file: file.read_bytes() for file in output.iterdir()}
    with pytest.raises(GateError, match=r"66\.67% against 100%.*accuracy of blue"):
        export(team, "weak", output)
    assert {file: file.read_bytes() for file in output.iterdir()} == before
    assert "-33.33 points" in export(team, "weak", output, max_drop=34).manifest.parity.notes[-1]
    (output / "model.onnx").write_text("cut short")
    assert "damaged" in export(team, "weak", output).manifest.parity.notes[-1]


@pytest.mark.slow
def test_a_bundle_with_no_answer_for_an_image_does_not_replace_one_that_has(team, tmp_path):
    class Fragile(torch.nn.Module):
        """Its scores are NaN for a black image."""

        def __init__(self):
            super().__init__()
            self.swin = small_swin(num_classes=3)

        def forward(self, x):
            return {"logits": self.swin(x) + (x.mean((1, 2, 3)) - 0.01).sqrt()[:, None]}

    output = shutil.copytree(team / "good", tmp_path / "bundle")
    images = shutil.copytree(team / "images", tmp_path / "images")
    Image.new("RGB", (32, 32)).save(images / "red/0.png")
    options = OPTIONS | {"batch": 1, "outputs": "model", "task": "single-label"}
    with pytest.raises(GateError, match=r"Only the bundle in --output .*0\.png are not finite"):
        swin_deploy.export(Fragile(), output, **options, check_data=images)


@pytest.mark.slow
def test_export_scores_true_masks(scenes, tmp_path):
    source = trained.source("upernet", tmp_path)
    options = {"task": "segmentation", "check_data": scenes / "images", "truth": scenes / "masks", "tile": True}
    stage = swin_deploy.export(source, tmp_path / "bundle", min_accuracy=70, **options).manifest.parity.stages[-1]
    ious = [stage.measures[f"iou_of_{name}"] for name in ("background", "disc", "square")]
    assert (stage.check, stage.measures["miou"]) == ("truth", pytest.approx(np.mean(ious)))
    with pytest.raises(InputError, match="--check-data"):
        swin_deploy.export(source, tmp_path / "bundle", truth=scenes / "masks")


@pytest.mark.parametrize(
    ("folders", "answers", "fails"),
    [
        ("ab" * 20, [0] * 40, True),
        ("ab" * 20, [1, 0] * 20, True),
        ("ab" * 20, [0, 1] * 12 + [1, 0] * 2 + [2] * 12, False),
        ("ab" * 3, [1, 0] * 3, False),
        ("a" * 40, [1] * 40, False),
        ("a" * 38 + "bb", [0] * 36 + [1] * 4, False),
        ("01" * 20, [2] * 40, False),
        ("012" * 10, [1, 2, 0] * 10, True),
    ],
    ids=["constant", "swapped", "fair", "handful", "one class", "unbalanced", "some numbers", "every number"],
)
def test_what_counts_as_near_chance(folders, answers, fails):
    images = [Path(folder, f"{number}.png") for number, folder in enumerate(folders)]
    truth = TrueClasses("single-label", 3, "abc", images, Path())
    compared = [truth.compare(at, Classes(np.eye(3)[answer], None, ())) for at, answer in enumerate(answers)]
    assert (truth.is_certain and truth.near_chance(compared) is not None) == fails


class Means(Truth):
    """Each image has a score, and only the first has the class `rare`."""

    def compare(self, position, result):
        return result

    def near_chance(self, compared):
        return None

    def weighing(self, compared):
        return lambda weights: (
            {"miou": np.average(compared, weights=weights)} | ({"iou_of_rare": compared[0]} if weights[0] else {})
        )


@pytest.mark.parametrize(
    ("drops", "students_t", "is_clear"),
    [([2, 6], 12.706, False), ([1, 3, 8], 4.303, False), ([40, 41, 45], 4.303, True), ([1, 3, 8] * 10, 2.045, True)],
)
def test_the_interval_is_students_however_few_the_images(drops, students_t, is_clear):
    main, rare = Means().differences([90 - drop for drop in drops], [90] * len(drops))
    radius = students_t * np.std(drops, ddof=1) / len(drops) ** 0.5
    assert np.subtract(main.interval, main.difference) == pytest.approx([-radius, radius], rel=0.1)
    assert (main.is_clear, rare.interval) == (is_clear, None)


def test_numbered_folders_are_read_as_the_old_bundle_reads_them():
    """Training with ImageFolder puts 10 and 11 before 2, which a client of the old bundle would misread."""
    images = [Path(str(number % 12), f"{number}.png") for number in range(48)]
    truth = TrueClasses("single-label", 12, (), images, Path())
    as_text, as_numbers, constant = (
        [truth.compare(at, Classes(np.eye(12)[answer], None, ())) for at, answer in enumerate(answers)]
        for answers in (truth.other, [5, *truth.classes[1:]], [0] * 48)
    )
    assert truth.differences(as_text, as_numbers)[0].difference == pytest.approx(100 * (8 - 47) / 48)
    assert truth.differences(as_text, constant)[0].new == 100


def test_a_drop_is_a_fall_of_accuracy_or_a_rise_of_error():
    assert not Difference("top_1", 57, 58, 100 * 0.57 - 100 * 0.58, None).exceeds(1)
    assert Difference("alpha_error", 3, 1, 2, None).exceeds(1)


def test_ap_equals_pycocotools_and_a_weight_repeats_an_image(tmp_path):
    random = np.random.default_rng(0)
    task = TASKS["detection"](Decoding("boxes", {}), ("a", "b", "c"), Preprocessing(), 0.5)
    document = {
        "info": {},
        "images": [],
        "annotations": [],
        "categories": [{"id": i, "name": "abc"[i]} for i in range(3)],
    }
    results = []
    for number in range(12):
        document["images"].append({"id": number, "file_name": f"{number}.png"})
        found = []
        for _ in range(random.integers(5)):
            index, (x, y) = int(random.integers(3)), random.uniform(0, 70, 2).tolist()
            numbers = {"id": len(document["annotations"]) + 1, "image_id": number, "category_id": index}
            document["annotations"].append(numbers | {"bbox": [x, y, 30, 30], "area": 900, "iscrowd": int(x < 7)})
            for box in np.array([x, y, x + 30, y + 30]) + random.normal(0, 3, (random.integers(3), 4)):
                found.append(Detection(index, "", round(random.random(), 1), tuple(box.tolist())))
        results.append(Detections(tuple(found), (100, 100)))
    (tmp_path / "coco.json").write_text(json.dumps(document))
    truth = TrueBoxes(task, [tmp_path / f"{number}.png" for number in range(12)], tmp_path / "coco.json")
    compared = [truth.compare(number, result) for number, result in enumerate(results)][::-1]

    coco = COCO(tmp_path / "coco.json")
    rows = [result_of(each, at, None) for at, result in enumerate(results) for each in result.to_dict()["detections"]]
    evaluation = COCOeval(coco, coco.loadRes(rows), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    wanted = [*evaluation.stats[[0, 1, 2, 8]], *evaluation.eval["precision"][..., 0, -1].mean((0, 1))]
    measures = truth.measures(compared)
    assert list(measures) == ["box_ap", "box_ap50", "box_ap75", "box_recall", *(f"box_ap_of_{c}" for c in "abc")]
    assert list(measures.values()) == pytest.approx(100 * np.array(wanted))
    assert truth.weighing(compared)(np.repeat([2, 0], 6)) == pytest.approx(truth.measures(compared[:6]))
