import json
import sys
from importlib import metadata

import pytest

from swin_deploy.serving.doctor import examine
from swin_deploy.serving.runners.onnxruntime import INSTALL_CUDA_PROVIDER


@pytest.fixture
def findings_with(tmp_path, monkeypatch):
    """Examine an environment in which only the named distributions are installed."""
    examine()  # Finish the lazy imports while their folders are still on the path.

    def findings(*names):
        for name in names:
            folder = tmp_path / f"{name.replace('-', '_')}-1.2.dist-info"
            folder.mkdir()
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1.2\n")
        with monkeypatch.context() as patch:
            patch.setattr(sys, "path", [str(tmp_path)])
            return {finding.name: finding for finding in examine()}

    return findings


def test_both_distributions_in_one_environment_are_a_conflict(findings_with):
    finding = findings_with("swin-deploy", "swin-deploy-server")["Installation"]
    assert "swin-deploy 1.2 and swin-deploy-server 1.2" in finding.found
    assert "pip uninstall swin-deploy swin-deploy-server" in finding.remedy


@pytest.mark.parametrize("name", ["swin-deploy", "swin-deploy-server"])
def test_one_distribution_needs_no_remedy(name, findings_with):
    finding = findings_with(name)["Installation"]
    assert (finding.found, finding.remedy) == (f"{name} 1.2", None)


def test_a_full_install_is_told_to_add_what_it_lacks(findings_with):
    assert findings_with("swin-deploy")["timm"].remedy == "pip install timm"


def test_a_server_is_not_told_to_install_torch(findings_with):
    findings = findings_with("swin-deploy-server")
    assert "another environment" in findings["torch"].remedy
    assert findings["tensorrt"].remedy == "pip install tensorrt"


@pytest.mark.parametrize(
    ("installed", "providers", "problem"),
    [
        (["onnxruntime", "onnxruntime-gpu"], ["CPUExecutionProvider"], "has overwritten"),
        (["onnxruntime-gpu"], ["CUDAExecutionProvider"], "the next install"),
        (["onnxruntime", "onnxruntime-gpu"], ["CUDAExecutionProvider"], None),
    ],
)
def test_a_gpu_build_that_is_lost_or_about_to_be(installed, providers, problem, findings_with, monkeypatch):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: providers)
    finding = findings_with(*installed)["Providers"]
    assert (problem or "CUDAExecutionProvider") in finding.found
    assert finding.remedy == (problem and INSTALL_CUDA_PROVIDER)


def test_the_command_gives_the_installed_versions(cli):
    found = {finding["name"]: finding["found"] for finding in json.loads(cli("doctor", "--json").stdout)}
    assert found["torch"] == metadata.version("torch")
