"""From images to results: in Python, and as a stream of rows."""

import csv
import io
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet
import pytest
import tifffile
from PIL import Image

import swin_deploy
from swin_deploy import InputError
from swin_deploy.serving.predict import Scorer, predict
from tests.conftest import LABELS
from tests.processes import MAIN, python


@pytest.fixture
def files(photos):
    return sorted(photos.rglob("*.png"))


@pytest.fixture
def both(bundles):
    return bundles("int8", outputs="logits,embedding", labels=("=1+1", "-2", "007", "3-4", "12", *LABELS[5:])).path


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("options", [{}, {"batch": 3, "input_type": "uint8"}])
def test_every_kind_of_image_gives_the_arrays_of_run(options, bundles, files):
    runner = swin_deploy.load(bundles(**options), spin=False)
    x = runner.preprocess(files[:3])
    wanted = runner.run(x)["logits"]
    arrays = [np.asarray(Image.open(file)) for file in files[:3]]
    kinds = [
        map(str, files[:3]),
        [file.read_bytes() for file in files[:3]],
        map(Image.open, files[:3]),
        np.stack(arrays),
        np.array(files[:3], str),
    ]
    for images in kinds:
        np.testing.assert_array_equal(runner.predict(images)["logits"], wanted)
    for one in (files[0], str(files[0]), files[0].read_bytes(), Image.open(files[0]), arrays[0]):
        np.testing.assert_array_equal(runner.preprocess(one), x[:1])
    np.testing.assert_allclose(
        runner.predict(files + files[:1])["logits"][[0, 1, 2, 12]], wanted[[0, 1, 2, 0]], atol=1e-5
    )


def test_bytes_and_pillow_images_follow_the_rules_of_files(bundles, tmp_path):
    runner, deep = swin_deploy.load(bundles()), np.random.RandomState(0).randint(0, 65535, (40, 50, 3)).astype("uint16")
    tifffile.imwrite(tmp_path / "deep.tif", deep)
    np.save(tmp_path / "deep.npy", deep)
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray((deep >> 8).astype("uint8")).save(tmp_path / "turned.jpg", exif=exif)
    for file in tmp_path.iterdir():
        np.testing.assert_array_equal(runner.preprocess(file.read_bytes()), runner.preprocess(file))
    turned = Image.open(tmp_path / "turned.jpg")
    np.testing.assert_array_equal(runner.preprocess(turned), runner.preprocess(tmp_path / "turned.jpg"))
    assert turned.size == (50, 40)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([], "no images"),
        ([None], "Image 0 is a NoneType"),
        ([np.zeros((9, 9), "uint8"), b"junk"], r"at index 1 \(it is in no known format"),
        (np.zeros((9, 9, 3), "int64"), "int64 does not say what is white"),
        (np.full((9, 9, 3), -2.0), "floating-point pixels from -2"),
        ("missing.jpg", "missing.jpg"),
    ],
)
def test_a_bad_image_is_named(images, message, bundles):
    with pytest.raises(InputError, match=message):
        swin_deploy.load(bundles()).predict(images)


def test_a_range_of_sizes_joins_what_can_be_joined(bundles):
    runner = swin_deploy.load(bundles(size="32:48:64"))
    images = [np.full((*size, 3), 9 * size[0] % 256, "uint8") for size in ((40, 60), (64, 32), (40, 60))]
    alone = [runner.predict(image)["logits"][0] for image in images]
    np.testing.assert_array_equal(runner.predict(images)["logits"], alone)
    with pytest.raises(InputError, match="2 shapes"):
        runner.preprocess(images)


def test_the_stream_prints_the_document_of_the_list(bundles, photos, cli):
    wanted = predict(swin_deploy.load(bundles()), [photos], 2)
    assert cli("predict", bundles().path, photos, "--top", 2, "--json").stdout == json.dumps(wanted, indent=1) + "\n"
    assert list(wanted[0]) == ["image", "classes"]


def test_each_format_has_the_same_rows_and_a_bad_image_is_one_of_them(both, files, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["@SUM(1).png", 'a "b",\nc.png', "broken.png", "猫.png"]
    for name, file in zip(names, files, strict=False):
        Path(name).write_bytes(file.read_bytes()[: 60 if name == "broken.png" else None])
    for suffix in ("jsonl", "csv", "parquet"):
        result = cli("predict", both, ".", "--output", f"out/rows.{suffix}", "--top", 99, "--json", status=2)
        assert json.loads(result.stdout)["failed"] == 1
        assert "1 of 4 images" in result.stderr
        assert "images a second" in result.stderr
    assert sorted(os.listdir("out")) == ["rows.csv", "rows.jsonl", "rows.parquet"]
    rows = lines(tmp_path / "out/rows.jsonl")
    assert [row["image"] for row in rows] == names
    assert ["broken.png (" in row.get("error", "") for row in rows] == [False, False, True, False]
    np.testing.assert_allclose(
        rows[3]["embedding"], swin_deploy.load(both).predict(files[3])["embedding"][0], atol=1e-6
    )
    table = pyarrow.parquet.read_table("out/rows.parquet").to_pylist()
    assert [{key: value for key, value in row.items() if value is not None} for row in table] == rows
    sheet = list(csv.DictReader(io.StringIO(Path("out/rows.csv").read_text("utf-8"))))
    assert [row["image"] for row in sheet] == ["'@SUM(1).png", *names[1:]]
    assert {sheet[0][f"label_{rank}"] for rank in range(1, 11)} == {"'=1+1", "'-2", "'007", "'3-4", "12", *LABELS[5:]}
    assert float(sheet[0]["logit_10"]) == rows[0]["classes"][9]["logit"]
    assert (json.loads(sheet[3]["embedding"]), sheet[2]["error"]) == (rows[3]["embedding"], rows[2]["error"])


def test_feature_maps_are_summarised_in_every_format(bundles, files, tmp_path, cli):
    for suffix in ("csv", "parquet"):
        cli("predict", bundles(outputs="features").path, files[0], "--output", tmp_path / f"rows.{suffix}")
    (row,) = pyarrow.parquet.read_table(tmp_path / "rows.parquet").to_pylist()
    (cells,) = csv.DictReader((tmp_path / "rows.csv").read_text().splitlines())
    assert (cells["stage2_shape"], float(cells["stage2_std"])) == ("[64,4,4]", row["outputs"]["stage2"]["std"])


def test_a_list_file_as_people_save_it(bundles, files, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("set").mkdir()
    for name in ("here.png", "set/beside é.png"):
        shutil.copy(files[0], name)
    Path("set/list.txt").write_bytes(
        f'\ufeffhere.png \r\n\r\nbeside é.png\r\n"{files[1]}"\r\ngone.png\r\nhere.png'.encode()
    )
    rows = json.loads(cli("predict", bundles().path, "set/list.txt", "--json", status=2).stdout)
    assert [row["image"] for row in rows] == ["here.png", "beside é.png", str(files[1]), "gone.png", "here.png"]
    assert ["error" in row for row in rows] == [False, False, False, True, False]
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    python(MAIN, "predict", bundles().path, "set/list.txt", "--output", "c.jsonl", status=2, env=ascii_only)
    assert [json.loads(line) for line in Path("c.jsonl").read_bytes().splitlines()] == rows
    shutil.copy(files[1], "set/here.png")
    assert "Line 1 of set/list.txt could mean" in cli("predict", bundles().path, "set/list.txt", status=2).stderr
    for content, message in (("here.png".encode("utf-16"), "not UTF-8"), (b"\n", "names no images")):
        Path("list.txt").write_bytes(content)
        assert message in cli("predict", bundles().path, "list.txt", "--output", "rows.csv", status=2).stderr
    assert not list(Path().glob("rows*"))


def test_only_unfinished_or_changed_images_are_scored_again(bundles, photos, tmp_path, cli, monkeypatch):
    folder, output, scored = shutil.copytree(photos, tmp_path / "images"), tmp_path / "rows.jsonl", []
    output.write_text("earlier")
    arguments, rows = ("predict", bundles().path, folder, "--output", output, "--threads", 1), Scorer.rows

    def failing(self, items):
        if len(scored) == 8 and output.read_text() == "earlier" and not (folder / "0/0.png").stat().st_mtime == 1:
            raise KeyboardInterrupt
        scored.extend(item.name for item in items)
        return rows(self, items)

    monkeypatch.setattr(Scorer, "rows", failing)
    cli(*arguments, status=130)
    assert output.read_text() == "earlier"
    with sqlite3.connect(f"{output}.progress") as other:
        other.execute("BEGIN EXCLUSIVE")
        assert "Another run" in cli(*arguments, status=2).stderr
    os.utime(folder / "0/0.png", (1, 1))
    assert "7 of 12 images are done" in cli(*arguments).stderr
    assert len(scored) == 13
    assert [row["image"] for row in lines(output)] == list(map(str, sorted(folder.rglob("*.png"))))


def test_a_mistake_in_the_paths_loses_no_results(bundles, photos, tmp_path, cli):
    folder, output = shutil.copytree(photos / "0", tmp_path / "images"), tmp_path / "rows.jsonl"
    (folder / "1.png").symlink_to("gone.png")
    cli("predict", bundles().path, folder, "--output", output, status=2)
    assert ["error" in row for row in lines(output)] == [False, True, False, False, False]
    for mistake, message in (("imags", "does not exist"), ("gone.png", "earlier results are kept")):
        assert message in cli("predict", bundles().path, tmp_path / mistake, "--output", output, status=2).stderr
    assert (len(lines(output)), sorted(os.listdir(tmp_path))) == (5, ["images", "rows.jsonl"])


def many(files, folder, count):
    folder.mkdir()
    for index in range(count):
        (folder / f"{index:05}.png").symlink_to(files[index % len(files)])
    return folder


def wait_for_rows(process, output):
    """Until the journal has grown past its empty tables."""
    journal = Path(f"{output}.progress")
    while not journal.exists() or journal.stat().st_size < 2**16:
        assert process.poll() is None
        time.sleep(0.01)


def assert_complete(output, folder, bundle, files):
    rows, wanted = lines(output), swin_deploy.load(bundle).predict(files)["embedding"]
    assert [row["image"] for row in rows] == sorted(map(str, folder.iterdir()))
    np.testing.assert_allclose([row["embedding"] for row in rows], wanted[np.arange(len(rows)) % len(files)], atol=1e-5)


def test_a_killed_run_resumes_with_no_row_lost_or_doubled(both, files, tmp_path, cli):
    folder, output = many(files, tmp_path / "images", 3000), tmp_path / "rows.jsonl"
    arguments = ["predict", both, folder, "--output", output]
    with subprocess.Popen([sys.executable, "-c", MAIN, *arguments]) as process:
        wait_for_rows(process, output)
        process.kill()
    assert not output.exists()
    assert "Resuming" in cli(*arguments).stderr
    assert_complete(output, folder, both, files)


def test_on_ray_with_a_worker_killed_midway(both, files, tmp_path):
    pytest.importorskip("ray.data")
    folder, output = many(files, tmp_path / "images", 1500), tmp_path / "rows.jsonl"
    command = [sys.executable, "-c", MAIN, "predict", both, folder, "--output", output, "--ray", "local", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        wait_for_rows(process, output)
        family = psutil.Process(process.pid).children(recursive=True)
        next(child for child in family if "Worker)" in " ".join(child.cmdline())).send_signal(signal.SIGKILL)
        assert not output.exists()
        assert json.load(process.stdout) == {"output": str(output), "images": 1500, "failed": 0}
    assert process.returncode == 0
    assert_complete(output, folder, both, files)
