"""The package as users install it, run from outside the checkout."""

import os
import shutil
import site
import subprocess
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import onnxruntime
import pip
import pytest

from swin_deploy.kernels import CAPS, LIBRARY_NAME, instruction_set
from swin_deploy.serving.runners.onnxruntime import INSTALL_CUDA_PROVIDER
from tests.processes import old_compiler

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]
ALONE = ["--no-deps", "--no-build-isolation"]
NO_COMPILER = {"CC": "/no/compiler", "CXX": "/no/compiler", "SWIN_DEPLOY_REQUIRE_KERNELS": ""}


@pytest.fixture
def repository(tmp_path):
    """A git repository of the working tree's packaged files."""
    folder = tmp_path / "repository"
    for name in ("swin_deploy", "exporters", "calibration", "server"):
        shutil.copytree(
            ROOT / name,
            folder / name,
            ignore=shutil.ignore_patterns("*.so", "__pycache__", "build", "*.egg-info"),
        )
    for name in ("setup.py", "setup.cfg", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "test"]):
        subprocess.run(["git", *command], cwd=folder, check=True)
    return folder


def export_with(installed, checkpoint_file, folder):
    """Run an export from `installed`. -S hides the development install. A user's calibration.py must not be loaded."""
    (folder / "calibration.py").write_text("raise SystemExit('shadowed')")
    path = os.pathsep.join([str(installed), *site.getsitepackages()])
    arguments = ["export", "--model", checkpoint_file, "--size", "32", "--precision", "int8"]
    command = [sys.executable, "-S", installed / "bin/swin-deploy", *arguments]
    assert (installed / "swin_deploy/measuring/report/page.html").exists()
    return subprocess.check_output(command, cwd=folder, env=os.environ | {"PYTHONPATH": f"{folder}:{path}"}, text=True)


@pytest.fixture
def server_sdist(repository, tmp_path):
    build = "import setuptools.build_meta as backend, sys; backend.build_sdist(sys.argv[1])"
    subprocess.run([sys.executable, "-c", build, tmp_path], cwd=repository / "server", check=True)
    (sdist,) = tmp_path.glob("swin_deploy_server-*.tar.gz")
    return sdist


def test_the_servers_sdist_has_the_licence_and_leaves_the_checkout_clean(server_sdist, repository):
    with tarfile.open(server_sdist) as archive:
        licence = archive.extractfile(f"{server_sdist.name.removesuffix('.tar.gz')}/LICENSE").read()
    assert licence == (ROOT / "LICENSE").read_bytes()
    changes = subprocess.check_output(["git", "status", "--porcelain"], cwd=repository, text=True)
    assert [line for line in changes.splitlines() if "egg-info" not in line] == []


def test_the_server_installs_from_a_checkout(repository, tmp_path):
    command = [*PIP, "install", *ALONE, "--no-compile", "--target", tmp_path / "site", repository / "server"]
    subprocess.run(command, check=True, env=os.environ | NO_COMPILER)
    for name in ("bin/swin-deploy", "swin_deploy/serving/runners/base.py", "swin_deploy/measuring/report/page.html"):
        assert (tmp_path / "site" / name).exists()


@pytest.mark.thorough
@pytest.mark.skipif(not instruction_set(), reason="the fused kernels do not build or run here")
def test_the_servers_manylinux_wheel_does_all_that_a_server_needs(server_sdist, bundles, photos, tmp_path):
    """The wheel is built from the sdist, with an assembler that knows neither AVX-VNNI nor AMX."""
    tools = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "CXX": " ".join(old_compiler(tmp_path, "AVX-VNNI", "AMX")),
        "SWIN_DEPLOY_ISA_FLAGS": "-O0",  # Optimising takes a minute, and the development install has done it.
    }
    subprocess.run([ROOT / ".ci/wheels", tmp_path, server_sdist], check=True, env=os.environ | tools)
    (wheel,) = tmp_path.glob("swin_deploy_server-*-py3-none-manylinux_2_28_*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert any(name.endswith(".dist-info/licenses/LICENSE") for name in archive.namelist())
        library = archive.read(f"swin_deploy/kernels/{LIBRARY_NAME}")
    # The library holds the name of each instruction set that it has kernels for.
    assert {isa for isa in CAPS if f"{isa}\0".encode() not in library} == {"avx-vnni", "amx"}

    venv.create(tmp_path / "venv", symlinks=True)
    subprocess.run([*PIP, "--python", tmp_path / "venv/bin/python", "install", "--no-compile", wheel], check=True)
    installed = {path.name for path in tmp_path.glob("venv/lib/*/site-packages/*")}
    assert installed & {"onnxruntime", "onnx", "torch", "transformers"} == {"onnxruntime"}

    def run(command, *arguments, status=0):
        line = [tmp_path / "venv/bin/swin-deploy", command, bundles("int8").path, *arguments]
        done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    assert "fused kernels" in run("predict", photos, "--output", "rows.csv")
    assert "pip install pyarrow" in run("predict", photos, "--output", "rows.parquet", status=3)
    assert "Not run" not in run("verify")
    assert "fused kernels" in run("bench", "--seconds", "0")
    assert "swin_images" in run("triton", "--output", "models", "--images")


def write_wheel(folder, name, version, metadata="", module="onnxruntime"):
    """A wheel whose one module names the distribution that wrote it."""
    stem = f"{name.replace('-', '_')}-{version}"
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{module}.py", name)
        wheel.writestr(
            f"{stem}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{metadata}"
        )
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{stem}.dist-info/RECORD", f"{module}.py,,\n")


def test_the_gpu_build_of_onnxruntime_survives_the_next_install(tmp_path):
    """The real pip runs the command that we advise, on small wheels that overlap as the real ones do."""
    write_wheel(tmp_path, "onnxruntime", onnxruntime.__version__)
    write_wheel(tmp_path, "onnxruntime-gpu", onnxruntime.__version__, "Provides-Extra: cuda\nProvides-Extra: cudnn\n")
    write_wheel(tmp_path, "cuda-bindings", "1", module="cuda")
    write_wheel(tmp_path, "swin-deploy", "1", "Requires-Dist: onnxruntime>=1.22\n", module="swin_deploy")
    venv.create(tmp_path / "venv", symlinks=True)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "pip").symlink_to(Path(pip.__file__).parent)
    script = f"""pip() {{ venv/bin/python -I -m pip --isolated "$@" -q --no-index --no-compile --find-links .; }}
    {INSTALL_CUDA_PROVIDER} && pip install --upgrade swin-deploy"""
    subprocess.run(["bash", "-c", script], cwd=tmp_path, check=True)
    assert (packages / "swin_deploy.py").exists()
    assert (packages / "onnxruntime.py").read_text() == "onnxruntime-gpu"


@pytest.mark.thorough
def test_a_git_url_installs_even_with_no_compiler(repository, checkpoint_file, tmp_path):
    command = [*PIP, "install", *ALONE, "--no-cache-dir", "--target", tmp_path / "site", f"git+{repository.as_uri()}"]
    subprocess.run(command, check=True, env=os.environ | NO_COMPILER)
    assert "Parity passed. Not run: INT8 graph, fused kernels, each block; INT8 graph, fused kernels." in export_with(
        tmp_path / "site", checkpoint_file, tmp_path
    )
    code = "import swin_deploy; swin_deploy.load('bundle'); swin_deploy.load('bundle')"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *site.getsitepackages()])}
    said = subprocess.run([sys.executable, "-S", "-c", code], cwd=tmp_path, env=environment, capture_output=True).stderr
    assert (said.count(b"without its fused kernels"), said.count(b"apt install g++")) == (1, 1)
