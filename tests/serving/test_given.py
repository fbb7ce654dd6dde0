"""`predict --inputs`: no image is scored with values that were not given for it."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from swin_deploy import InputError
from swin_deploy.bundle.lengths import Length
from swin_deploy.bundle.signature import Port
from swin_deploy.serving.predict.given import Given
from tests.processes import MAIN, python
from tests.serving.conftest import KINDS
from tests.serving.test_predict import interrupt_after, lines, press_control_c

BENIGN, MALIGNANT = [3, 0], [0, 3]
NAMES = ["a.png", "b.png", "more/a.png", "more/\xe9.png"]


@pytest.fixture(autouse=True)
def images(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("images/more").mkdir(parents=True)
    for name in NAMES:
        shutil.copy(photos / "0/0.png", f"images/{name}")


def write_lines(*entries):
    Path("values.jsonl").write_text("".join(json.dumps(entry) + "\r\n" for entry in entries), "utf-8-sig")
    return "values.jsonl"


def verdicts(rows):
    """Each row's best class, or None for an error."""
    return [None if "error" in row else (row.get("classes") or row["shares"])[0]["index"] for row in rows]


@pytest.fixture
def predict(with_inputs, cli):
    def run(*arguments, kind="classifier", status=0):
        return json.loads(cli("predict", with_inputs(kind).path, *arguments, "--json", status=status).stdout)

    return run


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_missing_input_is_refused_before_any_work(kind, predict):
    assert "needs patient" in predict("images", "--output", "out/rows.csv", kind=kind, status=2)["error"]
    assert "needs patient" in predict("images", "--inputs", write_lines({"gain": 2}), kind=kind, status=2)["error"]
    assert not Path("out").exists()


@pytest.mark.parametrize("kind", KINDS)
def test_values_are_given_once_or_by_name(kind, predict):
    np.savez("once.npz", patient=[MALIGNANT])
    assert verdicts(predict("images", "--inputs", "once.npz", kind=kind)) == [1, 1, 1, 1]
    names = ["more/e\u0301.png", "absent.png", "more\\a.png", "images/b.png", "./a.png"]
    np.savez("each.npz", image=names, patient=[MALIGNANT, BENIGN, BENIGN, MALIGNANT, BENIGN], gain=-1)
    assert verdicts(predict("images", "--inputs", "each.npz", kind=kind)) == [1, 0, 1, 0]
    # An input with no batch axis may differ too. more/a.png must not get the values of a.png.
    file = write_lines(
        {"patient": MALIGNANT},
        {"image": "b.png", "gain": -1},
        {"image": "a.png", "gain": 1},
        {"image": "\xe9.png", "gain": None},
    )
    rows = predict("images", "--inputs", file, kind=kind, status=2)
    assert verdicts(rows) == [1, 0, None, None]
    assert "has no gain for this image" in rows[2]["error"]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([{"image": "a.png", "patient": BENIGN}], "could be"),
        ([{"image": "c.png", "patient": BENIGN}], "names none of the images"),
        ([{"image": "a.png", "patient": BENIGN}] * 2, "given twice"),
        ([{"patient": [BENIGN, MALIGNANT]}], "name each row's image"),
        ([{"image": "a.png", "patient": [1, 2, 3]}], "for a.png: patient is"),
        ([{"patient": ["1", "2"]}], "patient is"),
        ([{"patient": [[1], [1, 2]]}], "values.jsonl, for all images"),
        ([{"patient": BENIGN, "age": 3}], "no input age"),
        ([], "holds no values"),
        ([[1, 2]], "line 1 is not an object"),
    ],
)
def test_values_that_could_be_misread_are_refused(entries, message, predict):
    inputs = ("images/a.png", "images/more/a.png", "--inputs", write_lines(*entries))
    assert message in predict(*inputs, status=2)["error"]


def test_a_misspelt_name_does_not_leave_its_image_with_the_shared_values(predict):
    entries = [{"patient": BENIGN}, {"image": "a.png", "patient": MALIGNANT}]
    file = write_lines(*entries, {"image": "b.pgn", "patient": MALIGNANT})
    assert "names b.pgn, which is no file" in predict("images", "--inputs", file, status=2)["error"]
    file = write_lines(*entries, {"image": "more/a.png", "patient": MALIGNANT})
    assert verdicts(predict("images/a.png", "images/b.png", "--inputs", file)) == [1, 0]


def test_each_image_may_have_its_own_length(with_inputs):
    ports = {"ids": Port("int64", (None,)), "mask": Port("bool", (None,))}
    lengths = (Length((("ids", 1), ("mask", 1)), 2, 3, 4),)
    signature = replace(with_inputs("classifier").manifest.signature, inputs=ports, lengths=lengths)
    file = write_lines({"image": "a.png", "ids": [5, 6], "mask": [1, 0]}, {"image": "b.png", "ids": [5, 6, 7, 8]})
    assert [values["ids"].shape for values in Given.read(Path(file), signature).own.values()] == [(1, 2), (1, 4)]
    for values in ({"ids": [1, 2, 3, 4, 5]}, {"ids": [1.5, 2]}, {"ids": [1, 2], "mask": [1, 1, 1]}):
        with pytest.raises(InputError):
            Given.read(Path(write_lines(values)), signature)


def test_the_file_is_never_unpickled_or_overwritten(predict):
    np.savez("values.npz", patient=np.array([BENIGN], object))
    assert "Cannot read values.npz" in predict("images", "--inputs", "values.npz", status=2)["error"]
    file = write_lines({"patient": BENIGN})
    assert "one of the inputs" in predict("images", "--inputs", file, "--output", file, status=2)["error"]


@pytest.mark.parametrize("changed", ["own", "shared"])
def test_an_image_whose_values_changed_is_scored_again(changed, predict, monkeypatch):
    arguments = ("images", "images", "--inputs", "values.jsonl", "--output", "rows.jsonl", "--threads", 1)
    entries = [{"image": name, "patient": BENIGN} for name in NAMES]
    write_lines(*entries)
    interrupt_after(4, monkeypatch, press_control_c)
    predict(*arguments, status=130)
    if changed == "own":
        write_lines({"image": "a.png", "patient": MALIGNANT}, *entries[1:])
    else:
        write_lines({"gain": -1}, *entries)
    predict(*arguments)
    assert verdicts(lines(Path("rows.jsonl"))) == 2 * ([1, 0, 0, 0] if changed == "own" else [1, 1, 1, 1])


@pytest.mark.thorough
@pytest.mark.usefixtures("ray_offline")
def test_a_ray_worker_gets_each_images_values_and_records_what_it_saves(predict, with_inputs):
    pytest.importorskip("ray.data")
    file = write_lines({"image": "b.png", "patient": MALIGNANT}, {"image": "a.png", "patient": BENIGN})
    arguments = ("images/a.png", "images/b.png", "--inputs", file, "--save", "out")
    rows = json.loads(
        python(MAIN, "predict", with_inputs("segmenter").path, *arguments, "--ray", "local", "--json").stdout
    )
    assert [np.asarray(Image.open(f"out/{name}.png")).mean() for name in "ab"] == [0, 1]
    assert verdicts(rows) == verdicts(predict(*arguments, kind="segmenter")) == [0, 1]
