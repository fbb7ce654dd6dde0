"""Checkpoints of libraries that do not install, against the outputs that their own code gave."""

import json
from pathlib import Path

import numpy as np
import pytest

import swin_deploy
from swin_deploy.errors import InputError
from swin_deploy.parity.measures import sqnr
from tests.models import load, noise, run_fp32

VECTORS = Path(__file__).parents[1] / "vectors"
CASES = json.loads((VECTORS / "index.json").read_text())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["checkpoint"])
def test_bundle_matches(case, tmp_path):
    dialect = "tutorial" if case["checkpoint"] == "tutorial.pth" else None
    bundle = swin_deploy.export(VECTORS / case["checkpoint"], tmp_path, size=case["size"], batch=2, dialect=dialect)
    outputs, expected = swin_deploy.load(bundle).run(noise(case["size"])), np.load(VECTORS / case["expected"])
    assert list(outputs) == list(case["outputs"])
    for name, output in outputs.items():
        assert sqnr(expected[name], output) >= 90


def test_the_tutorial_look_alike_is_reported():
    checkpoint = load(VECTORS / "tutorial.pth")
    assert "may be 'tutorial'" in checkpoint.guesses[0]
    assert sqnr(np.load(VECTORS / "tutorial.npz")["logits"], run_fp32(checkpoint, noise((224, 224)))["logits"]) < 80


def test_inspect_shows_stages_guesses_and_left_out_tensors(cli):
    arguments = ("inspect", VECTORS / "mmdet.pth", "--size", "100x164")
    summary = json.loads(cli(*arguments, "--json").stdout)
    assert [stage["shape"] for stage in summary["stages"]] == [[8, 25, 41], [16, 13, 21], [32, 7, 11], [64, 4, 6]]
    assert summary["left_out"] == ["neck.lateral_convs.0.conv.weight"]
    text = cli(*arguments).stdout
    assert "Guessed: dialect mmdet" in text
    assert "neck (1)" in text


def test_windows_and_size_are_read_from_microsofts_buffers():
    spec = load(VECTORS / "microsoft-v2-pretrained-window.pth").spec
    assert [(stage.window, stage.pretrained_window) for stage in spec.stages] == [(8, 6), (8, 6), (8, 6), (8, 3)]
    assert spec.size == (256, 256)


def test_a_size_that_microsoft_cannot_run_names_the_nearest():
    with pytest.raises(InputError, match=r"not whole windows.*--size 224x448.*--dialect microsoft-detection"):
        run_fp32(load(VECTORS / "microsoft-v1-training.pth"), noise((256, 500)))


def test_yaml_config_as_saved_on_windows(tmp_path):
    (tmp_path / "base.yaml").write_text("MODEL:\n  SWIN:\n    WINDOW_SIZE: 7\n    QK_SCALE: 0.5\n")
    text = "# größer\nBASE: [base.yaml]\n\nDATA:\n  IMG_SIZE: 448\nTEST:\n  CROP: False\nMODEL:\n  TYPE: swin\n"
    (tmp_path / "swin.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    spec = load(VECTORS / "tutorial.pth", config=tmp_path / "swin.yaml").spec
    assert (spec.size, spec.qk_scale, spec.preprocessing.resize) == ((448, 448), 0.5, "squash")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("MODEL:\n  TYPE: swin_moe\n", "swin_moe"),
        ("MODEL:\n  SWIN:\n    DEPTHS: [2, 2, 6, 2]\n", "depths"),
        ("MODEL: !!python/object/apply:os.getcwd []\n", "Cannot parse"),
        ("BASE: [swin.yaml]\n", "loop"),
        ("", "not a Microsoft Swin config"),
    ],
)
def test_bad_yaml_config(text, cause, tmp_path):
    (tmp_path / "swin.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        load(VECTORS / "tutorial.pth", config=tmp_path / "swin.yaml")
