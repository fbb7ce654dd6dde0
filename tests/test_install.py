"""The package as users install it, run from outside the checkout."""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from swin_deploy.kernels import instruction_set

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]
ALONE = ["--no-deps", "--no-build-isolation"]


@pytest.fixture
def repository(tmp_path):
    """A git repository of the working tree's packaged files."""
    folder = tmp_path / "repository"
    for name in ("swin_deploy", "exporters", "calibration", "server", ".ci"):
        shutil.copytree(
            ROOT / name,
            folder / name,
            ignore=shutil.ignore_patterns("*.so", "__pycache__", "work", "build", "*.egg-info"),
        )
    for name in ("setup.py", "setup.cfg", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "test"]):
        subprocess.run(["git", *command], cwd=folder, check=True)
    return folder


def export_with(installed, checkpoint_file, folder):
    """-S keeps the development install out of sight. A user's own calibration.py must not get in the way."""
    (folder / "calibration.py").write_text("raise SystemExit('shadowed')")
    path = os.pathsep.join([str(installed), *site.getsitepackages()])
    arguments = ["export", "--model", checkpoint_file, "--size", "32", "--precision", "int8"]
    command = [sys.executable, "-S", installed / "bin/swin-deploy", *arguments]
    assert (installed / "swin_deploy/report/page.html").exists()
    return subprocess.check_output(command, cwd=folder, env=os.environ | {"PYTHONPATH": f"{folder}:{path}"}, text=True)


@pytest.mark.skipif(not instruction_set(), reason="the fused kernels do not build or run here")
def test_the_servers_manylinux_wheel_does_all_that_a_server_needs(repository, bundles, photos, tmp_path):
    """Optimising the kernels would take a minute, and the development install has done that."""
    tools = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "SWIN_DEPLOY_ISA_FLAGS": "-O0"}
    subprocess.run([repository / ".ci/wheels", tmp_path, "./server"], check=True, env=tools)
    (wheel,) = tmp_path.glob("swin_deploy_server-*-py3-none-manylinux_2_28_*.whl")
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


def test_a_git_url_installs_even_with_no_compiler(repository, checkpoint_file, tmp_path):
    broken = os.environ | {"CC": "/no/compiler", "CXX": "/no/compiler", "SWIN_DEPLOY_REQUIRE_KERNELS": ""}
    command = [*PIP, "install", *ALONE, "--no-cache-dir", "--target", tmp_path / "site", f"git+{repository.as_uri()}"]
    subprocess.run(command, check=True, env=broken)
    assert "Parity passed. Not run: INT8 graph, fused kernels, each block; INT8 graph, fused kernels." in export_with(
        tmp_path / "site", checkpoint_file, tmp_path
    )
    code = "import swin_deploy; swin_deploy.load('bundle'); swin_deploy.load('bundle')"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *site.getsitepackages()])}
    said = subprocess.run([sys.executable, "-S", "-c", code], cwd=tmp_path, env=environment, capture_output=True).stderr
    assert (said.count(b"without its fused kernels"), said.count(b"apt install g++")) == (1, 1)
