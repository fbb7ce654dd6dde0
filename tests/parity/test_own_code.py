"""The user's own module and transform as the judge, and accuracy as suits the task."""

import json
import re
import shlex
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as T

import swin_deploy
from swin_deploy.bundle.store import Bundle, seal
from swin_deploy.images.synthetic import dead_leaves
from swin_deploy.serving.runners.checks.tally import Tally
from tests.models import hf_swin, saved, small_swin

CODE = """
from torchvision import transforms as T
from tests.models import small_swin
open("marker", "w").close()

def build():
    print("building")
    return small_swin(), T.Compose([T.Resize(40), T.CenterCrop(32), T.ToTensor(), T.Normalize([0.5] * 3, [0.25] * 3)])

def bare():
    return small_swin()

def broken():
    return 1 / 0

def weights():
    return small_swin().state_dict()
"""


@pytest.fixture
def desk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("tuning").mkdir()
    Path("tuning/net.py").write_text(CODE)
    yield
    for name in ("tuning", "tuning.net"):
        sys.modules.pop(name, None)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["tuning/net.py:build", "tuning.net:build"])
def test_a_function_is_the_judge_and_the_settings_that_it_names_match(model, desk, photos, cli):
    advice = re.search("would match: (.*)\\.", cli("export", "--model", model, status=1).stderr)[1]
    assert (
        advice == "--resize crop --crop-fraction 0.8 --interpolation bilinear --mean 0.5,0.5,0.5 --std 0.25,0.25,0.25"
    )
    manifest = json.loads(cli("export", "--model", model, *shlex.split(advice), "--json").stdout)
    assert [stage["check"] for stage in manifest["parity"]["stages"]][-2:] == ["pixels", "whole"]
    assert (
        "rests on your own module and transform" in cli("verify", "bundle", "--data", photos, "--model", model).stdout
    )


def test_code_runs_only_when_the_call_names_it(desk, photos, cli):
    bundle = swin_deploy.export("tuning/net.py:bare", "bundle")
    assert "your own module, fed by our preprocessing" in bundle.manifest.parity.verdict
    Path("marker").unlink()
    for kind in ("function", "path", "hub"):
        source = replace(bundle.manifest.source, kind=kind, name="tuning/net.py:bare")
        seal(Bundle(bundle.path, replace(bundle.manifest, source=source)))
        assert "--model" in cli("verify", "bundle", "--data", photos, status=2).stderr
    assert not Path("marker").exists()


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("tuning/net.py:broken", "line 14 of net.py (ZeroDivisionError"),
        ("tuning/net.py:weights", "Return an nn.Module"),
        ("tuning/net.py:absent", "no attribute 'absent'"),
        ("absent.py:build", "No such file"),
    ],
)
def test_a_function_that_fails(model, cause, desk, cli):
    assert cause in cli("export", "--model", model, status=2).stderr


def tensor_of(image):
    return T.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])(T.ToTensor()(image))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transform", "advice"),
    [
        (lambda image: tensor_of(image.resize((32, 32), Image.BICUBIC)), "match: --resize squash$"),
        (
            lambda image: tensor_of(image.resize((48, 32), Image.LANCZOS)),
            "--size 32x48 --resize squash --interpolation lanczos$",
        ),
        (
            lambda image: tensor_of(image.resize((32, 32), Image.BICUBIC)).flip(0),
            "match: --channel-order bgr --resize squash$",
        ),
        (lambda image: tensor_of(image.resize((32, 32), Image.BICUBIC)).flip(1), "no settings match"),
    ],
)
def test_verify_takes_a_transform(transform, advice, bundles, photos):
    report = swin_deploy.verify(bundles(), photos / "0", transform=transform)
    assert report.failures[0].check == "pixels"
    assert re.search(advice, report.failures[0].detail)


def test_resizing_in_floats_is_the_same_preprocessing(checkpoint_file, tmp_path):
    def transform(image):
        return T.Resize((32, 32))(tensor_of(image))

    options = {"size": 32, "resize": "squash", "interpolation": "bilinear"}
    report = swin_deploy.export(checkpoint_file, tmp_path, transform=transform, **options).manifest.parity
    assert report.verdict.endswith("your own transform, and a reference that shares 4 guesses with the export.")
    assert swin_deploy.verify(tmp_path, transform=transform).basis == report.basis
    with pytest.raises(swin_deploy.InputError, match="random"):
        swin_deploy.export(checkpoint_file, tmp_path, transform=lambda image: torch.rand(3, 32, 32), **options)


def test_a_transform_of_twelve_bits_names_the_full_scale(tmp_path):
    (tmp_path / "images").mkdir()
    Image.fromarray(16 * dead_leaves(0, (40, 50), 1)[..., 0].astype(np.uint16)).save(tmp_path / "images/a.png")

    def transform(image):
        return (np.asarray(image.convert("F").resize((32, 32), Image.BICUBIC))[None] / 4095 - 0.5) / 0.25

    options = {"transform": transform, "check_data": tmp_path / "images", "resize": "squash", "mean": 0.5, "std": 0.25}
    with pytest.raises(swin_deploy.GateError, match=r"match: --full-scale 4095\."):
        swin_deploy.export(small_swin(in_chans=1), tmp_path / "b", **options)
    assert swin_deploy.export(small_swin(in_chans=1), tmp_path / "b", full_scale=4095, **options).manifest.parity.passed


@pytest.mark.slow
def test_folders_that_imagefolder_sorts_as_text(tmp_path, cli):
    """The head is fitted so that the model is right on every image, in ImageFolder's order."""
    model, names = small_swin(num_classes=12), sorted(map(str, range(12)))
    images = [Image.fromarray(dead_leaves(seed, (32, 32), 3)) for seed in range(12)]
    for name, image in zip(names, images, strict=True):
        (tmp_path / "data" / name).mkdir(parents=True)
        image.save(tmp_path / "data" / name / "a.png")
    features = model.forward_features(torch.stack(list(map(tensor_of, images)))).mean((1, 2)).detach()
    model.head.fc.weight.data, model.head.fc.bias.data = torch.linalg.pinv(features).T, torch.zeros(12)
    source, verify = saved(model, tmp_path / "m.pth"), ("verify", tmp_path / "b", "--data", tmp_path / "data")
    swin_deploy.export(source, tmp_path / "b", size=32, resize="squash")
    text = cli(*verify, "--min-accuracy", 100).stdout
    assert "16.67% if they are class indices, and 100.00% if they are sorted as text" in text
    assert "Warning" not in text
    swin_deploy.export(source, tmp_path / "b", size=32, resize="squash", labels=names[::-1])
    assert "near chance" in cli(*verify).stdout
    assert "%, below 90%" in cli(*verify, "--min-accuracy", 90, status=1).stderr
    swin_deploy.export(source, tmp_path / "b", size=32, resize="squash", labels=names)
    assert "Warning" not in cli(*verify, "--min-accuracy", 100).stdout
    shutil.copy(tmp_path / "data/0/a.png", tmp_path / "data")
    assert "1 images are in no class folder" in cli(*verify, "--min-accuracy", 100).stdout
    for number in range(12):
        shutil.copy(tmp_path / "data/0/a.png", tmp_path / f"data/{number}.png")
    assert "not every image is in a class folder" in cli(*verify, "--min-accuracy", 1, status=2).stderr


def test_a_regression_gives_its_value(tmp_path, photos, cli):
    hf_swin(size=32, window=4, depths=[1], num_heads=[1], num_labels=1).save_pretrained(tmp_path / "m")
    bundle = swin_deploy.export(tmp_path / "m", tmp_path / "b").path
    (entry,) = json.loads(cli("predict", bundle, photos / "0/0.png", "--json").stdout)[0]["classes"]
    assert (entry["value"], entry["probability"]) == (entry["logit"], None)
    assert f"{entry['value']:.6g}  LABEL_0" in cli("predict", bundle, photos / "0/0.png").stdout
    assert swin_deploy.verify(bundle, photos).stages[-1].agreement is None
    for flag in ("--min-agreement", "--min-accuracy"):
        assert "regression" in cli("verify", bundle, "--data", photos, flag, 50, status=2).stderr


def test_a_multi_label_model_that_says_yes_to_everything_is_near_chance(tmp_path, photos):
    model = small_swin()
    model.head.fc.bias.data += 20
    report = swin_deploy.export(model, tmp_path, task="multi-label", check_data=photos).manifest.parity
    assert "100.0% is near chance (100.0%)" in report.notes[-1]


def test_multi_label_measures():
    tally = Tally(classify=True, task="multi-label")
    tally.add(["a", "b"], {"logits": np.array([[2.0, 1], [2, -1]])}, {"logits": np.array([[2.0, -1], [3, -2]])})
    (score,) = tally.accuracy({0: 1, 1: 0})
    assert (tally.agreement, score.reference, score.bundle, score.title) == (50, 100, 50, "own label on")
