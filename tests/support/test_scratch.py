import signal
import socket
import subprocess
import sys
import tempfile

import pytest

from swin_deploy import UnavailableError
from swin_deploy.support.scratch import Scratch

KILLED = """
import os, signal
from swin_deploy.support.scratch import Scratch
with Scratch() as folder:
    (folder / "weights").touch()
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_only_the_folder_of_a_killed_process_is_removed_by_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    unrelated = tmp_path / "swin-deploy-checkout"
    (unrelated / "files").mkdir(parents=True)
    with Scratch() as in_use:
        assert subprocess.run([sys.executable, "-c", KILLED], check=False).returncode == -signal.SIGKILL
        assert len(list(tmp_path.rglob("weights"))) == 1
        with Scratch() as later:
            assert set(tmp_path.iterdir()) == {unrelated, in_use.parent, later.parent}
    assert list(tmp_path.rglob("*")) == [unrelated, unrelated / "files"]


def test_the_folder_of_another_machine_is_kept_though_its_lock_cannot_be_seen(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with Scratch() as in_use:
        (in_use.parent / "lock").unlink()
        monkeypatch.setattr(socket, "gethostname", lambda: "another-node")
        with Scratch():
            assert in_use.is_dir()


def test_a_missing_temporary_folder_names_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(UnavailableError, match="set TMPDIR"):
        Scratch()
