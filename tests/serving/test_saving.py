"""`predict --save` replaces only its own files, and stops when the disk is full."""

import errno
import json
import os
import pickle
import resource
import shutil
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import tifffile
from PIL import Image

from swin_deploy import InputError
from swin_deploy.serving.predict import marks, ownership
from swin_deploy.serving.predict.cluster import Worker, _parse_reply
from swin_deploy.serving.predict.job import Job
from swin_deploy.support.textfiles import DiskFullError
from tests.processes import python
from tests.serving.test_predict import interrupt_after, press_control_c


@pytest.fixture(autouse=True)
def images(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in/more").mkdir(parents=True)
    Path("out").mkdir()
    for name, file in zip(("a", "b", "more/c", "\xe9"), sorted(photos.rglob("*.png")), strict=False):
        shutil.copy(file, f"in/{name}.png")


@pytest.fixture
def save(cli, trained_bundles):
    def run(*arguments, bundle="upernet", images="in", folder="out", status=0):
        return cli("predict", trained_bundles(bundle).path, images, "--save", folder, *arguments, status=status)

    return run


@pytest.fixture(params=["attributes", "record"])
def hidden(request, monkeypatch):
    """The hidden entries of a folder of results. With "record", the file system has no extended attributes."""

    def refuse(*arguments):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    if request.param == "record":
        monkeypatch.setattr(os, "setxattr", refuse)
    try:
        os.setxattr("in", "user.test", b"")
    except OSError:
        return [marks.RECORD]
    return []


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@contextmanager
def files_of_at_most(size):
    """A write past this size fails as on a full disk. Python ignores the signal that comes with that."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bundle", "name"),
    [("upernet", "b.png"), ("upernet", "b.overlay.png"), ("dpt", "b.tif"), ("dpt", "B.TIF"), ("dpt", "e\u0301.tif")],
)
def test_a_users_file_is_replaced_only_on_request(bundle, name, save):
    Path("out", name).write_text("mine")
    assert name in save("--overlay", bundle=bundle, status=2).stderr
    assert (os.listdir("out"), Path("out", name).read_text()) == ([name], "mine")
    save("--overlay", "--overwrite", bundle=bundle)
    save("--overlay", bundle=bundle)


@pytest.mark.parametrize("name", ["truth.csv", "truth.jsonl", "truth.parquet"])
def test_a_users_table_is_replaced_only_on_request(name, save):
    Path("truth.csv").write_text("image;label\na.png;cat\n", "utf-16")
    Path("truth.jsonl").write_text('{"image": "a.png", "label": "cat"}\n')
    pyarrow.parquet.write_table(pyarrow.table({"image": ["a.png"], "label": ["cat"]}), "truth.parquet")
    before = Path(name).read_bytes()
    assert "add --overwrite" in save("--output", name, status=2).stderr
    assert (Path(name).read_bytes(), os.listdir("out")) == (before, [])
    save("--output", name, "--overwrite", images="in/a.png")
    save("--output", name, images="in/a.png", bundle="matting")


def test_the_progress_never_takes_the_place_of_a_users_file(save):
    Path("out/.progress").write_text("5")
    with closing(sqlite3.connect("rows.csv.progress")) as database:
        database.execute("CREATE TABLE mine (done)")
    before = contents(".")
    for arguments in ((), ("--output", "rows.csv")):
        assert "is another file" in save(*arguments, status=2).stderr
    assert contents(".") == before


def test_a_link_is_replaced_and_never_written_through(save):
    Path("truth.png").write_text("mine")
    Path("out/a.png").symlink_to("../truth.png")
    Path("out/b.png").symlink_to("../absent.png")
    assert "and 1 more" in save(status=2).stderr
    save("--overwrite")
    assert (Path("truth.png").read_text(), Path("absent.png").exists()) == ("mine", False)
    assert Image.open("out/a.png").mode == "P"


def test_an_input_is_spared_even_on_request_and_even_if_it_is_a_result(save):
    save()
    before = contents("out")
    assert "overwrite the input" in save("--overwrite", images="out/a.png", status=2).stderr
    assert contents("out") == before


def test_results_are_replaced_wherever_their_folder_goes_until_they_are_edited(hidden, save):
    save()
    shutil.copytree("out", "copy", copy_function=shutil.copyfile if hidden else shutil.copy2)
    Path("out/more").rename("moved")
    save(bundle="matting", folder="copy")
    save(bundle="matting", images="in/more", folder="moved")
    assert Image.open("moved/c.png").mode == "L"
    assert sorted(os.listdir("moved")) == [*hidden, "c.png"]
    assert len(list(Path("moved").glob("*/*"))) == len(hidden)
    shutil.copy("copy/a.png", "copy/b.png")
    assert "b.png" in save(folder="copy", status=2).stderr


def test_a_result_that_is_moved_to_another_folder_or_renamed_is_the_users(hidden):
    for name in ("out/a.png", "out/b.png", "kept/c.png"):
        ownership.write_own(Path(name), lambda file: file.write(b"mask"), overwrite=False)
    Path("out/a.png").rename("kept/a.png")
    Path("out/b.png").rename("out/d.png")
    ownership.check_replaceable([Path("kept/c.png")], overwrite=False)
    for name in ("kept/a.png", "out/d.png"):
        with pytest.raises(InputError, match="did not write there"):
            ownership.check_replaceable([Path(name)], overwrite=False)


def test_marks_last_where_an_attribute_cannot_be_created_exclusively(monkeypatch):
    """Not every network file system heeds XATTR_CREATE."""
    setxattr = os.setxattr
    monkeypatch.setattr(os, "setxattr", lambda path, name, value, flags=0: setxattr(path, name, value))
    paths = [Path("out/a.png"), Path("out/b.png")]
    for content in (b"first", b"second"):
        for path in paths:
            ownership.write_own(path, lambda file, content=content: file.write(content), overwrite=False)
    assert [path.read_bytes() for path in paths] == [b"second"] * 2


def test_a_folder_with_a_record_goes_on_using_it():
    Path("out/a.png").write_bytes(b"mask")
    Path("out/.swin-deploy").mkdir()
    Path("out/.swin-deploy/.ac455206a21d95d3d37ac132445da729").touch()
    ownership.write_own(Path("out/a.png"), lambda file: file.write(b"new"), overwrite=False)
    assert os.listdir("out/.swin-deploy") == [f".{ownership.fingerprint(Path('out/a.png'))}"]


def test_the_files_of_a_position_are_guarded_and_never_outlive_their_result(save):
    tags = [(33550, "d", 3, (10, 10, 0)), (33922, "d", 6, (0, 0, 0, 500, 900, 0))]
    tifffile.imwrite("a.tif", np.asarray(Image.open("in/a.png")), extratags=tags)
    Path("out/a.pgw").write_text("mine")
    assert "a.pgw" in save("--format", "png", images="a.tif", status=2).stderr
    save("--format", "png", "--overwrite", images="a.tif")
    assert float(Path("out/a.pgw").read_text().split()[0]) == 10
    save(images="in/a.png")
    assert [name for name in os.listdir("out") if name != marks.RECORD] == ["a.png"]


def test_a_file_that_appears_during_the_run_is_kept(save, monkeypatch):
    interrupt_after(0, monkeypatch, lambda: Path("out/b.png").write_text("mine"))
    rows = json.loads(save("--json", "--threads", 1, status=2).stdout)
    assert (["error" in row for row in rows], Path("out/b.png").read_text()) == ([False, True, False, False], "mine")
    assert list(rows[0]) == ["image", "shares", "saved", "outputs"]


@pytest.mark.parametrize(
    ("hidden", "moment"),
    [("attributes", "replace"), ("record", "touch"), ("record", "replace"), ("record", "unlink")],
    indirect=["hidden"],
)
def test_a_kill_at_any_step_leaves_only_files_that_may_be_replaced(hidden, moment, save):
    save()
    code = f"""
import os, pathlib
from swin_deploy.serving.predict.ownership import write_own
step = pathlib.Path.{moment}
def step_and_die(path, *arguments, **options):
    step(path, *arguments, **options)
    os._exit(9)
def write(file):
    file.write(b"new")
    pathlib.Path.{moment} = step_and_die
write_own(pathlib.Path("out/a.png"), write, overwrite=False)
"""
    python(code, status=9)
    save(bundle="matting")
    assert [name for name in os.listdir("out") if name[0] == "."] == hidden


def test_a_resumed_run_trusts_only_the_files_that_it_wrote(save, monkeypatch):
    arguments = ("--output", "rows.jsonl", "--threads", 1)
    for name in "defghijk":
        shutil.copy("in/a.png", f"in/{name}.png")
    interrupt_after(8, monkeypatch, press_control_c)
    save(*arguments, status=130)
    save(bundle="matting", images="in/a.png")
    assert "7 of 12 images are done" in save(*arguments).stderr
    assert Image.open("out/a.png").mode == "P"


def test_a_full_disk_stops_the_run_and_it_resumes(save):
    Image.open("in/b.png").resize((300, 200)).save("in/c.png")
    arguments = ("--threads", 1, "--output", "rows.jsonl")
    save(bundle="dpt", folder="whole")
    with files_of_at_most(Path("whole/c.tif").stat().st_size - 1):
        assert "The disk is full" in save(*arguments, bundle="dpt", status=2).stderr
    assert not Path("rows.jsonl").exists()
    assert "c.tif" not in os.listdir("out")
    assert all(path.read_bytes() == Path("whole", path.name).read_bytes() for path in Path("out").glob("*.tif"))
    save(*arguments, bundle="dpt")
    assert sorted(contents("out").values()) == sorted(contents("whole").values())


def test_an_array_that_loses_only_its_last_byte_is_noticed():
    with files_of_at_most(128 + 5000 - 1), pytest.raises(DiskFullError):
        ownership.write_own(Path("out/a.npy"), lambda file: np.save(file, np.zeros(5000, np.uint8)), overwrite=False)
    assert os.listdir("out") == []


def test_a_full_disk_on_a_ray_worker_stops_the_run(trained_bundles, monkeypatch):
    ray = pytest.importorskip("ray")
    job = Job(trained_bundles("dpt"), save=Path("out"))
    files = {path.name: path.read_bytes() for path in job.bundle.path.iterdir()}
    monkeypatch.setattr(ray, "get", lambda reference: (job, files))
    worker = Worker(pickle.dumps(None))
    with files_of_at_most(100):
        reply = worker.reply(json.dumps([["a", "in/a.png", "out/a"]]))
    with pytest.raises(DiskFullError, match="On a Ray worker"):
        _parse_reply(reply)
