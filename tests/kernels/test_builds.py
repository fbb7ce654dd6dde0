"""Other builds and other CPUs: sanitizers, the C API's layout, and emulated older processors."""

import itertools
import os
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import swin_deploy
from swin_deploy.exporters import packing
from swin_deploy.kernels import CAPS, instruction_set
from swin_deploy.support.sqnr import sqnr
from tests.combinations import pairwise
from tests.fusion import hybrid, thin_head, zoo
from tests.kernels.cases import RAGGED, ROOT, SOURCES, compile_library, needs_kernels, ragged_case
from tests.models import FUSED_INT8, eager, graph_of, load, noise, run_graph, small_swin
from tests.processes import old_compiler, python

pytestmark = needs_kernels
HERE = SOURCES.parents[2] / "tests/kernels"
needs_qemu = pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="qemu-user is not installed")

# Runs each NAME.onnx in a folder on NAME.npy, or only the names in $CASES. Every tensor gets an allocation of its own,
# and every run a fresh thread with fresh scratch memory, so that a sanitizer sees the true bounds.
RUN_FOLDER = """
import concurrent.futures, ctypes, os, pathlib, sys, numpy, onnxruntime
folder, tag, *libraries = sys.argv[1:]
for path in pathlib.Path(folder).glob("*.onnx"):
    if "CASES" in os.environ and path.stem not in os.environ["CASES"].splitlines():
        continue
    options = onnxruntime.SessionOptions()
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.intra_op_num_threads = 2
    for library in libraries:
        options.register_custom_ops_library(library)
        # Some cases cut their work as for many cores.
        ctypes.CDLL(library).swin_deploy_state_threads(ctypes.c_size_t(64 if path.stem.endswith("fp16") else 2))
    session = onnxruntime.InferenceSession(path, options)
    x = numpy.load(path.with_suffix(".npy"))
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        numpy.savez(f"{path}.{tag}", *thread.submit(session.run, None, {"pixel_values": x}).result())
"""


def write_case(folder, name, graph, x):
    onnx.save(graph, folder / f"{name}.onnx")
    np.save(folder / f"{name}.npy", x)


def outputs_of(folder, name, tag):
    return list(np.load(folder / f"{name}.onnx.{tag}.npz").values())


def first_image(outputs):
    return np.concatenate([y[0].ravel() for y in outputs])


NEOVERSE = """Features : fp asimd
CPU implementer : 0x41
CPU architecture: 8
CPU variant : 0x3
CPU part : 0xd0c
CPU revision : 1
"""
# The least SQNR between two builds that round differently, at a model's output.
APART = {"int8": 28, "fp16": 58, "fp32": 110}


@pytest.mark.slow
@pytest.mark.parametrize(("unknown", "lost"), [("AVX-VNNI", "isa_avx_vnni.cpp"), ("AMX", "isa_amx.cpp")])
def test_an_instruction_set_that_the_assembler_rejects_loses_only_itself(unknown, lost, tmp_path):
    setup = runpy.run_path(str(ROOT / "setup.py"))

    def left_out(compiler):
        return {name for name in setup["ISA_FLAGS"] if not setup["can_build"](compiler, name)}

    # Link-time optimisation, which some distributions turn on for Python extensions, must not hide the assembler.
    assert left_out([*old_compiler(tmp_path, unknown), "-flto"]) == left_out(["g++"]) | {lost}


def test_a_recent_toolchain_passes_every_probe():
    version = int(subprocess.check_output(["g++", "-dumpversion"], text=True).split(".")[0])
    if version < 12:
        pytest.skip("an older g++ may come with an assembler that lacks these instructions")
    setup = runpy.run_path(str(ROOT / "setup.py"))
    assert [name for name in setup["PROBES"] if not setup["can_build"](["g++"], name)] == []


def empty_out(source):
    """Replace an instruction set's source by a table with no kernels, which takes no time to compile."""
    table = re.search(r"swin::k\w+Kernels", source.read_text())[0]
    source.write_text(f'#include "problem.h"\nconst swin::Kernels {table} = {{"empty", {{}}, {{}}, {{}}, {{}}}};\n')


@pytest.mark.thorough
def test_under_address_and_undefined_behaviour_sanitizers(tmp_path, monkeypatch, zoo_bundles):
    """The tiles of AMX are modelled. A CPU without AVX-VNNI runs that source in AVX-512's encoding, if it has that."""
    native = {}
    for isa in CAPS:
        monkeypatch.setenv("SWIN_DEPLOY_ISA", isa)
        native[isa] = instruction_set() == isa
    peers = {isa: isa for isa in CAPS if native[isa]}
    encodings = {} if native["avx-vnni"] else {"isa_avx_vnni.cpp": ["-mavx512vl", "-mavx512vnni", "-mfma"]}
    if native["avx512-vnni"]:
        peers = {"avx-vnni": "avx512-vnni", "amx": "avx512-vnni"} | peers
    copy = shutil.copytree(HERE / "modelled", shutil.copytree(SOURCES, tmp_path / "src"), dirs_exist_ok=True)
    for isa in set(CAPS) - set(peers):  # This CPU could not run them.
        empty_out(copy / f"isa_{isa.replace('-', '_')}.cpp")
    flags = [
        "-O0",
        "-fsanitize=address,signed-integer-overflow,shift,bounds,integer-divide-by-zero",
        "-fno-sanitize-recover=all",
    ]
    library = compile_library(tmp_path, sorted(copy.glob("*.cpp")), flags, isa_flags=encodings)
    cases = {f"{name}{p}": (name, version, 2, p) for name, p, version in pairwise(RAGGED, APART, [1, 2])}
    for key, case in cases.items():
        _, graph, x = ragged_case(*case)
        x[1, 0, 0, 0], x[1, 0, -1, -1] = np.nan, np.inf
        write_case(tmp_path, key, graph, x)
    for precision in APART:
        x = noise(zoo.SIZE, 2)
        x[1, 0, 0, 0], x[1, 0, -1, -1] = np.nan, np.inf
        write_case(tmp_path, f"zoo{precision}", onnx.load(zoo_bundles(precision).path / "model.onnx"), x)
        cases[f"zoo{precision}"] = ("zoo", 1, 2, precision)
    for precision in ("fp16", "fp32"):
        bundle = hybrid.export_hybrid(tmp_path / f"hybrid-{precision}", precision)
        write_case(tmp_path, f"hybrid{precision}", onnx.load(bundle.path / "model.onnx"), noise(hybrid.SIZE, 2))
        cases[f"hybrid{precision}"] = ("zoo", 1, 2, precision)
    bundle = thin_head.export_thin_head(tmp_path / "thin-head", "fp32")
    write_case(tmp_path, "thin head", onnx.load(bundle.path / "model.onnx"), noise(thin_head.SIZE, 2))
    cases["thin head"] = ("zoo", 1, 2, "fp32")
    runtimes = (
        subprocess.check_output(["g++", f"-print-file-name={n}"], text=True).strip()
        for n in ("libasan.so", "libstdc++.so")
    )
    sanitizers = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    for isa, peer in peers.items():
        # These sets have kernels of their own only for some precisions, and take the rest from a lower set.
        own = ["int8", "fp16"] if isa in ("amx", "avx-vnni", "avx512-vnni") else APART
        # The portable set is slow. Only its vector layer differs from AVX2's, and the small shapes exercise that.
        shapes = ("tiny", "odd heads", "one token") if isa == "portable" else tuple(RAGGED)
        if isa in ("avx2", "amx"):  # These two have every algorithm between them, at both widths of a vector.
            shapes += ("zoo",)
        keys = [key for key, (shape, _, _, precision) in cases.items() if shape in shapes and precision in own]
        environment = os.environ | {"SWIN_DEPLOY_ISA": isa, "CASES": "\n".join(keys)}
        python(RUN_FOLDER, tmp_path, "checked", library, env=environment | sanitizers)
        python(
            RUN_FOLDER,
            tmp_path,
            "installed",
            swin_deploy.kernel_library_path(),
            env=environment | {"SWIN_DEPLOY_ISA": peer},
        )
        for key in keys:
            checked, installed = (first_image(outputs_of(tmp_path, key, tag)) for tag in ("checked", "installed"))
            assert np.isfinite(checked).all()
            # Without AMX, INT8 convolutions take another algorithm.
            if isa != peer and (isa == "avx-vnni" or key == "zooint8" or key.endswith("fp16")):
                assert sqnr(installed, checked) >= APART[cases[key][-1]], key
            else:
                np.testing.assert_array_equal(checked, installed)


@pytest.mark.thorough
@pytest.mark.skipif(
    not (os.environ.get("ONNXRUNTIME_ARM") and shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")),
    reason="this needs a cross compiler, qemu-user, and ONNXRUNTIME_ARM to name an unpacked Arm wheel of onnxruntime",
)
def test_the_portable_build_on_arm(tmp_path, monkeypatch):
    prefix = os.environ["ONNXRUNTIME_ARM"]
    compiler = "aarch64-linux-gnu-g++"
    library = compile_library(
        tmp_path, runpy.run_path(str(ROOT / "setup.py"))["sources_for"]("aarch64"), ["-Og"], compiler
    )
    (tmp_path / "libonnxruntime.so.1").symlink_to(next(Path(prefix).rglob("libonnxruntime.so.*")))
    linked = [f"-I{os.environ['ONNXRUNTIME_INCLUDE']}", tmp_path / "libonnxruntime.so.1", f"-Wl,-rpath,{tmp_path}"]
    subprocess.run(
        [compiler, HERE / "run_on_arm.cpp", *linked, "-Wl,--allow-shlib-undefined", "-o", tmp_path / "run"], check=True
    )
    monkeypatch.setenv("SWIN_DEPLOY_ISA", "portable")
    arguments = []
    wanted = {}
    models = (("tiny", 1), ("tiny", 2), ("odd heads", 2), ("several groups", 1))
    for (name, version), precision in itertools.product(models, APART):
        _, graph, x = ragged_case(name, version, 1, precision)
        onnx.save(graph, path := tmp_path / f"{name}{version}.{precision}")
        x.tofile(f"{path}.in")
        arguments += [path, *map(str, x.shape)]
        wanted[path, precision] = run_graph(graph, x, fused=True)["stage2"]
    # ONNX Runtime crashes on the host's description of its CPU, and QEMU looks under this root first.
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/cpuinfo").write_text("".join(f"processor : {i}\n{NEOVERSE}\n" for i in range(os.cpu_count())))
    (tmp_path / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    command = ["qemu-aarch64", "-L", tmp_path, "-cpu", "neoverse-n1", tmp_path / "run", library]
    assert subprocess.check_output([*command, *arguments], text=True).split() == ["portable"] * len(wanted)
    for (path, precision), y in wanted.items():
        assert sqnr(y, np.fromfile(f"{path}.out", np.float32).reshape(y.shape)) >= APART[precision], path.name


@pytest.mark.slow
@pytest.mark.skipif("ONNXRUNTIME_INCLUDE" not in os.environ, reason="ONNXRUNTIME_INCLUDE names no header folder")
def test_the_declared_c_api_matches_the_real_header():
    includes = [f"-I{os.environ['ONNXRUNTIME_INCLUDE']}", f"-I{SOURCES}"]
    done = subprocess.run(
        ["g++", "-std=c++17", "-fsyntax-only", *includes, HERE / "check_abi.cpp"], capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.slow
@needs_qemu
def test_both_paths_are_right_on_haswell_where_full_range_weights_saturate(tmp_path, monkeypatch):
    model = small_swin()
    x = noise((32, 32), 1)
    for name, parameter in model.named_parameters():
        if name.endswith("fc1.weight"):  # The worst case: every weight at full scale.
            parameter.data = 0.1 * parameter.data.sign()
    for name in ("ours", "stock"):
        if name == "stock":
            monkeypatch.setattr(packing, "PAIR_LIMIT", 1000)
            monkeypatch.setattr(packing, "FOUR_LIMIT", 1000)
        write_case(tmp_path, name, graph_of(load(model), (32, 32), style=FUSED_INT8), x)
    for tag, *library in (["standard"], ["fused", swin_deploy.kernel_library_path()]):
        python(RUN_FOLDER, tmp_path, tag, *library, prefix=["qemu-x86_64", "-cpu", "Haswell"])
        ours, stock = (sqnr(eager(model, x), *outputs_of(tmp_path, name, tag)) for name in ("ours", "stock"))
        assert ours >= 30 > 20 >= stock


@pytest.mark.thorough
@needs_qemu
@pytest.mark.parametrize(
    ("cpu", "path", "precisions"),
    [("Haswell", "fused kernels (avx2)", ["fp16", "int8"]), ("IvyBridge", "standard operators", ["int8"])],
)
def test_dispatch_on_older_cpus(cpu, path, precisions, bundles):
    code = (
        "import sys, swin_deploy as s\nfor bundle in sys.argv[1:]: print(s.load(bundle).path, s.verify(bundle).passed)"
    )
    done = python(code, *(bundles(precision).path for precision in precisions), prefix=["qemu-x86_64", "-cpu", cpu])
    assert done.stdout == f"ONNX Runtime CPU, {path} True\n" * len(precisions)
