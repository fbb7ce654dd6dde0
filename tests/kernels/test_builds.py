"""Other builds and other CPUs: sanitizers, the C API's layout, and emulated older processors."""

import itertools
import os
import shutil
import subprocess

import numpy as np
import onnx
import pytest

import swin_deploy
from swin_deploy.exporters import packing
from swin_deploy.exporters.fused import FusedLayers
from swin_deploy.kernels import instruction_set
from swin_deploy.values.measures import sqnr
from tests.kernels.cases import CAPS, RAGGED, SOURCES, WITH_VNNI, compile_library, needs_kernels, ragged_case
from tests.models import eager, graph_of, load, noise, small_swin
from tests.processes import python

pytestmark = needs_kernels
HERE = SOURCES.parents[2] / "tests/kernels"
needs_qemu = pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="qemu-user is not installed")

# Runs each NAME.onnx in a folder on NAME.npy. Every tensor gets an allocation of its own, and every run a fresh
# thread with fresh scratch memory, so that a sanitizer sees the true bounds.
RUN_FOLDER = """
import concurrent.futures, pathlib, sys, numpy, onnxruntime
folder, tag, *libraries = sys.argv[1:]
for path in pathlib.Path(folder).glob("*.onnx"):
    options = onnxruntime.SessionOptions()
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.intra_op_num_threads = 2
    for library in libraries:
        options.register_custom_ops_library(library)
    session, x = onnxruntime.InferenceSession(path, options), numpy.load(path.with_suffix(".npy"))
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        numpy.savez(f"{path}.{tag}", *thread.submit(session.run, None, {"pixel_values": x}).result())
"""


def write_case(folder, name, graph, x):
    onnx.save(graph, folder / f"{name}.onnx")
    np.save(folder / f"{name}.npy", x)


def outputs_of(folder, name, tag):
    return list(np.load(folder / f"{name}.onnx.{tag}.npz").values())


def assert_sanitized_build_equals_installed(folder, sources, caps):
    flags = ["-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    library = compile_library(folder, sources, flags)
    for name, version in itertools.product(RAGGED, (1, 2)):
        _, graph, x = ragged_case(name, version)
        x[1], x[2, 0, 0, 0] = np.nan, np.inf
        write_case(folder, f"{name}{version}", graph, x)
    runtimes = (
        subprocess.check_output(["g++", f"-print-file-name={n}"], text=True).strip()
        for n in ("libasan.so", "libstdc++.so")
    )
    sanitizers = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    for isa in caps:
        environment = os.environ | {"SWIN_DEPLOY_ISA": isa}
        python(RUN_FOLDER, folder, "checked", library, env=environment | sanitizers)
        python(RUN_FOLDER, folder, "installed", swin_deploy.kernel_library_path(), env=environment)
        for name, version in itertools.product(RAGGED, (1, 2)):
            checked, installed = (outputs_of(folder, f"{name}{version}", tag)[-1] for tag in ("checked", "installed"))
            assert np.isfinite(checked[0]).all()
            np.testing.assert_array_equal(checked[0], installed[0])


def test_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    caps = CAPS[: CAPS.index(instruction_set()) + 1]
    assert_sanitized_build_equals_installed(tmp_path, sorted(SOURCES.glob("*.cpp")), caps)


@pytest.mark.skipif(instruction_set() not in WITH_VNNI, reason="this CPU has no AVX-512 VNNI")
def test_the_amx_algorithm_on_modelled_tiles_gives_the_bits_of_vnni(tmp_path):
    copy = shutil.copytree(SOURCES, tmp_path / "src", ignore=shutil.ignore_patterns("isa_avx*"))
    shutil.copytree(HERE / "modelled_amx", copy, dirs_exist_ok=True)
    assert_sanitized_build_equals_installed(tmp_path, sorted(copy.glob("*.cpp")), ["avx512-vnni"])


@pytest.mark.skipif("ONNXRUNTIME_INCLUDE" not in os.environ, reason="ONNXRUNTIME_INCLUDE names no header folder")
def test_the_declared_c_api_matches_the_real_header():
    includes = [f"-I{os.environ['ONNXRUNTIME_INCLUDE']}", f"-I{SOURCES}"]
    done = subprocess.run(
        ["g++", "-std=c++17", "-fsyntax-only", *includes, HERE / "check_abi.cpp"], capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()


@needs_qemu
def test_both_paths_are_right_on_haswell_where_full_range_weights_saturate(tmp_path, monkeypatch):
    model, x = small_swin(), noise((32, 32), 1)
    for name, parameter in model.named_parameters():
        if name.endswith("fc1.weight"):  # The worst case: every weight at full scale.
            parameter.data = 0.1 * parameter.data.sign()
    for name in ("ours", "stock"):
        if name == "stock":
            monkeypatch.setattr(packing, "PAIR_LIMIT", 1000)
            monkeypatch.setattr(packing, "FOUR_LIMIT", 1000)
        write_case(tmp_path, name, graph_of(load(model), (32, 32), layers=lambda static: FusedLayers(static, True)), x)
    for tag, *library in (["standard"], ["fused", swin_deploy.kernel_library_path()]):
        python(RUN_FOLDER, tmp_path, tag, *library, prefix=["qemu-x86_64", "-cpu", "Haswell"])
        ours, stock = (sqnr(eager(model, x), *outputs_of(tmp_path, name, tag)) for name in ("ours", "stock"))
        assert ours >= 30 > 20 >= stock


@needs_qemu
@pytest.mark.parametrize(("cpu", "path"), [("Haswell", "fused kernels (avx2)"), ("IvyBridge", "standard operators")])
def test_dispatch_on_older_cpus(cpu, path, bundles):
    code = "import sys, swin_deploy as s; print(s.load(sys.argv[1]).path, s.verify(sys.argv[1]).passed)"
    assert python(code, bundles("int8").path, prefix=["qemu-x86_64", "-cpu", cpu]).stdout.endswith(f"{path} True\n")
