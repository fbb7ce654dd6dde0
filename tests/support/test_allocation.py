import itertools
import os
import platform
import subprocess
import sys
import threading

import pytest

from swin_deploy.support import allocation

# Prints 1 if a block of 4 MiB then gets pages of its own, and else 0.
MAPPED = """
import ctypes
from swin_deploy.support.allocation import reusing_memory
class Counts(ctypes.Structure):
    _fields_ = [("earlier", ctypes.c_int * 3), ("mapped", ctypes.c_int), ("later", ctypes.c_int * 6)]
libc = ctypes.CDLL(None)
libc.mallinfo.restype = Counts
with reusing_memory():
    pass
before = libc.mallinfo().mapped
block = bytearray(2**22)
print(libc.mallinfo().mapped - before)
"""
FROZEN = """
import gc
from swin_deploy.support.allocation import reusing_memory
for freezes in (False, True):
    if freezes:
        gc.freeze()
    with reusing_memory():
        assert gc.get_freeze_count() > 1000
    assert (gc.get_freeze_count() > 1000) == freezes
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It tunes only glibc.")
@pytest.mark.parametrize(
    ("variables", "mapped"),
    [
        ({}, 0),
        ({"MALLOC_MMAP_THRESHOLD_": "65536"}, 1),
        ({"GLIBC_TUNABLES": "glibc.malloc.arena_max=2:glibc.malloc.mmap_threshold=65536"}, 1),
    ],
)
def test_the_users_setting_of_the_allocator_outlasts_an_export(variables, mapped):
    assert int(subprocess.check_output([sys.executable, "-c", MAPPED], env=os.environ | variables)) == mapped


def test_only_what_the_program_has_frozen_stays_frozen():
    subprocess.run([sys.executable, "-c", FROZEN], check=True)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It tunes only glibc.")
def test_the_heap_is_trimmed_once_it_grows_and_no_thread_is_left(monkeypatch):
    trimmed = threading.Event()
    monkeypatch.setattr(allocation, "trim_heap", trimmed.set)
    monkeypatch.setattr(allocation, "_resident_bytes", itertools.count(step=2**27).__next__)
    before = set(threading.enumerate())
    with allocation.reusing_memory():
        assert trimmed.wait(60)
    assert set(threading.enumerate()) <= before
