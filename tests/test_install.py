"""The package as users install it, run from outside the checkout."""

import os
import shutil
import site
import subprocess
import sys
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
    for name in ("swin_deploy", "exporters", "calibration"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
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
def test_a_wheel_carries_the_kernels_which_compile_without_a_warning(repository, checkpoint_file, tmp_path):
    strict = os.environ | {"SWIN_DEPLOY_REQUIRE_KERNELS": "1"}
    subprocess.run([*PIP, "wheel", *ALONE, "-w", tmp_path, repository], check=True, env=strict)
    subprocess.run([*PIP, "install", *ALONE, "--target", tmp_path / "site", *tmp_path.glob("*.whl")], check=True)
    assert "Parity passed. It rests on" in export_with(tmp_path / "site", checkpoint_file, tmp_path)


def test_a_git_url_installs_even_with_no_compiler(repository, checkpoint_file, tmp_path):
    broken = os.environ | {"CC": "/no/compiler", "CXX": "/no/compiler", "SWIN_DEPLOY_REQUIRE_KERNELS": ""}
    command = [*PIP, "install", *ALONE, "--no-cache-dir", "--target", tmp_path / "site", f"git+{repository.as_uri()}"]
    subprocess.run(command, check=True, env=broken)
    assert "Parity passed. Not run: INT8 graph, fused kernels, each block; INT8 graph, fused kernels." in export_with(
        tmp_path / "site", checkpoint_file, tmp_path
    )
