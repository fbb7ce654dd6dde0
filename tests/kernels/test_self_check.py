"""The library checks an instruction set against the portable one before it uses it."""

import os
import subprocess

import pytest

from swin_deploy.kernels import CAPS, fails_self_check
from swin_deploy.kernels.contract import write_header
from tests.kernels.cases import ROOT, SOURCES, needs_kernels

pytestmark = needs_kernels


def test_no_instruction_set_of_this_cpu_fails():
    """Otherwise the other tests would quietly leave that set out."""
    assert [name for name in CAPS if fails_self_check(name)] == []


@pytest.fixture(scope="module")
def choose(tmp_path_factory):
    """Runs the real dispatch and check over kernels with a planted fault. Returns the choice and the warnings."""
    folder = tmp_path_factory.mktemp("planted")
    write_header(folder)
    sources = [SOURCES / f"{name}.cpp" for name in ("self_check", "bias_tables", "pool", "dispatch")]
    command = ["g++", "-std=c++17", f"-I{folder}", f"-I{SOURCES}", ROOT / "tests/kernels/planted_fault.cpp", *sources]
    subprocess.run([*command, "-o", folder / "choose"], check=True)

    def run(faulty_sets, kernel="mlp 8", value="nan", cap=""):
        command = [folder / "choose", *kernel.split(), value, ",".join(faulty_sets)]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"SWIN_DEPLOY_ISA": cap})
        assert done.returncode == 0
        return done.stdout.strip(), done.stderr.splitlines()

    return run


def test_each_wrong_set_warns_once_and_gives_way_to_the_next(choose):
    offered = [name for name in reversed(CAPS[1:]) if choose([], cap=name) == (name, [])]
    assert offered[-1] == "avx2"
    for count, following in enumerate([*offered, "none"]):
        chosen, warnings = choose(offered[:count])
        assert chosen == following
        assert [line.split()[2] for line in warnings] == offered[:count]


@pytest.mark.parametrize(
    ("kernel", "value", "arithmetic"),
    [
        ("attention 8", "0", "INT8"),
        ("mlp 16", "1.1", "16-bit"),
        ("merge 32", "inf", "FP32"),
        ("convolution 8", "0", "INT8"),
        ("deformable 32", "nan", "FP32"),
        ("direct 32", "0", "FP32"),
        ("transposition 32", "0", "FP32"),
        ("softmax 32", "nan", "FP32"),
        ("gathered 16", "1.1", "16-bit"),
        ("layer-norm 32", "0", "FP32"),
        ("means 32", "nan", "FP32"),
        ("embed 32", "1.001", "FP32"),
    ],
)
def test_one_wrong_value_in_any_kernel_is_found(kernel, value, arithmetic, choose):
    chosen, (warning,) = choose(["avx2"], kernel, value, cap="avx2")
    assert chosen == "none"
    assert f"the avx2 kernels give wrong {arithmetic} results" in warning
