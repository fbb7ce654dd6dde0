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
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pyarrow.parquet
import pytest
import tifffile
from PIL import Image

import swin_deploy
from swin_deploy import InputError
from swin_deploy.bundle.store import open_bundle
from swin_deploy.images.feed import Feed
from swin_deploy.kernels import instruction_set
from swin_deploy.serving.predict.inputs import Item, row_name
from swin_deploy.serving.predict.job import Job
from swin_deploy.serving.predict.scorer import Scorer
from tests.conftest import LABELS
from tests.processes import MAIN, python

# With a full scale of 1, these pixels overflow float32, and the model returns NaN.
OVERFLOWING = np.full((32, 32, 3), 3e38, np.float32)


@pytest.fixture
def files(photos):
    return sorted(photos.rglob("*.png"))


@pytest.fixture
def both(bundles):
    return bundles("int8", outputs="logits,embedding", labels=("=1+1", "-2", "007", "3-4", "12", *LABELS[5:])).path


def lines(path):
    """Read JSON Lines strictly: NaN and Infinity are not JSON."""
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


def rows_of(bundle, files, top):
    job = Job(open_bundle(bundle), top)
    return Scorer(job, swin_deploy.load(bundle)).rows([Item(str(file), str(file)) for file in files])


def interrupt_after(count, monkeypatch, action):
    """Call `action` once, before the first batch that follows `count` scored images. Returns the names scored."""
    scored = []
    actions = [action]
    score = Scorer.rows

    def rows(self, items):
        if len(scored) >= count and actions:
            actions.pop()()
        scored.extend(item.name for item in items)
        return score(self, items)

    monkeypatch.setattr(Scorer, "rows", rows)
    return scored


def press_control_c():
    raise KeyboardInterrupt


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


@pytest.mark.slow
def test_a_range_of_sizes_joins_what_can_be_joined(bundles):
    runner = swin_deploy.load(bundles(size="32:48:64"))
    images = [np.full((*size, 3), 9 * size[0] % 256, "uint8") for size in ((40, 60), (64, 32), (40, 60))]
    alone = [runner.predict(image)["logits"][0] for image in images]
    np.testing.assert_array_equal(runner.predict(images)["logits"], alone)
    with pytest.raises(InputError, match="2 shapes"):
        runner.preprocess(images)


def test_the_stream_prints_the_document_of_the_list(bundles, photos, files, cli):
    wanted = rows_of(bundles().path, files, 2)
    assert cli("predict", bundles().path, photos, "--top", 2, "--json").stdout == json.dumps(wanted, indent=1) + "\n"
    assert list(wanted[0]) == ["image", "classes"]


def test_negative_values_are_never_clipped_to_bytes(bundles, tmp_path):
    np.save(tmp_path / "scan.npy", np.full((32, 32), -5, np.int16))
    manifest = bundles(batch=3, input_type="uint8").manifest
    with pytest.raises(InputError, match="negative values"):
        Feed.of(tmp_path, manifest.signature, manifest.preprocessing).pixels(0)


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


def test_a_name_matches_exactly_and_then_in_either_unicode_form(bundles, files, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    composed, decomposed = "\xe9", "e\u0301"
    Path(composed).mkdir()
    on_disk = [f"{composed}/{decomposed}.png", f"{composed}/a{composed}.png", f"{composed}/a{decomposed}.png"]
    for name, file in zip(on_disk, files, strict=False):
        shutil.copy(file, name)
    written = [f"{decomposed}/{composed}.png", *on_disk[1:]]
    Path("list.txt").write_text("\n".join(written), "utf-8")

    def classes(*paths):
        return [row["classes"] for row in json.loads(cli("predict", bundles().path, *paths, "--json").stdout)]

    assert classes("list.txt") == classes(*written) == classes(*files[:3])


def test_the_rows_never_replace_what_the_run_reads(bundles, files, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(files[0], "listed.csv")
    shutil.copy(files[0], "a.png")
    Path("list.txt").write_text("listed.csv\na.png")
    Path("image.csv").symlink_to("a.png")
    Path("list.csv").symlink_to("list.txt")
    for output in ("listed.csv", "image.csv", "list.csv"):
        result = cli("predict", bundles().path, "list.txt", "--output", output, "--overwrite", status=2)
        assert "is one of the inputs" in result.stderr
    assert Path("listed.csv").read_bytes() == Path("a.png").read_bytes() == files[0].read_bytes()
    assert not list(Path().glob("*.progress"))


def test_only_unfinished_or_changed_images_are_scored_again(bundles, photos, tmp_path, cli, monkeypatch):
    folder = shutil.copytree(photos, tmp_path / "images")
    output = tmp_path / "rows.jsonl"
    output.write_text("earlier")
    arguments = ("predict", bundles().path, folder, "--output", output, "--threads", 1)
    scored = interrupt_after(8, monkeypatch, press_control_c)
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


@pytest.mark.skipif(not instruction_set(), reason="the fused kernels do not run here")
@pytest.mark.parametrize("change", ["--no-kernels", "another instruction set"])
def test_a_resumed_run_never_mixes_kernels(change, both, photos, tmp_path, cli, monkeypatch):
    arguments = ["predict", both, photos, "--threads", 1]
    interrupt_after(8, monkeypatch, press_control_c)
    cli(*arguments, "--output", tmp_path / "resumed.jsonl", status=130)
    if change == "--no-kernels":
        arguments.append(change)
    else:
        monkeypatch.setenv("SWIN_DEPLOY_ISA", "portable")
    log = cli(*arguments, "--output", tmp_path / "resumed.jsonl").stderr
    assert "are scored again" in log
    assert "Resuming" not in log
    cli(*arguments, "--output", tmp_path / "fresh.jsonl")
    assert lines(tmp_path / "resumed.jsonl") == lines(tmp_path / "fresh.jsonl")


@pytest.mark.parametrize("leaves_mount_point", [False, True])
def test_a_vanished_folder_keeps_the_file_and_the_progress(leaves_mount_point, both, files, tmp_path, cli, monkeypatch):
    folder = tmp_path / "images"
    folder.mkdir()
    for file in files:
        shutil.copy(file, folder)
    output = tmp_path / "rows.jsonl"
    arguments = ("predict", both, folder, "--output", output, "--threads", 1)
    cli(*arguments)
    complete = output.read_bytes()

    def vanish():
        folder.rename(tmp_path / "away")
        if leaves_mount_point:
            folder.mkdir()

    interrupt_after(8, monkeypatch, vanish)
    assert "disappeared during the run" in cli(*arguments, status=2).stderr
    assert output.read_bytes() == complete
    (tmp_path / "away").rename(folder)
    assert "8 of 12 images are done" in cli(*arguments).stderr
    assert output.read_bytes() == complete


def test_one_image_deleted_during_the_run_is_an_error_row(bundles, photos, tmp_path, cli, monkeypatch):
    folder = shutil.copytree(photos / "0", tmp_path / "images")
    interrupt_after(0, monkeypatch, (folder / "3.png").unlink)
    cli("predict", bundles().path, folder, "--output", tmp_path / "rows.jsonl", status=2)
    assert ["error" in row for row in lines(tmp_path / "rows.jsonl")] == [False, True, False, False]


def test_the_output_is_on_disk_before_the_progress_is_deleted(bundles, files, tmp_path, cli, monkeypatch):
    bundle = bundles().path
    output = tmp_path / "rows.jsonl"
    synced = []
    fsync = os.fsync

    def recording_fsync(descriptor):
        synced.append((os.fstat(descriptor).st_ino, output.exists(), Path(f"{output}.progress").exists()))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", recording_fsync)
    cli("predict", bundle, files[0], "--output", output)
    assert synced == [(output.stat().st_ino, False, True), (tmp_path.stat().st_ino, True, True)]


def test_names_that_are_not_utf_8_stay_distinct(bundles, files, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (b"caf\xe8.png", b"caf\xe9.png"):
        shutil.copy(files[0], os.fsdecode(name))
    for suffix in ("jsonl", "csv", "parquet"):
        cli("predict", bundles().path, ".", "--output", f"rows.{suffix}")
    wanted = [r"caf\xe8.png", r"caf\xe9.png"]
    assert [row["image"] for row in lines(Path("rows.jsonl"))] == wanted
    assert [row["image"] for row in csv.DictReader(Path("rows.csv").read_text().splitlines())] == wanted
    assert pyarrow.parquet.read_table("rows.parquet")["image"].to_pylist() == wanted
    assert row_name(r"caf\xe9.png") == r"caf\x5cxe9.png"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_output_is_an_error_row_in_every_format(bundles, files, tmp_path, cli):
    np.save(tmp_path / "overflows.npy", OVERFLOWING)
    arguments = ("predict", bundles().path, files[0], tmp_path / "overflows.npy", "--full-scale", 1)
    for suffix in ("jsonl", "csv", "parquet"):
        cli(*arguments, "--output", tmp_path / f"rows.{suffix}", status=2)
    for good, bad in (
        lines(tmp_path / "rows.jsonl"),
        csv.DictReader((tmp_path / "rows.csv").read_text().splitlines()),
        pyarrow.parquet.read_table(tmp_path / "rows.parquet").to_pylist(),
        json.loads(cli(*arguments, "--json", status=2).stdout, parse_constant=pytest.fail),
    ):
        assert not good.get("error")
        assert "logits contains NaN" in bad["error"]
        assert [key for key, value in bad.items() if value] == ["image", "error"]


def many(files, folder, count):
    folder.mkdir()
    for index in range(count):
        (folder / f"{index:05}.png").symlink_to(files[index % len(files)])
    return folder


@contextmanager
def running(*arguments):
    """A command in another process, which is stopped at the end. Control-C comes first, so that Ray shuts down."""
    with subprocess.Popen([sys.executable, "-c", MAIN, *arguments], stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(30)
            finally:
                process.kill()


def wait_for_rows(process, output):
    """Wait until the journal has grown past its empty tables."""
    journal = Path(f"{output}.progress")
    deadline = time.monotonic() + 180
    while not journal.exists() or journal.stat().st_size < 2**16:
        assert process.poll() is None
        assert time.monotonic() < deadline, "The run recorded no rows in three minutes."
        time.sleep(0.01)


def assert_complete(output, folder, bundle, files):
    rows, wanted = lines(output), swin_deploy.load(bundle).predict(files)["embedding"]
    assert [row["image"] for row in rows] == sorted(map(str, folder.iterdir()))
    np.testing.assert_allclose([row["embedding"] for row in rows], wanted[np.arange(len(rows)) % len(files)], atol=1e-5)


@pytest.mark.slow
def test_a_killed_run_resumes_with_no_row_lost_or_doubled(both, files, tmp_path, cli):
    folder, output = many(files, tmp_path / "images", 3000), tmp_path / "rows.jsonl"
    arguments = ["predict", both, folder, "--output", output]
    with running(*arguments) as process:
        wait_for_rows(process, output)
        process.kill()
    assert not output.exists()
    assert "Resuming" in cli(*arguments).stderr
    assert_complete(output, folder, both, files)


@pytest.mark.thorough
@pytest.mark.usefixtures("ray_offline")
def test_on_ray_with_a_worker_killed_midway(both, files, tmp_path):
    pytest.importorskip("ray.data")
    folder, output = many(files, tmp_path / "images", 1500), tmp_path / "rows.jsonl"
    with running("predict", both, folder, "--output", output, "--ray", "local", "--json") as process:
        wait_for_rows(process, output)
        family = psutil.Process(process.pid).children(recursive=True)
        next(child for child in family if "Worker)" in " ".join(child.cmdline())).send_signal(signal.SIGKILL)
        assert not output.exists()
        document, _ = process.communicate(timeout=300)
    assert process.returncode == 0
    assert json.loads(document) == {"output": str(output), "images": 1500, "failed": 0}
    assert_complete(output, folder, both, files)


def test_a_failure_through_ray_client_says_to_run_on_a_node(bundles, files, cli, monkeypatch):
    ray = mock.MagicMock()
    ray.exceptions.RayError = type("RayError", (Exception,), {})
    ray.nodes.return_value = [{"Alive": True, "Resources": {"CPU": 2}}]
    ray.data.from_items.side_effect = RuntimeError("Global node is not initialized.")
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setitem(sys.modules, "ray.data", ray.data)
    result = cli("predict", bundles().path, files[0], "--ray", "ray://head.invalid:10001", status=3)
    assert "on a node of the cluster" in result.stderr
