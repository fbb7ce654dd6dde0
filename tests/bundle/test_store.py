import errno
import json
import os
import signal
from contextlib import ExitStack
from pathlib import Path

import filelock
import numpy as np
import onnx
import onnxruntime
import pytest

import swin_deploy
from swin_deploy.bundle import publish
from swin_deploy.errors import InputError
from swin_deploy.support.textfiles import write_file
from tests.kernels.cases import needs_kernels
from tests.models import noise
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
        (lambda bundle: edit_manifest(bundle, format_version=99), "Upgrade swin-deploy"),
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


@pytest.mark.slow
def test_a_bundle_survives_a_killed_export(own_bundle, checkpoint_file):
    before = contents(own_bundle)
    code = (
        "import os, sys; sys.modules['timm'] = None; import swin_deploy.making.pipeline.export as p\n"
        "p.seal = lambda bundle: os.kill(os.getpid(), 9)\n"
        "p.export_bundle(sys.argv[1], sys.argv[2], {'size': 32})"
    )
    python(code, checkpoint_file, own_bundle, status=-signal.SIGKILL)
    assert contents(own_bundle) == before
    assert len(list(own_bundle.parent.rglob("model.onnx"))) == 2
    with publish.staged_bundle(own_bundle):
        pass
    assert list(own_bundle.parent.iterdir()) == [own_bundle]


def test_a_running_export_keeps_its_folder(tmp_path):
    output = tmp_path / "v[1]"
    with publish.staged(output) as first:
        (first / "model.onnx").write_text("first")
        with publish.staged(output) as second:
            (second / "model.onnx").write_text("second")
    assert contents(output) == {"model.onnx": b"first"}
    assert list(tmp_path.iterdir()) == [output]


def test_what_was_swapped_out_before_a_kill_is_never_removed(tmp_path):
    """A file that arrives just before the swap is in the old folder alone."""
    code = (
        "import os, pathlib, sys; from swin_deploy.bundle import publish; swap = publish._swap\n"
        "publish._swap = lambda new, old: ((old / 'late.txt').touch(), swap(new, old), os.kill(os.getpid(), 9))\n"
        "with publish.staged(pathlib.Path(sys.argv[1]), keep=lambda name: True): pass"
    )
    (tmp_path / "bundle").mkdir()
    python(code, tmp_path / "bundle", status=-signal.SIGKILL)
    with publish.staged(tmp_path / "bundle"):
        pass
    assert len(list(tmp_path.glob(".bundle.partial-*/late.txt"))) == 1


def test_a_file_system_without_locks_takes_a_bundle(tmp_path, monkeypatch):
    def no_locks(*arguments, **keywords):
        raise OSError(errno.ENOLCK, "No locks available")

    with monkeypatch.context() as patch, ExitStack() as running:
        patch.setattr(filelock.FileLock, "acquire", no_locks)
        (running.enter_context(publish.staged(tmp_path / "bundle")) / "model.onnx").write_text("first")
        patch.undo()
        with publish.staged(tmp_path / "bundle"):
            pass
    assert contents(tmp_path / "bundle") == {"model.onnx": b"first"}


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_replacing_a_bundle_keeps_the_users_own_files(platform, own_bundle, monkeypatch):
    (own_bundle / "notes.txt").write_text("mine")
    monkeypatch.setattr(publish.sys, "platform", platform)
    with publish.staged_bundle(own_bundle) as folder:
        (folder / "model.onnx").write_text("new")
    assert contents(own_bundle) == {"model.onnx": b"new", "notes.txt": b"mine"}
    assert list(own_bundle.parent.iterdir()) == [own_bundle]


@pytest.mark.parametrize("name", [".", "model.onnx", "manifest.json"])
def test_a_write_protected_bundle_is_left_alone(name, own_bundle, checkpoint_file):
    before = contents(own_bundle)
    (own_bundle / name).chmod(0o555)
    with pytest.raises(InputError, match="write-protected"):
        swin_deploy.export(checkpoint_file, own_bundle, size=32, precision="int8")
    assert contents(own_bundle) == before


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_replacing_a_bundle_keeps_its_modes_and_open_files(platform, own_bundle, monkeypatch):
    (own_bundle / "logs").mkdir()
    own_bundle.chmod(0o700)
    (own_bundle / "model.onnx").chmod(0o600)
    monkeypatch.setattr(publish.sys, "platform", platform)
    logs, inode = [own_bundle / "a.log", own_bundle / "logs/b.log"], (own_bundle / "logs").stat().st_ino
    with logs[0].open("w") as first, logs[1].open("w") as second:
        with publish.staged_bundle(own_bundle) as folder:
            for name in ("model.onnx", "model.plan"):
                (folder / name).write_text("new")
        first.write("later")
        second.write("later")
    assert [path.read_text() for path in logs] == ["later"] * 2
    assert (own_bundle / "logs").stat().st_ino == inode
    assert [(own_bundle / name).stat().st_mode & 0o777 for name in (".", "model.onnx", "model.plan")] == [
        0o700,
        0o600,
        0o600,
    ]


def test_a_written_file_keeps_its_mode_and_its_link(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    write_file(tmp_path / "link", b"new")
    assert ((tmp_path / "real").read_bytes(), (tmp_path / "real").stat().st_mode & 0o777) == (b"new", 0o600)
    (tmp_path / "real").chmod(0o400)
    with pytest.raises(InputError, match="write-protected"):
        write_file(tmp_path / "link", b"newer")


def test_a_bundle_stored_in_format_1_still_runs():
    """Never regenerate this fixture: it stands for what users have on disk."""
    assert swin_deploy.verify(RELEASED).passed
    runner = swin_deploy.load(RELEASED)
    assert runner.run(np.zeros((2, 3, 28, 36), np.float32))["logits"].shape == (2, 10)
    assert runner.manifest.source.kind == "live"
    stages = [(stage.check, stage.path) for stage in runner.manifest.parity.stages]
    assert stages == [("model", None), ("outputs", "graph"), ("outputs", "kernels")]


@needs_kernels
def test_the_kernels_run_every_fused_node_of_format_1(tmp_path):
    """ONNX Runtime's own profile is the witness: it would inline, without a word, a node that no kernel takes."""
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    options.register_custom_ops_library(str(swin_deploy.kernel_library_path()))
    session, x = onnxruntime.InferenceSession(RELEASED / "model.onnx", options), noise((28, 36))
    (logits,) = session.run(None, {"pixel_values": x})
    ran = {event["args"].get("op_name") for event in json.loads(Path(session.end_profiling()).read_text())}
    assert ran >= {function.name for function in onnx.load(RELEASED / "model.onnx").functions}
    assert not ran & {"Scan", "Softmax"}
    runner = swin_deploy.load(RELEASED)
    assert runner.kernels
    np.testing.assert_allclose(runner.run(x)["logits"], logits, atol=1e-5)
    assert [stage.status for stage in swin_deploy.verify(RELEASED).stages if stage.path == "kernels"] == ["passed"]
