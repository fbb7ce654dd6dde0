"""The shape of the code: released names, typed keywords, and variants that live in one table."""

import importlib
import inspect
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

import swin_deploy
from swin_deploy.cli import main
from swin_deploy.values import recipes, results
from tests.processes import python

ROOT = Path(__file__).parents[1]


def test_every_released_name_still_imports():
    """Never shorten this list: it stands for the programs that users have."""
    for module, names in json.loads((ROOT / "tests/released-names.json").read_text()).items():
        found = importlib.import_module(module)
        assert [name for name in names.split() if not hasattr(found, name)] == [], module


def test_an_old_path_gives_the_same_module():
    assert importlib.import_module("swin_deploy.results") is results
    assert results.__spec__.name == "swin_deploy.values.results"
    code = "import swin_deploy as s; from swin_deploy import spec; print(s.results.Status, spec.INPUT_NAME)"
    assert python(code).stdout == f"{results.Status} pixel_values\n"


@pytest.mark.parametrize("command", ["export", "build", "verify"])
def test_every_flag_is_a_typed_keyword(command):
    parameters = inspect.signature(getattr(swin_deploy, command)).parameters
    flags = {parameter.name for parameter in main.commands[command].params} - {"as_json", "junit"}
    assert parameters.keys() - {"unknown", "transform"} == flags
    assert all(parameter.annotation not in (parameter.empty, "Any") for parameter in parameters.values())


def test_no_step_tests_the_name_of_a_precision_or_a_backend():
    files = (path for folder in ("swin_deploy", "exporters", "calibration") for path in (ROOT / folder).rglob("*.py"))
    testing = {path.name for path in files if re.search(r"\b(precision|backend) (==|!=|in|not in) ", path.read_text())}
    assert testing == set()


def test_a_row_of_the_table_decides_the_build(checkpoint_file, tmp_path, monkeypatch):
    halved = replace(recipes.RECIPES[0], passes=("fp16",), tolerance=replace(recipes.FP16, outputs=41.0))
    monkeypatch.setattr(recipes, "RECIPES", (halved,))
    stages = swin_deploy.export(checkpoint_file, tmp_path, size=32).manifest.parity.stages
    limits = {stage.check: stage.min_sqnr for stage in stages}
    assert (limits["model"], limits["outputs"], limits["range"]) == (80, 41, None)
