import builtins
import io
import os
import stat
import threading

import pytest

from swin_deploy.support.cores import usable_cores
from swin_deploy.support.quiet import silenced
from swin_deploy.support.textfiles import replaced, write_file


def test_cores_follow_the_containers_quota(monkeypatch):
    """A test cannot give itself a quota, so this shows the process the file that a container would have."""
    quota_file = "/sys/fs/cgroup/cpu.max"
    real_open = builtins.open
    real_exists = os.path.exists

    def open_with_quota(path, *arguments, **options):
        return io.StringIO("300000 100000\n") if path == quota_file else real_open(path, *arguments, **options)

    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(64)), raising=False)
    monkeypatch.setattr(os.path, "exists", lambda path: path == quota_file or real_exists(path))
    monkeypatch.setattr(builtins, "open", open_with_quota)
    assert usable_cores() == 3


def test_overlapping_silences_restore_the_descriptor(tmp_path):
    second_is_inside = threading.Event()
    first_has_left = threading.Event()

    def second(descriptor):
        with silenced(descriptor):
            second_is_inside.set()
            first_has_left.wait(10)

    with (tmp_path / "log").open("wb", buffering=0) as file:
        thread = threading.Thread(target=second, args=(file.fileno(),))
        with silenced(file.fileno()):
            file.write(b"discarded")
            thread.start()
            second_is_inside.wait(0.2)  # Only without the lock does it get in.
        first_has_left.set()
        thread.join(10)
        file.write(b"kept")
    assert (tmp_path / "log").read_bytes() == b"kept"


def test_two_writers_of_one_file_do_not_share_a_temporary_file(tmp_path):
    path = tmp_path / "result.txt"
    with replaced(path) as first:
        first.write_text("first")
        write_file(path, b"second")
        assert path.read_text() == "second"
    assert path.read_text() == "first"
    assert os.listdir(tmp_path) == ["result.txt"]


def test_a_failed_write_leaves_the_earlier_file(tmp_path):
    path = tmp_path / "result.txt"
    path.write_text("earlier")
    with pytest.raises(KeyboardInterrupt), replaced(path):
        raise KeyboardInterrupt
    assert path.read_text() == "earlier"
    assert os.listdir(tmp_path) == ["result.txt"]


def test_a_new_file_has_the_default_mode_and_a_replaced_one_keeps_its_own(tmp_path):
    (tmp_path / "plain").touch()
    write_file(tmp_path / "new", b"")
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "plain").stat().st_mode
    (tmp_path / "new").chmod(0o640)
    write_file(tmp_path / "new", b"again")
    assert stat.S_IMODE((tmp_path / "new").stat().st_mode) == 0o640
