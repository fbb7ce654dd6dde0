"""The names that the manual shows, and those that stored files import. A program that uses them must keep working."""

import configparser
import inspect
import sys
from dataclasses import fields
from pathlib import Path
from types import ModuleType

import pytest

import swin_deploy
from swin_deploy import tasks
from swin_deploy.making.sources.adapters import merged_tensors

ERRORS = ("GateError", "InputError", "UnavailableError")
FIELDS = {
    "Classes": "logits probabilities index label",
    "DepthMap": "depth",
    "Detection": "index label score box mask",
    "Detections": "detections size",
    "Mask": "classes labels",
    "Matte": "alpha",
    "Picture": "pixels white has_alpha profile chunks no_data",
    "Regions": "planes labels",
    "Segment": "id index label score area box",
    "Segments": "ids segments",
}


def test_the_top_level():
    functions = ("accelerate", "build", "export", "kernel_library_path", "load", "verify")
    assert set(swin_deploy.__all__) == {*functions, *ERRORS, "SwinDeployError", "__version__"}
    assert all(callable(getattr(swin_deploy, name)) for name in functions)
    assert all(issubclass(getattr(swin_deploy, name), swin_deploy.SwinDeployError) for name in ERRORS)
    assert list(inspect.signature(swin_deploy.load).parameters) == ["bundle", "threads", "provider", "kernels", "spin"]


def test_a_runner(bundles):
    with swin_deploy.load(bundles()) as runner:
        assert all(callable(getattr(runner, name)) for name in ("run", "preprocess", "predict", "results", "close"))
        assert {"tile", "overlap", "threshold", "prompt"} <= inspect.signature(runner.results).parameters.keys()
        assert runner.path.startswith("ONNX Runtime CPU, ")
        assert runner.manifest.labels


@pytest.mark.parametrize("name", FIELDS)
def test_a_result(name):
    result = getattr(tasks, name)
    assert set(FIELDS[name].split()) <= {field.name for field in fields(result)} | set(dir(result))


def test_what_a_stored_triton_repository_imports(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", ModuleType("only inside Triton"))
    try:
        from swin_deploy.serving.triton_images import TritonPythonModel
    finally:
        sys.modules.pop("swin_deploy.serving.triton_images", None)
    assert callable(TritonPythonModel.execute)


def test_a_missing_extra_is_named_with_its_command(bundles, photos, tmp_path, cli, monkeypatch):
    config = configparser.ConfigParser()
    config.read(Path(__file__).parents[1] / "setup.cfg")
    for extra, package in (("adapters", "peft"), ("parquet", "pyarrow")):
        assert package not in config["options"]["install_requires"]
        assert package in config["options.extras_require"][extra]
        monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(swin_deploy.UnavailableError, match="pip install peft"):
        merged_tensors({}, {}, {})
    output = tmp_path / "rows.parquet"
    assert "pip install pyarrow" in cli("predict", bundles().path, photos, "--output", output, status=3).stderr
    assert not any(tmp_path.iterdir())
