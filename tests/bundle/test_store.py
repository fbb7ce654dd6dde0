import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest

import swin_deploy
from swin_deploy.bundle import publish
from swin_deploy.errors import InputError
from tests.processes import python

RELEASED = Path(__file__).parent / "format-1"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def edit_manifest(bundle, **changes):
    path = bundle / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda bundle: os.truncate(bundle / "model.onnx", 1000), "model.onnx was truncated"),
        (lambda bundle: (bundle / "model.onnx").unlink(), "model.onnx is missing"),
        (lambda bundle: os.truncate(bundle / "manifest.json", 100), "Cannot parse"),
        (lambda bundle: (bundle / "manifest.json").unlink(), "no manifest.json"),
        (lambda bundle: (bundle / "manifest.json").write_text("[]"), "not ours"),
        (lambda bundle: edit_manifest(bundle, labels=["x"]), "changed after export"),
        (lambda bundle: edit_manifest(bundle, format_version=2), "Upgrade swin-deploy"),
    ],
)
@pytest.mark.parametrize("command", ["verify", "bench", "inspect"])
def test_a_damaged_bundle_is_bad_input(damage, cause, command, own_bundle, cli):
    damage(own_bundle)
    assert cause in cli(command, own_bundle, status=2).stderr


def test_a_reformatted_manifest_is_the_same_manifest(own_bundle, bundles):
    path = own_bundle / "manifest.json"
    text = json.dumps(json.loads(path.read_text()), sort_keys=True, indent=4, ensure_ascii=False)
    path.write_text(text.replace("80.0", "80"), encoding="utf-8-sig", newline="\r\n")
    assert swin_deploy.load(own_bundle).manifest == bundles().manifest


def test_a_folder_that_is_not_a_bundle_is_never_overwritten(tmp_path, checkpoint_file):
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    for output in (tmp_path, tmp_path / "manifest.json"):
        with pytest.raises(InputError, match="left alone"):
            swin_deploy.export(checkpoint_file, output)
    assert contents(tmp_path) == {"manifest.json": b'{"name": "a web app"}'}


def test_a_bundle_survives_a_failed_export(own_bundle, checkpoint_file):
    before = contents(own_bundle)
    with pytest.raises(swin_deploy.GateError):
        swin_deploy.export(checkpoint_file, own_bundle, size=32, precision="int8", min_sqnr=99)
    assert contents(own_bundle) == before
    assert list(own_bundle.parent.iterdir()) == [own_bundle]


def test_a_bundle_survives_a_killed_export(own_bundle, checkpoint_file):
    before = contents(own_bundle)
    code = (
        "import os, sys; sys.modules['timm'] = None; import swin_deploy.pipeline.export as p\n"
        "p.seal = lambda bundle: os.kill(os.getpid(), 9)\n"
        "p.export_bundle(sys.argv[1], sys.argv[2], {'size': 32})"
    )
    python(code, checkpoint_file, own_bundle, status=-signal.SIGKILL)
    assert contents(own_bundle) == before


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_replacing_a_bundle_keeps_the_users_own_files(platform, own_bundle, monkeypatch):
    (own_bundle / "notes.txt").write_text("mine")
    monkeypatch.setattr(publish.sys, "platform", platform)
    with publish.staged_bundle(own_bundle) as folder:
        (folder / "model.onnx").write_text("new")
    assert contents(own_bundle) == {"model.onnx": b"new", "notes.txt": b"mine"}
    assert list(own_bundle.parent.iterdir()) == [own_bundle]


def test_a_bundle_stored_in_format_1_still_runs():
    """Never regenerate this fixture: it stands for what users have on disk."""
    assert swin_deploy.verify(RELEASED).passed
    assert swin_deploy.load(RELEASED).run(np.zeros((2, 3, 28, 36), np.float32))["logits"].shape == (2, 10)
