"""`predict` with a task: rows, saved files and COCO results."""

import csv
import json
import shutil

import numpy as np
import png
import pyarrow.parquet
import pytest
import tifffile
from PIL import Image, ImageCms
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from pycocotools.mask import area

import swin_deploy
from swin_deploy.images.decode import read_image
from swin_deploy.serving.predict.saving import Saving
from swin_deploy.serving.runners.onnxruntime import OnnxRuntimeRunner
from tests.processes import LEAN, python
from tests.trained.shapes import scene


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("[!.]*") if path.is_file())


@pytest.fixture
def predict(cli, trained_bundles):
    def run(name, *arguments, status=0):
        return cli("predict", trained_bundles(name).path, *arguments, status=status)

    return run


def test_masks_and_overlays_mirror_the_folders(predict, scenes, tmp_path):
    rows = json.loads(predict("upernet", scenes / "images", "--save", tmp_path, "--overlay", "--json").stdout)
    stems = ["a", "b", "more/a", "more/c"]
    assert files_in(tmp_path) == [stem + ending for stem in stems for ending in (".overlay.png", ".png")]
    mask = Image.open(tmp_path / "more/c.png")
    assert mask.mode == "P"
    assert (np.asarray(mask) == np.asarray(Image.open(scenes / "masks/more/c.png"))).mean() > 0.95
    assert rows[3]["shares"][0] == {"index": 0, "label": "background", "share": (np.asarray(mask) == 0).mean()}
    assert rows[3]["outputs"]["logits"]["shape"] == [3, 64, 64]
    assert Image.open(tmp_path / "a.overlay.png").size == (144, 96)


def test_no_two_images_share_a_name(predict, tmp_path):
    names = ["one/x.png", "one/x.jpg", "one/X.bmp", "one/x.png.png", "one/y.png", "one/y.overlay.png", "two/x.png"]
    for seed, name in enumerate(names):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        scene(seed).image.save(tmp_path / name)
    inputs = (tmp_path / "one", tmp_path / "two/x.png", tmp_path / "one/x.jpg")
    rows = json.loads(predict("upernet", *inputs, "--save", tmp_path / "out", "--overlay", "--json").stdout)
    saved = [file.casefold() for file in files_in(tmp_path / "out")]
    assert len(set(saved)) == len(saved) == 2 * len(names)
    assert rows[-1]["saved"][0] == str(tmp_path / "out/x.jpg.png")


def test_an_input_is_never_overwritten(predict, scenes, tmp_path):
    images = shutil.copytree(scenes / "images", tmp_path / "images")
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/b.png").symlink_to(images / "a.png")
    for inputs, folder in ((images, images), (images, images / "out"), (images / "a.png", images), (images, "linked")):
        assert "overwrite" in predict("upernet", inputs, "--save", tmp_path / folder, status=2).output
    assert files_in(images) == files_in(scenes / "images")
    assert (images / "a.png").read_bytes() == (scenes / "images/a.png").read_bytes()


@pytest.mark.parametrize("with_rows", [False, True])
def test_saving_resumes_and_replaces_what_is_missing(with_rows, predict, scenes, tmp_path, monkeypatch):
    written = []
    write = Saving.write

    def counting(self, finished, stem):
        written.append(stem.removeprefix(f"{tmp_path}/out/"))
        if len(written) == 4:
            raise KeyboardInterrupt
        return write(self, finished, stem)

    monkeypatch.setattr(Saving, "write", counting)
    arguments = [scenes / "images", "--save", tmp_path / "out", "--threads", 1]
    if with_rows:
        arguments += ["--output", tmp_path / "rows.jsonl"]
    predict("matting", *arguments, status=130)
    (tmp_path / "out/b.png").unlink()
    predict("matting", *arguments)
    assert written[4:] == ["b", "more/c"]
    assert files_in(tmp_path / "out") == files_in(scenes / "images")
    assert Image.open(tmp_path / "out/b.png").mode == "L"


def test_depth_is_saved_in_floats_and_tabled(predict, scenes, tmp_path):
    (tmp_path / "broken.png").write_text("no image")
    inputs = (scenes / "images/a.png", tmp_path / "broken.png")
    predict("dpt", *inputs, "--save", tmp_path / "out", "--output", tmp_path / "rows.csv", status=2)
    depth = tifffile.imread(tmp_path / "out/a.tif")
    good, bad = csv.DictReader((tmp_path / "rows.csv").read_text().splitlines())
    assert (depth.dtype, depth.shape, float(good["depth_max"])) == (np.float32, (96, 144), depth.max())
    assert (bool(bad["error"]), bad["depth_max"]) == (True, "")


def test_a_picture_keeps_its_alpha_and_its_depth(predict, tmp_path):
    made = scene(0, (50, 41))
    rgba = np.dstack([made.pixels, np.where(made.classes, 255, 40).astype(np.uint8)])
    (tmp_path / "in").mkdir()
    Image.fromarray(rgba).save(tmp_path / "in/8.png")
    made.image.save(tmp_path / "in/opaque.png")
    png.from_array((rgba * np.uint16(257)).reshape(50, -1), "RGBA;16").save(tmp_path / "in/16.png")
    assert "82 wide and 100 high" in predict("swinir", tmp_path / "in", "--save", tmp_path / "out").stdout
    eight, opaque, sixteen = (
        np.asarray(read_image(tmp_path / f"out/{name}.png", 3, keep_alpha=True)) for name in ("8", "opaque", "16")
    )
    assert (eight.shape, sixteen.dtype) == ((100, 82, 4), np.uint16)
    assert (eight[..., :3] == opaque).all()
    assert np.median(np.abs(eight[::2, ::2, 3] - rgba[..., 3].astype(int))) == 0
    np.testing.assert_allclose(sixteen / 257, eight, atol=0.51)
    assert (sixteen % 257).any()


@pytest.mark.parametrize("space", ["sRGB", "LAB"])
def test_a_picture_keeps_a_colour_profile_that_describes_it(space, predict, tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile(space)).tobytes()
    scene(0, (20, 20)).image.save(tmp_path / "a.jpg", icc_profile=profile)
    predict("swinir", tmp_path / "a.jpg", "--save", tmp_path / "out")
    assert Image.open(tmp_path / "out/a.png").info.get("icc_profile") == (profile if space == "sRGB" else None)


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_a_white_level_given_to_predict_reaches_pictures_and_overlays(dtype, predict, tmp_path):
    made = scene(0, (30, 30))
    made.image.save(tmp_path / "8.png")
    tifffile.imwrite(tmp_path / "12.tif", made.pixels.astype(dtype) * 16, photometric="rgb")
    arguments = (tmp_path / "8.png", tmp_path / "12.tif", "--full-scale", 4080, "--save")
    predict("swinir", *arguments, tmp_path / "large")
    predict("matting", *arguments, tmp_path / "drawn", "--overlay")
    for pattern, factor in (("large/{}.png", 16 if dtype == "uint16" else 257), ("drawn/{}.overlay.png", 1)):
        eight, twelve = (np.asarray(read_image(tmp_path / pattern.format(bits), 3)) for bits in (8, 12))
        assert np.abs(twelve / factor - eight).mean() < 0.5


def test_two_images_never_share_a_number_in_coco_results(predict, scenes, tmp_path):
    copy = shutil.copy(scenes / "images/b.png", tmp_path)
    options = ("--output", tmp_path / "results.json", "--annotations", scenes / "coco.json")
    assert "match one entry" in predict("mask_rcnn", scenes / "images", copy, *options, status=2).output


def test_tiles_see_a_large_image_at_its_own_resolution_and_fill_the_batch(trained_bundles, monkeypatch):
    parts = [[scene(4 * row + column) for column in range(4)] for row in range(3)]
    pixels = np.concatenate([np.concatenate([each.pixels for each in row], axis=1) for row in parts])
    batches = []
    runner = swin_deploy.load(trained_bundles("upernet"), threads=1)
    fetch = OnnxRuntimeRunner._fetch

    def recording(self, names, feeds):
        batches.append(len(feeds["pixel_values"]))
        return fetch(self, names, feeds)

    monkeypatch.setattr(OnnxRuntimeRunner, "_fetch", recording)
    mask, _ = runner.results([pixels, pixels[:9, :9]], tile=True)
    assert (mask.classes == np.block([[each.classes for each in row] for row in parts])).mean() > 0.98
    assert sorted(batches) == [1, 4, 4, 4, 4, 4]  # Two batches run at once, so either may start first.


def test_pycocotools_scores_the_results(predict, scenes, tmp_path):
    output = tmp_path / "results.json"
    options = ("--annotations", scenes / "coco.json", "--save", tmp_path / "drawn", "--overlay")
    predict("mask_rcnn", scenes / "images", "--output", output, *options)
    truth = COCO(scenes / "coco.json")
    for kind in ("bbox", "segm"):
        evaluation = COCOeval(truth, truth.loadRes(str(output)), kind)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        assert evaluation.stats[1] > 0.95
    assert files_in(tmp_path / "drawn") == files_in(scenes / "images")
    masks = truth.loadRes(str(tmp_path / "results.masks.json")).anns.values()
    assert [mask["area"] for mask in masks] == [area(each["segmentation"]) for each in json.loads(output.read_text())]

    annotations = shutil.copy(scenes / "coco.json", tmp_path)
    assert "may be annotations" in predict("mask_rcnn", scenes / "images", "--output", annotations, status=2).output
    (tmp_path / "other.masks.json").write_text("[]")
    predict("mask_rcnn", scenes / "images", "--output", tmp_path / "other.json", status=2)

    for name, number in (("000139.png", 139), ("cat.png", 1)):
        predict("mask_rcnn", shutil.copy(scenes / "images/a.png", tmp_path / name), "--output", output)
        assert {result["image_id"] for result in json.loads(output.read_text())} == {number}


def test_detections_are_the_same_in_every_format(predict, scenes, tmp_path):
    image = scenes / "images/b.png"
    (row,) = json.loads(predict("mask_rcnn", image, "--json").stdout)
    assert list(row["detections"][0]) == ["index", "label", "score", "box", "mask"]
    for suffix in ("csv", "parquet"):
        predict("mask_rcnn", image, "--output", tmp_path / f"rows.{suffix}")
    (of_csv,) = csv.DictReader((tmp_path / "rows.csv").read_text().splitlines())
    (of_parquet,) = pyarrow.parquet.read_table(tmp_path / "rows.parquet").to_pylist()
    assert json.loads(of_csv["detections"]) == of_parquet["detections"] == row["detections"]
    assert "nothing with a score of 1" in predict("mask_rcnn", image, "--threshold", 1).stdout


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("upernet", ["--threshold", 0.3], "is for detections"),
        ("upernet", ["--overlay"], "Add --save"),
        ("upernet", ["--overlap", 4], "Add --tile"),
        ("upernet", ["--tile", "--overlap", 33], "at most 32"),
        ("upernet", ["--output", "rows.json"], "is for detections and segments"),
        ("upernet", ["--prompt", "a cat."], "takes no prompt"),
        ("swinir", ["--save", "out", "--overlay"], "gives pictures"),
        ("upernet", ["--output", "rows.geojson"], "is for detections"),
        ("mask_rcnn", ["--save", "out"], "Add --overlay"),
        ("mask_rcnn", ["--annotations", "coco.json"], "Add --output"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(name, arguments, message, predict, scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in predict(name, scenes / "images", *arguments, status=2).output
    assert list(tmp_path.iterdir()) == []


def test_a_classifier_has_results_but_nothing_to_save(bundles, photos, cli, tmp_path):
    (result,) = swin_deploy.load(bundles()).results(photos / "0/0.png")
    best = json.loads(cli("predict", bundles().path, photos / "0/0.png", "--json").stdout)[0]["classes"][0]
    assert (result.label, result.probabilities.max()) == (best["label"], pytest.approx(best["probability"]))
    assert "--task" in cli("predict", bundles().path, photos, "--save", tmp_path, status=2).output


def test_results_need_no_torch(trained_bundles, scenes):
    code = "import swin_deploy; print(swin_deploy.load(sys.argv[1]).results(sys.argv[2])[0].classes.shape)"
    assert python(LEAN + code, trained_bundles("upernet").path, scenes / "images/a.png").stdout == "(96, 144)\n"
